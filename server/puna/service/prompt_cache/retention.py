"""Decides when saved prompts go: with their weights, with their model's name, or by expiry.

Ollama and the user change the store and the folders behind Puna's back, even while it is stopped.
So every model that has saved prompts has a record of its origin, and those models are watched.
"""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from puna.catalog.catalog import Catalog
from puna.catalog.model import Model
from puna.config import Settings
from puna.errors import NotFoundError, PunaError
from puna.messages.progress import Progress
from puna.messages.worker import ClearCache
from puna.pool.pool import Pool
from puna.service.nodes import Nodes
from puna.service.prompt_cache.migrate_v1 import OldPins
from puna.service.prompt_cache.pinning import PinRestorer
from puna.service.prompt_cache.records import ModelOrigin, Pins, Records, folded_name
from puna.snapshots.blocks import expiry_interval
from puna.snapshots.disk_store import DiskStore, StoredBlock, weights_prefix
from puna.store.manifests import WEIGHTS, StoredModel
from puna.store.store import Store

log = logging.getLogger(__name__)

_WATCH_SECONDS = 1  # Each check costs one `stat` for each model.


@dataclass(eq=False)
class Retention:
    _settings: Settings
    _store: Store
    _catalog: Catalog
    _pool: Pool
    _nodes: Nodes
    restorer: PinRestorer
    pins: Pins
    old_pins: OldPins

    def __post_init__(self) -> None:
        self._records = Records(self._settings.home / "origins" / "v1", ModelOrigin)
        self._origins_by_id: dict[str, ModelOrigin] = {}  # These models may have snapshots.
        self._found: dict[str, StoredModel] = {}  # The last review found these, by name.
        self._lock = asyncio.Lock()
        self._watching: asyncio.Task[None] | None = None

    async def open(self) -> None:
        """Call this before any request: a create could replace the vocabulary of an old pin."""
        self._origins_by_id = await asyncio.to_thread(self._records.read)
        await self.pins.load()
        try:
            await self.old_pins.migrate()
            on_disk = {each for own in await self._nodes.at_each_home(_prefixes) for each in own}
            for origin in list(self._origins_by_id.values()):
                if weights_prefix(origin.weights) not in on_disk:
                    await self._forget(origin)
        except PunaError as error:
            log.warning("saved prompts could not be tidied: %s", error)
        self._watching = asyncio.create_task(self._watch())

    async def close(self) -> None:
        if self._watching:
            self._watching.cancel()
        self.restorer.cancel_background()
        await self._note_used()

    async def sweep(self) -> list[StoredBlock]:
        """Remove everything that is due to go, and return the blocks that stay on all nodes."""
        async with self._lock:
            await self.old_pins.migrate()
            await self._review()
            pins = dict(self.pins.by_id)
            found = await self._nodes.at_each_home(partial(_expire, self._settings.cache_expiry))
            blocks = [entry for own in found for entry in own]
            self.restorer.note_labels({label for each in blocks for label in each.labels}, pins)
            return blocks

    async def review(self) -> None:
        """Follow a change of the store at once."""
        async with self._lock:
            await self._review()

    async def reviewing_after(self, steps: AsyncGenerator[Progress]) -> AsyncGenerator[Progress]:
        """Wrap a job that may replace a model, so that its old prompts go before "success"."""
        async with aclosing(steps):
            async for step in steps:
                if step.status == "success":
                    await self.review()
                yield step

    async def after_delete(self, name: str, model: Model | None) -> None:
        """`model` is what the name stood for, if that could be read."""
        async with self._lock:
            await self.pins.remove(lambda pin: folded_name(pin.origin.name) == folded_name(name))
            await self.old_pins.remove(lambda old: old.model.lower() == str(folded_name(name)))
            if model:
                self.restorer.used[model.name, model.weights.identity] = model
            await self._review()

    async def clear(self, model: Model | None) -> int:
        """Remove this name's pins and its weights' prompts, or all. Return the bytes freed."""
        weights = model.weights.identity if model else None
        async with self._lock:
            self.restorer.cancel_background()
            if model:
                await self._review()
                # Other names' copies of an old pin would bring its snapshots back.
                pins = [pin for pin in self.pins.by_id.values() if pin.origin.weights == weights]
                own = {pin.text for pin in pins if pin.origin.name == model.name}
                doubtful = {pin.text for pin in pins if pin.is_inherited} & own
                unwanted = [p for p in pins if p.origin.name == model.name or p.text in doubtful]
                await self.pins.remove(unwanted.__contains__)
            else:
                await self.pins.clear()
            await self.old_pins.remove(lambda old: not model or old.model == model.name)
            return await self._clear_snapshots(weights)

    async def _watch(self) -> None:
        interval, swept_at = expiry_interval(self._settings.cache_expiry), -float("inf")
        while True:
            if time.monotonic() - swept_at >= interval:
                swept_at = time.monotonic()
                try:
                    await self.sweep()
                except (PunaError, OSError) as error:
                    log.warning("saved prompts could not be tidied: %s", error)
            elif await self._note_used() or await self._has_changed():
                await self.review()
            self.restorer.restore_if_idle(self._found)
            await asyncio.sleep(min(_WATCH_SECONDS, interval))

    async def _has_changed(self) -> bool:
        found = list(self._found.values())
        return bool(found) and not await asyncio.to_thread(all, (m.is_current() for m in found))

    async def _review(self) -> None:
        await self._note_used()
        watched = [*self._origins_by_id.values(), *(pin.origin for pin in self.pins.by_id.values())]
        self._found = {each.name: m for each in watched if (m := self._found.get(each.name))}
        for origin in dict.fromkeys(watched):
            known = self._found.pop(origin.name, None)
            is_alone = all(each == origin for each in watched if each.name == origin.name)
            if known and is_alone and await asyncio.to_thread(known.is_current):
                self._found[origin.name] = known
                continue
            try:
                await self._follow(origin)
            except (PunaError, OSError) as error:
                log.warning("the saved prompts of %s stay for now: %s", origin.name, error)

    async def _follow(self, origin: ModelOrigin) -> None:
        """Find what has become of a model, and remove what has outlived it."""
        model, is_named = None, True
        try:
            model = await self._catalog.describe(origin.name)
            now = await asyncio.to_thread(ModelOrigin.of, model, self._settings)
            await _require_weights(now)
        except (PunaError, OSError) as error:
            model, is_named = None, not isinstance(error, NotFoundError)
        if model:
            self._found[origin.name] = model.stored
            for pin_id, pin in list(self.pins.by_id.items()):
                if pin.origin == origin:
                    await self.pins.update(pin_id, partial(replace, origin=now))
            if now.id == origin.id:
                await self._note(now)
                return
        if not await asyncio.to_thread(origin.is_reachable, self._settings):
            return
        is_whole = not origin.blobs or await asyncio.to_thread(self._store.is_whole)
        is_pinned = any(pin.origin == origin for pin in self.pins.by_id.values())
        if is_pinned and is_whole and not is_named:
            log.info("removing the pins of %s, which is gone", origin.name)
            await self.pins.remove(lambda pin: pin.origin == origin)
        is_overwritten = model and str(model.header.path) == origin.file
        is_file_gone = not await asyncio.to_thread(Path(origin.file).exists)
        # While the file exists, a manifest that cannot be read may still refer to it.
        if is_overwritten or is_file_gone or (is_whole and (model or not is_named)):
            await self._leave_weights(origin)

    async def _leave_weights(self, origin: ModelOrigin) -> None:
        """The snapshots of weights go with the last name that has them."""
        for stored in await asyncio.to_thread(self._store.list):
            layer = stored.recipe.file(WEIGHTS)
            file = self._store.blobs.path(layer.digest) if layer else stored.recipe.in_place
            if str(file) != origin.file:
                continue
            with suppress(PunaError, OSError):
                twin = await self._catalog.describe(str(stored.name))
                if twin.weights.identity == origin.weights:
                    await self._note(await asyncio.to_thread(ModelOrigin.of, twin, self._settings))
                    self._found[twin.name] = twin.stored
        others = {each.weights for each in self._origins_by_id.values() if each.id != origin.id}
        if origin.weights not in others and await self._clear_snapshots(
            origin.weights, for_good=True
        ):
            log.info("removed the saved prompts of %s, as its weights are gone", origin.name)
        await self._forget(origin)

    async def _clear_snapshots(self, weights: str | None, *, for_good: bool = False) -> int:
        """With `for_good`, the workers stop saving, and exit after their current replies."""
        for loaded_model in self._pool.loaded_models:
            if weights in (None, loaded_model.model.weights.identity):
                if for_good:
                    loaded_model.dismiss(for_good=True)
                with suppress(PunaError):  # A worker that has failed holds nothing.
                    await loaded_model.worker.wait_until_loaded()
                    await loaded_model.worker.call(ClearCache(for_good))
                if for_good:
                    await self._pool.unload(loaded_model.worker.load.weights)
        await self._pool.settle()
        return sum(await self._nodes.at_each_home(partial(_clear, weights)))

    async def _note_used(self) -> bool:
        """Record the origins of the models used lately, and return whether any is new."""
        is_new = False
        while self.restorer.used:
            _, model = self.restorer.used.popitem()
            with suppress(OSError):
                origin = await asyncio.to_thread(ModelOrigin.of, model, self._settings)
                if origin.id in self._origins_by_id:
                    await _require_weights(origin)
                if origin != self._origins_by_id.get(origin.id):
                    await self._note(origin)
                    self._found.pop(origin.name, None)
                    is_new = True
        return is_new

    async def _note(self, origin: ModelOrigin) -> None:
        if self._origins_by_id.get(origin.id) != origin:
            self._origins_by_id[origin.id] = origin
            if self._settings.cache_disk:
                with suppress(OSError):  # The worker reports a home that cannot be written.
                    await asyncio.to_thread(self._records.write, origin)

    async def _forget(self, origin: ModelOrigin) -> None:
        self._origins_by_id.pop(origin.id, None)
        with suppress(OSError):
            await asyncio.to_thread(self._records.remove, origin)


async def _require_weights(origin: ModelOrigin) -> None:
    """If the disk went after the model was read, this origin names its bare mount point."""
    await asyncio.to_thread(Path(origin.file).stat)


def _prefixes(home: Path) -> set[str]:
    return DiskStore(home, log.warning).prefixes()


def _expire(expiry: float, home: Path) -> list[StoredBlock]:
    return DiskStore(home, log.warning).expire(expiry)


def _clear(weights: str | None, home: Path) -> int:
    return DiskStore(home, log.warning).clear(weights)
