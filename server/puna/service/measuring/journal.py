"""The scores of a run so far, on disk, so that it can go on after an interruption.

`v1/<key>.jsonl` has one `Score` to a line. It is removed when its run is complete.
"""

import hashlib
import json
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from puna.scores import Score

_FORMAT = "v1"
_KEPT_SECONDS = 30 * 86400


class Journal:
    """Every method may block on the disk."""

    def __init__(self, folder: Path, identity: object) -> None:
        """`identity` is all that the scores depend on."""
        key = hashlib.sha256(ascii(identity).encode()).hexdigest()
        self._path = folder / _FORMAT / f"{key}.jsonl"

    def read(self) -> list[Score]:
        """Those of the first chunks, up to one that is missing or was torn by a crash."""
        found, reader = {}, TypeAdapter(Score)
        with suppress(FileNotFoundError), self._path.open("rb") as lines:
            for line in lines:
                with suppress(ValidationError):
                    score = reader.validate_json(line)
                    found[score.chunk] = score
        scores: list[Score] = []
        while len(scores) in found:
            scores.append(found[len(scores)])
        return scores

    def append(self, scores: Iterable[Score]) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a") as file:
            # The newline comes first, so that a torn line does not spoil the next.
            file.write("".join(f"\n{json.dumps(asdict(score))}" for score in scores))

    def finish(self, chunks: int) -> None:
        """A short run must not cost a longer, interrupted one what that has done."""
        if len(self.read()) <= chunks:
            self.remove()

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)


def remove_stale_journals(folder: Path) -> None:
    for path in (folder / _FORMAT).glob("*.jsonl"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _KEPT_SECONDS:
                path.unlink()
