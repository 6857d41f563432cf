"""SHA-256 digests, spelt as registries spell them."""

import hashlib
from pathlib import Path


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def digest_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"


def short_digest(digest: str) -> str:
    return digest.removeprefix("sha256:")[:12]
