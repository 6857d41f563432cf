"""Folders for unfinished work. One in the store lets a result move in by a rename.

A lock file beside each tells one in use from one that a killed server left.
"""

import asyncio
import shutil
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from puna.util.disk import writing_in

_PREFIX = ".puna-scratch-v1-"


@contextmanager
def scratch_in(root: Path) -> Iterator[Path]:
    folder = root / f"{_PREFIX}{uuid.uuid4().hex}"
    with ExitStack() as stack:
        with writing_in(root):
            stack.enter_context(FileLock(folder.with_suffix(".lock")))
            stack.callback(_remove, folder)
            folder.mkdir()
        yield folder


@asynccontextmanager
async def large_scratch_in(root: Path) -> AsyncIterator[Path]:
    """Emptied on a thread, as removing gigabytes takes a while."""
    with scratch_in(root) as folder:
        try:
            yield folder
        finally:
            await asyncio.shield(asyncio.to_thread(_remove, folder))


def sweep_scratch(root: Path) -> None:
    for folder in {path.with_suffix("") for path in root.glob(f"{_PREFIX}*")}:
        # Timeout is an OSError.
        with suppress(OSError), FileLock(folder.with_suffix(".lock"), blocking=False):
            _remove(folder)


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        folder.with_suffix(".lock").unlink()
