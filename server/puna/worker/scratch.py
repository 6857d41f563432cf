"""Folders for unfinished weights. They lie in the store, so that a result moves in by a rename.

A lock file beside each tells one in use from one that a killed server left.
"""

import contextlib
import shutil
import uuid
from pathlib import Path

from filelock import BaseFileLock, FileLock

_PREFIX = ".puna-scratch-v1-"


def name_scratch(store_root: Path) -> Path:
    return store_root / f"{_PREFIX}{uuid.uuid4().hex}"


def claim_scratch(folder: Path) -> BaseFileLock:
    """Makes the folder, which is safe from sweeps for as long as the lock is kept."""
    lock = FileLock(folder.with_suffix(".lock"))
    lock.acquire()
    folder.mkdir()
    return lock


def remove_scratch(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):  # it was never made, perhaps in a read-only store
        folder.with_suffix(".lock").unlink()


def sweep_scratch(store_root: Path) -> None:
    for lock in store_root.glob(f"{_PREFIX}*.lock"):
        with contextlib.suppress(OSError), FileLock(lock, blocking=False):  # Timeout is an OSError
            remove_scratch(lock.with_suffix(""))
