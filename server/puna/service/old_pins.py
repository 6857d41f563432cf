"""Gives records to the pins of `cache/v1`, which have only tokens and a hint at their model."""

import asyncio
import logging
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import get_args

from puna.config import Settings
from puna.errors import BadRequestError, NotFoundError, PunaError
from puna.pool.leasing import Pool
from puna.service.catalog import Catalog, Model
from puna.service.nodes import Nodes
from puna.service.origins import ModelOrigin, is_all_in_sight
from puna.service.pins import Pin, Pins
from puna.service.templating import Templating
from puna.service.vocabularies import with_vocabulary
from puna.service.warming import Role, Warmer
from puna.snapshots.first_format import OldPin, migrate
from puna.store.models import Store
from puna.worker.handle import WorkerClient

log = logging.getLogger(__name__)

_STAND_IN = "Xq7Xq"  # for the text, to see what a template puts around it
_UNSURE_TOKENS = 4  # at the end of a text, which may merge with what follows it

_Reading = tuple[Role, str]


@dataclass(slots=True)
class OldPins:
    settings: Settings
    store: Store
    catalog: Catalog
    templating: Templating
    pool: Pool[Model]
    nodes: Nodes
    pins: Pins
    waiting: list[OldPin] = field(default_factory=list)  # for a model that can read their tokens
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
        found = await self.nodes.at_each_home(partial(migrate, ids))
        self.waiting = list({old.id: old for own in found for old in own}.values())

    async def _adopt(self, old: OldPin, models: list[Model]) -> None:
        """A pin served every name with its weights and adapters, so each of them gets it."""
        # What follows a "#" was not part of an identity then.
        same = [m for m in models if old.is_of_weights(m.weights.identity.partition("#")[0])]
        heirs = [m for m in same if old.is_of_adapters([each.digest for each in m.adapters])]
        # The name that it has may stand for other weights, or other adapters, by now.
        heirs += [m for m in models if m.name == old.model and not (heirs and m in same)]
        if not heirs:
            await self._require_gone(old.model)
            log.info("removing a pin of %s, which is gone", old.model)
            return
        heirs.sort(key=lambda model: model.name != old.model)
        readings = [(m, await self._read(old, m)) for m in heirs if m in same or not same]
        # Under the template of a twin that it was not made for, it can be read only as raw text.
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
        if not await asyncio.to_thread(is_all_in_sight, self.settings, self.store):
            raise PunaError("the store, or a folder in PUNA_MODEL_DIRS, cannot be read")

    async def _read(self, old: OldPin, model: Model) -> _Reading | None:
        """The role and the text for which this model gives the pin's tokens."""

        async def read(worker: WorkerClient) -> _Reading | None:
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

    async def _read_as_raw(self, old: OldPin, model: Model) -> _Reading:
        await self.catalog.prepare(model)
        tokens = list(old.tokens)
        return "raw", await with_vocabulary(model, self.pool, lambda w: w.detokenize(tokens))


async def _guesses(warmer: Warmer, tokens: list[int]) -> list[_Reading]:
    """The likeliest first."""
    whole = await warmer.worker.detokenize(tokens)
    guesses: list[_Reading] = []
    for role in get_args(Role):
        with suppress(BadRequestError):  # The template has no place for such a text.
            frame = (await warmer.prefix(_STAND_IN, role)).tokens[:-1]
            before, _, after = (await warmer.worker.detokenize(frame)).partition(_STAND_IN)
            text = whole.removeprefix(before).removesuffix(after)
            if before + text + after == whole and text.strip():
                guesses.append((role, text))
    return guesses
