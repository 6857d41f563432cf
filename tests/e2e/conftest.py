from contextlib import ExitStack

import pytest

from tests.support.harness import running


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running(tmp_path_factory.mktemp("server")) as server:
        yield server
        assert "Traceback" not in server.log, server.log


@pytest.fixture(scope="module")
def hello(server):
    """A model that says "Hello, world!" in four tokens, with ChatML in its GGUF."""
    return server.create()


@pytest.fixture
def new_server(tmp_path):
    """Starts a server for this test alone, with these arguments and settings."""
    with ExitStack() as stack:
        yield lambda *args, **settings: stack.enter_context(running(tmp_path, *args, **settings))
