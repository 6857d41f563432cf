"""Refuses work whose result would not fit on the disk."""

import shutil
from pathlib import Path

from puna.errors import PunaError


def require_free_space(folder: Path, needed_bytes: int, job: str) -> None:
    free_bytes = shutil.disk_usage(folder).free
    if free_bytes < needed_bytes:
        raise PunaError(
            f"not enough disk space: {job} needs {needed_bytes / 1e6:,.0f} MB in {folder}, "
            f"and {free_bytes / 1e6:,.0f} MB are free"
        )
