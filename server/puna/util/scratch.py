"""Scratch folders for unfinished work. From one inside the store, a result moves in by a rename.

Each has a lock file beside it, which tells a folder in use from one that a killed server left.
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
    """The folder is removed on a thread, because removing gigabytes takes a while."""
    with scratch_in(root) as folder:
        try:
            yield folder
        finally:
            await asyncio.shield(asyncio.to_thread(_remove, folder))


def sweep_scratch(root: Path) -> None:
    for folder in {path.with_suffix("") for path in root.glob(f"{_PREFIX}*")}:
        # filelock's Timeout, which means that the folder is in use, is an OSError.
        with suppress(OSError), FileLock(folder.with_suffix(".lock"), blocking=False):
            _remove(folder)


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        folder.with_suffix(".lock").unlink()
