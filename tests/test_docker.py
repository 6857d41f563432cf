"""The image's scripts, around stand-ins for the programs that they start."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from puna.config import load_client_settings

DOCKER = Path(__file__).parent.parent / "docker"
REPORT = """
store=${OLLAMA_MODELS:-$HOME/.ollama/models}
[ "$1" != serve ] || mkdir -p "$store/blobs/new" "$PUNA_HOME/cache"
echo "$(id -u):$(id -g) $*$(cat "${PUNA_API_KEY_FILE:-/dev/null}")"
[ -z "${PUNA_API_KEY_FILE:-}" ] || rm "$PUNA_API_KEY_FILE"
"""

as_root = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("setpriv"), reason="changes user, as in the image"
)


def write_script(path, text):
    path.write_text(f"#!/bin/sh\nset -e\n{text}")
    path.chmod(0o755)


@pytest.fixture
def home():
    with tempfile.TemporaryDirectory() as folder:  # pytest's own are closed to other users
        Path(folder).chmod(0o755)
        write_script(Path(folder, "puna"), REPORT)
        yield Path(folder)


def start(home, *arguments, **settings):
    script = (DOCKER / "entrypoint.sh").read_text().replace("/opt/puna/bin", str(home))
    script = script.replace("/dev/dri", str(home / "dri"))
    return subprocess.run(
        ["sh", "-c", script, "ollama", *arguments],
        env={"HOME": str(home), "PATH": os.environ["PATH"], **settings},
        capture_output=True,
        text=True,
        check=True,
    )


def store_of(folder, user):
    (folder / "blobs").mkdir(parents=True)
    (folder / "blobs/sha256-0").touch()
    for path in (folder, *folder.rglob("*")):
        os.chown(path, user, user + 1)


@as_root
def test_a_new_volume_goes_to_a_plain_user_and_stays_with_it(home):
    (home / ".ollama/lost+found").mkdir(parents=True)
    assert start(home, "serve").stdout == "1000:1000 serve\n"
    (home / ".ollama/models/blobs/sha256-0").touch()
    assert start(home, "serve", "--pull", "a b").stdout == "1000:1000 serve --pull a b\n"


@as_root
@pytest.mark.parametrize("place", [".ollama/models", "my models"])
def test_the_server_runs_as_the_stores_owner(home, place):
    store_of(home / place, 1234)
    assert start(home, "serve", OLLAMA_MODELS=str(home / place)).stdout == "1234:1235 serve\n"


@as_root
def test_the_server_may_open_a_gpu_that_the_container_was_given(home):
    (home / "dri").mkdir()
    (home / "dri/renderD128").touch()
    os.chown(home / "dri/renderD128", 0, 992)
    write_script(home / "puna", "id -G")
    assert start(home, "serve").stdout == "1000 992\n"


@as_root
def test_the_stores_path_is_read_as_the_server_reads_it(home):
    store_of(home / "store", 1234)
    write_script(home / "puna", "id -u")
    assert start(home, "serve", OLLAMA_MODELS='"~/store"\r').stdout == "1234\n"


@as_root
def test_a_volume_that_ollama_filled_as_root_is_left_as_it_is(home):
    store_of(home / ".ollama/models", 0)
    result = start(home, "serve")
    assert (result.stdout, "running as root" in result.stderr) == ("0:0 serve\n", True)
    assert {path.stat().st_uid for path in home.rglob("*")} == {0}


@as_root
def test_a_secret_that_only_root_can_read_reaches_the_server(home):
    (home / "key").write_text(" with the key")
    (home / "key").chmod(0o400)
    result = start(home, "serve", PUNA_API_KEY_FILE=str(home / "key"))
    assert result.stdout == "1000:1000 serve with the key\n"


def test_other_commands_change_neither_user_nor_files(home):
    assert start(home, "list").stdout == f"{os.geteuid()}:{os.getegid()} list\n"
    assert not (home / ".ollama").exists()


@pytest.mark.parametrize(
    "host",
    [
        *(
            "",
            "0.0.0.0",
            '"0.0.0.0:8080"',
            ":1",
            "http://0.0.0.0",
            "http://puna:9/",
            "::",
            "[::1]:2",
        ),
        *("0.0.0.0:", "0.0.0.0:99999", "http://[::1]:port", "0.0.0.0:8080\r"),
    ],
)
def test_the_health_check_asks_where_the_server_listens(tmp_path, monkeypatch, host):
    monkeypatch.setenv("OLLAMA_HOST", host)
    write_script(tmp_path / "curl", 'for last; do :; done; echo "$last"')
    settings = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "OLLAMA_HOST": host}
    asked = subprocess.check_output(["sh", DOCKER / "healthcheck.sh"], env=settings, text=True)
    assert asked == load_client_settings().address.url + "/health\n"
