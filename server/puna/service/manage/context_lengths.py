"""Tells clients how long a context a model really gets on this machine."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from puna.catalog.catalog import Catalog
from puna.catalog.model import Model, find_pooling
from puna.errors import PunaError
from puna.options import Options, merge_options
from puna.pool.loaded_models import LoadRequest
from puna.pool.pool import Pool
from puna.service.inference.embed import embedding_request
from puna.service.inference.load_request import LoadPlanner
from puna.store.manifests import StoredModel

_LIST_SECONDS = 2

_Key = tuple[str, float]  # These are a model's digest and its time of change.


def request_for(model: Model, options: Options, planner: LoadPlanner) -> LoadRequest:
    """The load that this model's usual job would ask for."""
    request = planner.load_request(model, options, None)
    if model.header.is_embedder:
        return embedding_request(request, find_pooling(model.header)[0])
    return request


class ContextLengths:
    """The context that a model really gets: the lesser of num_ctx and what memory can hold."""

    def __init__(self, planner: LoadPlanner, catalog: Catalog, pool: Pool) -> None:
        self._planner = planner
        self._catalog = catalog
        self._pool = pool
        self._listed: dict[_Key, int | None] = {}
        self._listing: asyncio.Task[None] | None = None

    async def of(self, model: Model, overrides: Mapping[str, Any]) -> int:
        """The answer is exact for a loaded model. Raises if the model could not be loaded."""
        options = merge_options(model.recipe.parameters, overrides)
        request = request_for(model, options, self._planner)
        ceiling = self._planner.ceiling(model, options)
        if affordable := self._pool.known_context(request, ceiling):
            return min(ceiling, affordable)
        await self._catalog.prepare(model)
        if not (forecast := await self._pool.forecast(request)):
            return ceiling
        if forecast.refusal:
            raise PunaError(forecast.refusal)
        return min(ceiling, forecast.max_context)

    async def of_stored(self, stored: StoredModel) -> int | None:
        """Return None for a model that cannot be loaded here."""
        with suppress(PunaError, OSError):
            return await self.of(await self._catalog.describe(str(stored.name)), {})
        return None

    async def of_all(self, models: list[StoredModel]) -> list[int | None]:
        """Frontends poll the list, so each model is measured once, and a slow one is left out."""
        keys = list(map(_key, models))
        for gone in self._listed.keys() - keys:
            del self._listed[gone]
        if not self._listing or self._listing.done():
            self._listing = asyncio.create_task(self._measure(models))
        await asyncio.wait([self._listing], timeout=_LIST_SECONDS)
        return [self._listed.get(key) for key in keys]

    async def close(self) -> None:
        if self._listing:
            self._listing.cancel()
            await asyncio.wait([self._listing])

    async def _measure(self, models: list[StoredModel]) -> None:
        loaded = {_key(each.model.stored) for each in self._pool.loaded_models}
        for stored in sorted(models, key=lambda each: _key(each) not in loaded):
            if _key(stored) in loaded or _key(stored) not in self._listed:
                with suppress(PunaError, OSError):
                    model = await self._catalog.describe(str(stored.name))
                    # A list must not start a translation, which may copy all the weights.
                    if model.ollama_layout and not model.weights.path.exists():
                        continue
                self._listed[_key(stored)] = await self.of_stored(stored)


def _key(model: StoredModel) -> _Key:
    return model.digest, model.modified_at
