"""Deletes a model, with all that exists only for its sake."""

from contextlib import suppress

from puna.errors import PunaError
from puna.service import Service
from puna.service.caching import clear_cache


async def delete_model(service: Service, name: str) -> None:
    model = None
    with suppress(PunaError):  # one that cannot be read can still be deleted
        model = await service.catalog.describe(name)
    await service.catalog.delete(name)
    for resident in service.pool.residents:
        if not resident.model.stored.path.exists():
            await service.pool.unload(resident.model.weights)
    if model and not model.header.path.exists():  # no other name has these weights
        await clear_cache(service, model.weights.identity)
