"""Migrates the pins in `cache/v1` to records, and removes the rest, which cannot be restored.

An old pin is an empty `<block>.pin`. Its text exists only as the tokens in the headers of that
block and its ancestors, so those files stay until the pin has a record or is no longer wanted.
"""

import asyncio
import hashlib
import logging
import os
import struct
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import get_args

from puna.catalog.catalog import Catalog
from puna.catalog.model import Model
from puna.config import Settings
from puna.errors import BadRequestError, NotFoundError, PunaError
from puna.messages.sizes import readable
from puna.pool.pool import Pool
from puna.pool.worker_client import WorkerClient
from puna.service.inference.load_request import with_vocabulary
from puna.service.inference.templating import Templating
from puna.service.nodes import Nodes
from puna.service.prompt_cache.records import ModelOrigin, Pin, Pins, is_all_mounted
from puna.service.prompt_cache.warm import Role, Warmer
from puna.store.store import Store

log = logging.getLogger(__name__)

# The magic, a checksum, the parent, the start, and the sizes of the state, the name and the tokens.
_HEADER = struct.Struct("<8s16x16sI16xQHH")

_PLACEHOLDER = "Xq7Xq"  # Rendering this shows what a template puts around a text.
_UNSURE_TOKENS = 4  # This many tokens at the end of a text may merge with what follows it.

_RoleAndText = tuple[Role, str]


@dataclass(frozen=True, slots=True)
class OldPin:
    folder: str  # Its name has the form `<weights>-<key>`.
    blocks: tuple[str, ...]  # The last block comes first.
    root: str  # This is the first block's parent, which depends on the adapters.
    model: str  # The worker was loaded under this name, which may be another with the same weights.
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


def _prune(done: Collection[str], home: Path) -> list[OldPin]:
    """Remove the pins in `done`, and every file that no other pin needs. Return the other pins."""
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
    # `glob` would hide the error if the folder cannot be read, and the pins would be removed.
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
            _, parent, start, state_size, model_size, tokens_size = _HEADER.unpack(
                file.read(_HEADER.size)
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


@dataclass(slots=True)
class OldPins:
    settings: Settings
    store: Store
    catalog: Catalog
    templating: Templating
    pool: Pool
    nodes: Nodes
    pins: Pins
    waiting: list[OldPin] = field(default_factory=list)  # No model can detokenise these yet.
    _tried: tuple[object, ...] = ()

    async def migrate(self) -> None:
        """A pin leaves `cache/v1` only after its record is on disk, so a crash loses none."""
        await self._remove(())
        if not self.waiting:
            return
        listed = await asyncio.to_thread(self.store.list)
        attempt = ({each.digest for each in listed}, {old.id for old in self.waiting})
        if attempt == self._tried:
            return
        models = []
        for stored in listed:
            with suppress(PunaError):
                models.append(await self.catalog.describe(str(stored.name)))
        for old in self.waiting:
            try:
                await self._adopt(old, models)
                await self._remove([old.id])
            except (PunaError, OSError) as error:
                log.warning("%s: a pin is kept, but cannot be computed: %s", old.model, error)
        self._tried = (attempt[0], {old.id for old in self.waiting})

    async def remove(self, is_unwanted: Callable[[OldPin], bool]) -> None:
        if unwanted := [old.id for old in self.waiting if is_unwanted(old)]:
            await self._remove(unwanted)

    async def _remove(self, ids: Collection[str]) -> None:
        found = await self.nodes.at_each_home(partial(_prune, ids))
        self.waiting = list({old.id: old for own in found for old in own}.values())

    async def _adopt(self, old: OldPin, models: list[Model]) -> None:
        """A pin served every name with its weights and adapters, so each of them gets it."""
        # In v1, an identity ended before the "#".
        same = [m for m in models if old.is_of_weights(m.weights.identity.partition("#")[0])]
        heirs = [m for m in same if old.is_of_adapters([each.digest for each in m.adapters])]
        # By now the pin's name may stand for other weights, or other adapters.
        heirs += [m for m in models if m.name == old.model and not (heirs and m in same)]
        if not heirs:
            await self._require_gone(old.model)
            log.info("removing a pin of %s, which is gone", old.model)
            return
        heirs.sort(key=lambda model: model.name != old.model)
        readings = [(m, await self._read(old, m)) for m in heirs if m in same or not same]
        # Under another name's template, a pin can be read only as raw text, so prefer a match.
        owners = [(m, each) for m, each in readings if each and each[0] != "raw"]
        owners = owners or [(m, each) for m, each in readings if each]
        if not owners and same:
            owners = [(heirs[0], await self._read_as_raw(old, same[0]))]
        if not owners:
            raise BadRequestError("its tokens are those of weights that have been replaced")
        owners[:0] = [(m, owners[0][1]) for m in heirs if same and m not in same]
        for index, (model, (role, text)) in enumerate(owners):
            origin = await asyncio.to_thread(ModelOrigin.of, model, self.settings)
            pin = Pin(origin, role, text, old.used_at, len(old.tokens), is_inherited=index > 0)
            await self.pins.add(pin)
            log.info("%s: a pin has left its old snapshots, and will be computed again", model.name)

    async def _require_gone(self, name: str) -> None:
        with suppress(NotFoundError):
            await self.catalog.describe(name)
        if not await asyncio.to_thread(is_all_mounted, self.settings, self.store):
            raise PunaError("the store, or a folder in PUNA_MODEL_DIRS, cannot be read")

    async def _read(self, old: OldPin, model: Model) -> _RoleAndText | None:
        """Find the role and the text that this model turns into the pin's tokens."""

        async def read(worker: WorkerClient) -> _RoleAndText | None:
            warmer, tokens = Warmer(model, worker, self.templating, sys.maxsize), list(old.tokens)
            for role, text in await _guesses(warmer, tokens):
                with suppress(BadRequestError):
                    own = (await warmer.prefix(text, role)).tokens[:-1]
                    if own == tokens[: len(own)] and len(tokens) - len(own) <= _UNSURE_TOKENS:
                        return role, text
            return None

        await self.catalog.prepare(model)
        try:
            return await with_vocabulary(model, self.pool, read)
        except BadRequestError:  # The tokens are outside its vocabulary.
            return None

    async def _read_as_raw(self, old: OldPin, model: Model) -> _RoleAndText:
        await self.catalog.prepare(model)
        tokens = list(old.tokens)
        return "raw", await with_vocabulary(model, self.pool, lambda w: w.detokenize(tokens))


async def _guesses(warmer: Warmer, tokens: list[int]) -> list[_RoleAndText]:
    """Return the roles and texts that might have made these tokens, the likeliest first."""
    whole = await warmer.worker.detokenize(tokens)
    guesses: list[_RoleAndText] = []
    for role in get_args(Role):
        with suppress(BadRequestError):  # The template has no place for such a text.
            frame = (await warmer.prefix(_PLACEHOLDER, role)).tokens[:-1]
            before, _, after = (await warmer.worker.detokenize(frame)).partition(_PLACEHOLDER)
            text = whole.removeprefix(before).removesuffix(after)
            if before + text + after == whole and text.strip():
                guesses.append((role, text))
    return guesses
