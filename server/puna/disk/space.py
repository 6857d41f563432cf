"""Names a lack of room: before work that would not fit, and when a write fails."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from puna.errors import PunaError


def require_free_space(folder: Path, needed_bytes: int, job: str, *, remedy: str = "") -> None:
    """The folder need not exist yet."""
    free_bytes = shutil.disk_usage(_nearest(folder)).free
    if free_bytes < needed_bytes:
        raise PunaError(
            f"not enough disk space: {job} needs {needed_bytes / 1e6:,.0f} MB in {folder}, "
            f"and {free_bytes / 1e6:,.0f} MB are free{remedy and f'; {remedy}'}"
        )


def share_a_disk(first: Path, second: Path) -> bool:
    return _nearest(first).stat().st_dev == _nearest(second).stat().st_dev


@contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    """The system's error for a full disk does not say which."""
    try:
        yield
    except OSError as error:
        raise PunaError(f"cannot write in {folder}: {error.strerror or error}") from error


def _nearest(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if each.exists())
