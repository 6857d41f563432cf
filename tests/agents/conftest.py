import pytest

from tests.agents.desk import KEY, Desk
from tests.support.harness import running


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    settings = {"PUNA_API_KEY": KEY, "PUNA_LOG_FORMAT": "json", "OLLAMA_DEBUG_LOG_REQUESTS": "1"}
    with running(tmp_path_factory.mktemp("server"), **settings) as server:
        server.http.headers["Authorization"] = f"Bearer {KEY}"
        yield server
        assert "Traceback" not in server.log, server.log


@pytest.fixture
def desk(server, tmp_path):
    return Desk(server, tmp_path)
