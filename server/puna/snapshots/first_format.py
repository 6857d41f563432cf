"""Reads the pins in `cache/v1`, and removes the rest. Its snapshots can no longer be restored.

A pin there is an empty `<block>.pin`. Its text exists only as the tokens in the heads of that block
and of those before it, so these files stay until the pin has a record, or is no longer wanted.
"""

import hashlib
import logging
import os
import struct
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from puna.sizes import readable

log = logging.getLogger(__name__)

# The magic, a checksum, the parent, the start, and the sizes of the state, the name and the tokens.
_HEAD = struct.Struct("<8s16x16sI16xQHH")


@dataclass(frozen=True, slots=True)
class OldPin:
    folder: str  # `<weights>-<key>`
    blocks: tuple[str, ...]  # from the last to the first
    root: str  # the parent of the first, which tells the adapters
    model: str  # the name under which its worker was loaded, which may be a twin's
    tokens: tuple[int, ...]
    size: int
    used_at: float

    @property
    def id(self) -> str:
        return self.blocks[0]

    def is_of_weights(self, identity: str) -> bool:
        return self.folder.startswith(_digest(os.fsencode(identity))[:16])

    def is_of_adapters(self, digests: Sequence[str]) -> bool:
        key = self.folder.partition("-")[2]
        own = key[:8] + _digest(" ".join([key, *digests]).encode())[8:]
        return self.root == (own if digests else key)


def migrate(done: Collection[str], home: Path) -> list[OldPin]:
    """Remove the pins with these ids, and all that no other pin needs. Gives the other pins."""
    root, pins, size = home / "cache" / "v1", [], 0
    for folder in root.glob("*"):
        try:
            own = _pins_in(folder, done)
            pins += own
            needed = {block for pin in own for block in pin.blocks}
            for path in folder.iterdir():
                if path.stem not in needed:
                    size += path.stat().st_size
                    path.unlink()
            if not own:
                folder.rmdir()
        except OSError as error:
            log.warning("the saved prompts in %s stay for now: %s", folder, error)
    with suppress(OSError):
        root.rmdir()
    if size and not done:
        log.info("removed %s of snapshots in an earlier format from %s", readable(size), root)
    return pins


def _pins_in(folder: Path, done: Collection[str]) -> list[OldPin]:
    pins = []
    # Not `glob`, which would find no pin in a folder that it cannot read.
    for marker in sorted(path for path in folder.iterdir() if path.suffix == ".pin"):
        if marker.stem in done:
            marker.unlink()
            continue
        try:
            pins.append(_read_pin(marker))
        except (FileNotFoundError, struct.error, ValueError):
            log.warning("the pin %s is lost, as one of its files is missing or damaged", marker)
    return pins


def _read_pin(marker: Path) -> OldPin:
    name, models, sequence, size = marker.stem, [], b"", 0
    blocks: list[str] = []
    while True:
        path = marker.with_name(f"{name}.kv")
        with path.open("rb") as file:
            _, parent, start, state_size, model_size, tokens_size = _HEAD.unpack(
                file.read(_HEAD.size)
            )
            models.append(file.read(model_size).decode(errors="replace"))
            tokens = file.read(tokens_size)
        place = struct.pack("<I?", start, state_size > 0)
        if name != _digest(parent.hex().encode() + place + tokens):
            raise ValueError(f"the head of {path} is wrong")
        if not (blocks or state_size):
            tokens = tokens[:-4]  # Without a checkpoint, a pin ends with the start of a question.
        blocks.append(name)
        name, sequence, size = parent.hex(), tokens + sequence, size + path.stat().st_size
        if not start:
            ids = struct.unpack(f"<{len(sequence) // 4}I", sequence)
            used_at = marker.stat().st_mtime
            return OldPin(marker.parent.name, tuple(blocks), name, models[0], ids, size, used_at)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
