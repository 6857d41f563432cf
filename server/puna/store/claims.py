"""Blobs that a model is about to be made of, and that a delete must therefore leave."""

import threading
import time
from collections.abc import Iterable

_CLAIM_SECONDS = 1800


class Claims:
    """Each upload is one claim, and each manifest that names the blob settles one."""

    def __init__(self) -> None:
        self._deadlines: dict[str, list[float]] = {}
        self._lock = threading.Lock()

    def add(self, digest: str) -> None:
        with self._lock:
            self._deadlines.setdefault(digest, []).append(time.monotonic() + _CLAIM_SECONDS)

    def settle(self, digests: Iterable[str]) -> None:
        with self._lock:
            for digest in digests:
                del self._deadlines.get(digest, [])[:1]

    def standing(self) -> dict[str, float]:
        """The seconds for which each blob is still claimed."""
        with self._lock:
            now = time.monotonic()
            self._deadlines = {
                digest: left
                for digest, deadlines in self._deadlines.items()
                if (left := [deadline for deadline in deadlines if deadline > now])
            }
            return {digest: max(left) - now for digest, left in self._deadlines.items()}
