"""What the benchmark keeps between runs, and how it lends a GGUF to a store."""

import hashlib
import os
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


def link_blob(model: Path, store: Path) -> str:
    """Returns the blob's digest. With a link, all servers map the same pages of memory."""
    digest = digest_of(model)
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    (store / "blobs" / f"sha256-{digest}").symlink_to(model)
    return f"sha256:{digest}"


def read_ahead(model: Path) -> None:
    """Otherwise the first server to load the file would wait for the disk, and the others not."""
    piece = bytearray(_READ_BYTES)
    with model.open("rb", buffering=0) as file:
        while file.readinto(piece):
            pass
