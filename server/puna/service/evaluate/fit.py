"""Answers "will this model fit here, where, and with how much context?", without loading it."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

from puna.catalog.catalog import Catalog
from puna.catalog.model import Model, VisionSupport
from puna.errors import BusyError, NotFoundError, PunaError
from puna.options import merge_options
from puna.pool.forecast import Forecast
from puna.service import Service
from puna.service.inference.load_request import LoadPlanner
from puna.service.manage.context_lengths import request_for
from puna.service.manage.transfers import Puller
from puna.store.store import Store
from puna.util.scratch import large_scratch_in


@dataclass(frozen=True, slots=True)
class Fit:
    model: Model
    is_pulled: bool
    wanted_context: int
    forecast: Forecast | None = None  # There is none on a cluster, or if the model cannot be read.
    context_length: int = 0
    refusal: str = ""


async def check_fit(
    name: str, overrides: Mapping[str, Any], service: Service, *, insecure: bool
) -> Fit:
    """A model that is not in the store is judged by its headers, and is not pulled."""
    async with AsyncExitStack() as stack:
        catalog = service.catalog
        try:
            model = await catalog.describe(name)
        except NotFoundError:
            merge_options({}, overrides)  # A bad option is refused before any download.
            catalog = await stack.enter_async_context(_outlined(name, service, insecure=insecure))
            model = await catalog.describe(name)
        options = merge_options(model.recipe.parameters, overrides)
        planner = LoadPlanner(service.settings)
        request = request_for(model, options, planner)
        fit = Fit(model, catalog is service.catalog, planner.ceiling(model, options))
        try:
            # A dry load reads no projector, so none is translated.
            await catalog.prepare(replace(model, vision=VisionSupport()))
            forecast = await service.pool.forecast(request)
        except BusyError:
            raise
        except PunaError as error:
            return replace(fit, refusal=str(error))
    if not forecast:
        return replace(fit, context_length=fit.wanted_context)
    affordable = service.pool.known_context(request, fit.wanted_context) or forecast.max_context
    length = min(fit.wanted_context, affordable)
    return replace(fit, forecast=forecast, context_length=length, refusal=forecast.refusal)


@asynccontextmanager
async def _outlined(name: str, service: Service, *, insecure: bool) -> AsyncIterator[Catalog]:
    """Pull the outlines of a model's files into a store of their own, and yield its catalog."""
    folder = service.evaluator.folder  # The server sweeps this folder's scratch when it starts.
    folder.mkdir(0o700, parents=True, exist_ok=True)
    async with large_scratch_in(folder) as scratch:
        settings = service.settings.model_copy(update={"models": scratch, "home": scratch})
        store = Store(scratch)
        pulling = Puller(store, settings, only_outlines=True).pull(name, insecure=insecure)
        async with aclosing(pulling) as lines:
            async for _ in lines:
                pass
        catalog = Catalog(store, settings)
        try:
            yield catalog
        finally:
            await catalog.close()
