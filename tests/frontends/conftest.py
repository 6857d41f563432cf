import os

import pytest

from tests.chat.output.families import SOURCES
from tests.frontends.common import BEARER, KEY, THINKING
from tests.support.embedders import write_bert
from tests.support.harness import HELLO, TICK_TOCK, running

os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # or importing it downloads one
os.environ["LANGSMITH_TRACING"] = os.environ["LANGCHAIN_TRACING_V2"] = "false"


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with running(tmp_path_factory.mktemp("server"), PUNA_API_KEY=KEY) as server:
        server.http.headers.update(BEARER)
        yield server
        assert "Traceback" not in server.log, server.log


@pytest.fixture(scope="session")
def url(server):
    return f"http://127.0.0.1:{server.port}"


@pytest.fixture(scope="session")
def hello(server):
    return server.create(name="hello:latest", gguf={"context_length": 32768})


@pytest.fixture(scope="session")
def endless(server):
    """Only a client that leaves can end its reply."""
    gguf = {"then": "repeat", "context_length": 2**20}
    return server.create(
        TICK_TOCK, name="endless:latest", gguf=gguf, parameters={"num_predict": -1}
    )


def create_thinking(server, name, answer):
    thought = ("<muse>", f"\n{THINKING}", "\n</muse>\n\n")
    gguf = {
        "chat_template": SOURCES["json"],
        "control_tokens": ("<use>", "<over>"),
        "context_length": 2**17,
    }
    return server.create((*thought, *answer), name=name, gguf=gguf)


@pytest.fixture(scope="session")
def thinker(server):
    return create_thinking(server, "thinker:latest", HELLO)


@pytest.fixture(scope="session")
def caller(server):
    """Thinks, then books three nights."""
    call = ("<use>", '\n{"name": "book", ', '"arguments": {"nights": 3}}', "\n</use>")
    return create_thinking(server, "caller:latest", call)


@pytest.fixture(scope="session")
def embedder(server):
    folder = server.folder / "bert"
    write_bert(folder)
    paths = [path for path in folder.rglob("*") if path.is_file()]
    files = {str(path.relative_to(folder)): server.upload(path.read_bytes()) for path in paths}
    server.call("/api/create", model="embedder", files=files)
    return "embedder:latest"


@pytest.fixture(scope="session")
def vectors(server, embedder):
    """What two texts embed to, for a client to match."""
    texts = ["cat", "cafe"]
    embeddings = server.call("/api/embed", model=embedder, input=texts)["embeddings"]
    return {
        text: pytest.approx(vector, abs=1e-3)
        for text, vector in zip(texts, embeddings, strict=True)
    }
