"""The folder where builds are kept between installs, and the commands that run there."""

import fcntl
import hashlib
import os
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "puna/build"
LOG = CACHE / "build.log"
_SHOWN_LINES = 30


class BuildError(Exception):
    pass


def fingerprint(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16]


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Two checkouts may want the same folder at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f"{path.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def run(job: str, command: Sequence[str | Path], env: Mapping[str, str] | None = None) -> None:
    """Its output goes to the log, whose end is shown if it fails."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with LOG.open("a+", errors="replace") as log:
        start = log.tell()
        print(f"{job}: {' '.join(map(str, command))}", file=log, flush=True)
        variables = {**os.environ, **(env or {})}
        if subprocess.call(command, env=variables, stdout=log, stderr=subprocess.STDOUT):
            log.seek(start)
            tail = "\n".join(line[:200] for line in log.read().splitlines()[-_SHOWN_LINES:])
            raise BuildError(f"{tail}\n{job} failed. The whole log is {LOG}")
