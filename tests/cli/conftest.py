import io
import sys
import threading
from collections import namedtuple

import pytest

from puna.cli import main
from tests.cli.stand_in import StandIn
from tests.support.harness import running

Result = namedtuple("Result", "code out err")


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with running(tmp_path_factory.mktemp("server")) as server:
        yield server
        assert "Traceback" not in server.log, server.log


@pytest.fixture
def stand_in(monkeypatch):
    with StandIn() as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        monkeypatch.setenv("OLLAMA_HOST", server.host)
        yield server
        server.shutdown()


@pytest.fixture
def real(server, monkeypatch):
    """The real server, with `puna` pointed at it."""
    monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{server.port}")
    return server


@pytest.fixture
def puna(monkeypatch, capsys):
    """Runs the command in this process, which saves starting Python for each case."""

    def run(*arguments, piped=b""):
        monkeypatch.setattr(sys, "argv", ["puna", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped)))
        with pytest.raises(SystemExit) as ending:
            main()
        out, err = capsys.readouterr()
        code = ending.value.code
        return Result(1, out, f"{err}{code}\n") if isinstance(code, str) else Result(code, out, err)

    return run
