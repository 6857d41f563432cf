"""Work that needs a model's vocabulary alone, and so never loads or evicts weights."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from puna.errors import BadRequestError
from puna.pool.leasing import Pool
from puna.pool.residents import LoadRequest
from puna.service.catalog import Catalog, Model
from puna.worker.handle import WorkerClient

Result = TypeVar("Result")


async def named_or_only_model(name: str, catalog: Catalog, pool: Pool[Model]) -> Model:
    if name:
        return await catalog.get(name)
    loaded_models = pool.loaded_models
    if len(loaded_models) != 1:
        raise BadRequestError(f"model is required, as {len(loaded_models)} models are loaded")
    return loaded_models[0].model


async def with_vocabulary(
    model: Model, pool: Pool[Model], work: Callable[[WorkerClient], Awaitable[Result]]
) -> Result:
    load_request = LoadRequest(model.name, model, model.weights, engine=None)
    lease, result = await pool.lease(load_request, lambda lease: work(lease.worker))
    lease.release()
    return result
