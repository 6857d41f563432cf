"""What the benchmark keeps between runs, and how it lends a GGUF to a store."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_READ_BYTES = 2**20


def cache_folder(*parts: str) -> Path:
    home = Path(os.environ.get("PUNA_HOME") or Path.home() / ".puna").absolute()
    folder = home.joinpath("bench", "v1", *parts)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def digest_of(model: Path) -> str:
    """A file is hashed once, until it changes."""
    status = model.stat()
    version = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
    record = cache_folder("digests") / "-".join(map(str, version))
    if not (record.exists() and record.stat().st_size):
        with model.open("rb") as file:
            record.write_text(hashlib.file_digest(file, "sha256").hexdigest())
    return record.read_text()


@contextmanager
def lending(model: Path, store: Path) -> Iterator[str]:
    """Link a file into a store for a create, and give its digest. The link stays."""
    digest, before = digest_of(model), model.stat()
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    (store / "blobs" / f"sha256-{digest}").symlink_to(model)
    try:
        yield f"sha256:{digest}"
    finally:
        # Ollama touches a blob that it uses, which would look like a change.
        if model.stat().st_mtime_ns != before.st_mtime_ns:
            os.utime(model, ns=(before.st_atime_ns, before.st_mtime_ns))


def read_ahead(model: Path) -> None:
    """Otherwise the first server to load the file would wait for the disk, and the others not."""
    piece = bytearray(_READ_BYTES)
    with model.open("rb", buffering=0) as file:
        while file.readinto(piece):
            pass
