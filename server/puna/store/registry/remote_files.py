"""A file to download, and how to tell that it has arrived whole."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

import httpx

_BLOB = "sha256:"
_SHA256 = re.compile(r"(?:sha256:)?([0-9a-f]{64})")
_GIT_HASHES = {40: "sha1", 64: "sha256"}  # by the length of an id


@dataclass(frozen=True, slots=True)
class RemoteFile:
    url: httpx.URL
    path: Path  # where it is to be
    size: int
    # A blob's digest, or the Hub's ETag: the SHA-256 of a large file, and git's id of a small one.
    checksum: str
    is_gguf_model: bool = False
    patience: float = 1  # as in an `HttpCall`

    @property
    def digest(self) -> str:
        """For progress lines. Clients only tell files apart by it, so it can be made up."""
        if known := _SHA256.fullmatch(self.checksum):
            return _BLOB + known[1]
        return _BLOB + hashlib.sha256(f"{self.path.name} {self.checksum}".encode()).hexdigest()

    def is_intact(self, copy: Path, digest: str) -> bool:
        """`digest` is that of the copy. May block on the disk."""
        if digest == self.digest or self.checksum.startswith(_BLOB):
            return digest == self.digest
        algorithm = _GIT_HASHES.get(len(self.checksum))
        if not (algorithm and re.fullmatch(r"[0-9a-f]+", self.checksum)):
            return True  # a mirror's own tag says nothing about the content
        git_id = hashlib.new(algorithm, b"blob %d\0" % self.size, usedforsecurity=False)
        with copy.open("rb") as content:
            return hashlib.file_digest(content, lambda: git_id).hexdigest() == self.checksum
