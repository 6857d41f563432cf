"""Work that needs a model's vocabulary alone, and so never loads or evicts weights."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from puna.errors import BadRequestError
from puna.pool import Booking, Pool
from puna.service.catalog import Catalog, Model
from puna.worker.handle import Worker

Result = TypeVar("Result")


async def named_or_only_model(name: str, catalog: Catalog, pool: Pool[Model]) -> Model:
    if name:
        return await catalog.get(name)
    residents = pool.residents
    if len(residents) != 1:
        raise BadRequestError(f"model is required, as {len(residents)} models are loaded")
    return residents[0].model


async def with_vocabulary(
    model: Model, pool: Pool[Model], work: Callable[[Worker], Awaitable[Result]]
) -> Result:
    booking = Booking(model.name, model, model.weights, engine=None)
    lease, result = await pool.lease(booking, lambda lease: work(lease.worker))
    lease.release()
    return result
