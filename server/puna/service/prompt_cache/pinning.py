"""Computes a pin again when its snapshots are missing, or are of other weights or another key.

Only a worker knows its key, so each worker is asked once about each pin of its model. That happens
while the server is idle, and yields to any request. A request that contains a pin's text waits for
that pin alone, as it would have to compute the same tokens. A model is loaded for its pins only if
they are known to be stale, and the pool is empty.
"""

import asyncio
import logging
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import aclosing, contextmanager, suppress
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from weakref import WeakKeyDictionary, WeakValueDictionary

from puna.catalog.catalog import Catalog
from puna.catalog.model import Model
from puna.config import Settings
from puna.errors import BadRequestError, PunaError
from puna.messages.worker import Weights
from puna.options import merge_options
from puna.pool.loaded_models import Lease, VocabularyRequest
from puna.pool.pool import Pool
from puna.pool.worker_client import WorkerClient
from puna.service.inference.generate import require_generator
from puna.service.inference.load_request import LoadPlanner
from puna.service.inference.prompt import Prompt
from puna.service.inference.rope_scaling import longest_context, with_rope_options
from puna.service.inference.templating import Templating
from puna.service.prompt_cache.records import ModelOrigin, Pin, Pins
from puna.service.prompt_cache.warm import PromptPrefix, Role, Warmer
from puna.store.manifests import StoredModel
from puna.util.bundle import bindings_version
from puna.util.text import with_plain_newlines

log = logging.getLogger(__name__)

_Task = tuple[str, str]  # A task is the id of a pin and the digest of its model.
_BACKGROUND_CHUNK = 64  # A new request waits for at most one step of this many tokens.


class PinRestorer:
    """The `Generator` calls `preparing` and `restore_for`, and `Retention` calls the rest."""

    def __init__(
        self, settings: Settings, catalog: Catalog, templating: Templating, pool: Pool, pins: Pins
    ) -> None:
        # The key is a model's name and weights. `Retention` empties this.
        self.used: dict[tuple[str, str], Model] = {}
        self._settings = settings
        self._catalog = catalog
        self._templating = templating
        self._pool = pool
        self._pins = pins
        self._load_planner = LoadPlanner(settings)
        self._missing: set[str] = set()  # The markers of the pins with these ids were not on disk.
        self._failed: set[_Task] = set()
        self._checked = WeakKeyDictionary[WorkerClient, set[_Task]]()
        self._locks = WeakValueDictionary[_Task, asyncio.Lock]()
        self._background: asyncio.Task[None] | None = None
        self._preparing_count = 0

    @contextmanager
    def preparing(self, model: Model) -> Iterator[None]:
        """Stop background work for a request, which is busy before it holds a lease."""
        self.cancel_background()
        self._preparing_count += 1
        try:
            yield
        finally:
            self._preparing_count -= 1
        self.used[model.name, model.weights.identity] = model

    async def restore_for(self, prompt: Prompt, model: Model, worker: WorkerClient) -> None:
        for pin_id, pin in list(self._pins.by_id.items()) if self._settings.cache_disk else ():
            is_checked = (pin_id, model.stored.digest) in self._checked.get(worker, ())
            if is_checked or pin.origin.name != model.name:
                continue
            pinned, whole = map(with_plain_newlines, (pin.text.strip(), str(prompt.text)))
            if pinned in whole and worker.load.weights == _weights_of(model):
                await self._restore(pin, model, worker)

    async def pin(
        self, warmer: Warmer, text: str, role: Role, prefixes: list[PromptPrefix]
    ) -> None:
        """Record a text whose snapshots have just been pinned."""
        model = warmer.model
        try:
            origin = await asyncio.to_thread(ModelOrigin.of, model, self._settings)
        except OSError as error:
            raise PunaError(f"it could not be pinned: {error}") from None
        labels, conditions = warmer.labels(prefixes), self._conditions(model.stored)
        pin = Pin(origin, role, text, time.time(), prefixes[0].length, labels, conditions)
        await self._pins.add(pin)
        self._missing.discard(pin.id)
        self._checked.setdefault(warmer.worker, set()).add((pin.id, model.stored.digest))

    def note_labels(self, labels: Collection[str], pins: Mapping[str, Pin]) -> None:
        """Find the missing pins. `pins` must have been read before the `labels` on disk were."""
        self._missing = {key for key, pin in pins.items() if not set(pin.labels) <= set(labels)}
        for checked in self._checked.values():
            checked -= {task for task in checked - self._failed if task[0] in self._missing}

    def restore_if_idle(self, models: Mapping[str, StoredModel]) -> None:
        """Start on the next pin if the server is idle. `models` has the pins' models, by name."""
        loaded_models = self._pool.loaded_models
        in_use = [loaded_model for loaded_model in loaded_models if loaded_model.users]
        if len(in_use) > 1 or any(loaded_model.is_closed for loaded_model in in_use):
            self.cancel_background()  # Requests to embed or evaluate do not call `preparing`.
        is_working = self._background and not self._background.done()
        is_busy = is_working or self._preparing_count or in_use
        if is_busy or not self._settings.cache_disk:
            return
        for pin_id, pin in self._pins.by_id.items():
            stored = models.get(pin.origin.name)
            if not stored or (task := (pin_id, stored.digest)) in self._failed:
                continue
            own = [m for m in loaded_models if m.model.weights.identity == pin.origin.weights]
            is_stale = pin_id in self._missing or pin.conditions != self._conditions(stored)
            is_unchecked = any(task not in self._checked.get(each.worker, ()) for each in own)
            if is_unchecked or (is_stale and not loaded_models):
                self._background = asyncio.create_task(self._restore_in_background(pin, task))
                return

    def cancel_background(self) -> None:
        if self._background:
            self._background.cancel()

    async def _restore_in_background(self, pin: Pin, task: _Task) -> None:
        async def work(lease: Lease) -> None:
            await self._restore(pin, model, lease.worker)

        try:
            model = await self._catalog.describe(pin.origin.name)
            weights, loaded_models = _weights_of(model), self._pool.loaded_models
            if any(m.worker.load.weights == weights and not m.is_closed for m in loaded_models):
                # A request without an engine borrows the worker, and leaves its keep_alive alone.
                borrow = VocabularyRequest(model.name, model, weights)
                (await self._pool.lease(borrow, work))[0].release()
            elif not loaded_models:
                await self._load_for_pins(model)
            for loaded_model in loaded_models:  # A worker with other load options has no pins.
                self._checked.setdefault(loaded_model.worker, set()).add(task)
        except PunaError as error:
            self._fail(pin, task, error)

    async def _load_for_pins(self, model: Model) -> None:
        async def set_num_ctx(lease: Lease) -> None:
            loaded = lease.loaded_model
            loaded.num_ctx, _ = self._load_planner.context_length(model, options, loaded)

        _require_caching(model)
        require_generator(model, "generate")
        options = merge_options(model.recipe.parameters, {})
        await self._catalog.prepare(model)
        load_request = self._load_planner.load_request(model, options, None)
        lease, _ = await self._pool.lease(load_request, set_num_ctx)
        self.used[model.name, model.weights.identity] = model
        try:
            for pin in list(self._pins.by_id.values()):
                if pin.origin.name == model.name:
                    await self._restore(pin, model, lease.worker)
            if len(lease.loaded_model.users) == 1:
                lease.loaded_model.dismiss()
        finally:
            lease.release()

    async def _restore(self, pin: Pin, model: Model, worker: WorkerClient) -> None:
        """A failure is logged, and costs only the snapshots."""
        task, checked = (pin.id, model.stored.digest), self._checked.setdefault(worker, set())
        async with self._locks.setdefault(task, asyncio.Lock()):
            if task in checked:
                return
            try:
                await self._compute_if_missing(pin, model, worker)
                self._missing.discard(task[0])
                self._failed.discard(task)
            except PunaError as error:
                self._fail(pin, task, error)
            checked.add(task)

    async def _compute_if_missing(self, pin: Pin, model: Model, worker: WorkerClient) -> None:
        _require_caching(model)
        longest = longest_context(model.header, merge_options(model.recipe.parameters, {}))
        warmer = Warmer(model, worker, self._templating, longest or 2**31 - 1)
        prefixes = await warmer.plan(pin.text, pin.role)
        chunk_limit = _BACKGROUND_CHUNK if asyncio.current_task() is self._background else None
        for prefix in prefixes:
            with suppress(PunaError):
                await warmer.keep(prefix, pin=True)
                continue
            log.info("%s: computing a pinned prompt of %d tokens again", model.name, prefix.length)
            async with aclosing(warmer.compute(prefix, chunk_limit)) as steps:
                async for _ in steps:
                    pass
            await warmer.keep(prefix, pin=True)
        labels, conditions = warmer.labels(prefixes), self._conditions(model.stored)

        def as_computed(latest: Pin) -> Pin:
            return replace(latest, tokens=prefixes[0].length, labels=labels, conditions=conditions)

        # A request may cancel this at any moment, and the record must agree with the markers.
        if not await asyncio.shield(self._pins.update(pin.id, as_computed)):
            await self._pins.release(labels)

    def _fail(self, pin: Pin, task: _Task, error: PunaError) -> None:
        if task not in self._failed:
            log.warning("%s: a pin is kept, but cannot be computed: %s", pin.origin.name, error)
        self._failed.add(task)

    def _conditions(self, model: StoredModel) -> str:
        """Return what the front knows of a snapshot's key without loading the model."""
        settings = self._settings
        return repr((model.digest, _versions(), settings.kv_cache_type, settings.flash_attention))


def _require_caching(model: Model) -> None:
    if (use := merge_options(model.recipe.parameters, {}).prompt_cache) != "all":
        raise BadRequestError(f"{model.name} has prompt_cache {use}")


def _weights_of(model: Model) -> Weights:
    return with_rope_options(model, merge_options(model.recipe.parameters, {})).weights


@cache
def _versions() -> tuple[str, str]:
    return version("puna"), bindings_version()
