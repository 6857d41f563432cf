"""Deletes a model, with all that exists only for its sake."""

import logging
from contextlib import suppress

from puna.catalog.model import Model
from puna.errors import PunaError
from puna.service import Service

log = logging.getLogger(__name__)


async def delete_model(service: Service, name: str) -> None:
    model = None
    with suppress(PunaError):  # A model that cannot be read can still be deleted.
        model = await service.catalog.describe(name)
    await service.catalog.delete(name)
    try:
        # This comes before the unload, at which an idle worker would save its prompts.
        await service.retention.after_delete(name, model)
    except (PunaError, OSError) as error:
        log.warning("%s was deleted, but %s", name, error)
    if model and not model.header.path.exists():  # No other name has these weights.
        service.generator.activity.history.clear(model.weights.identity)
        await service.pool.unload(model.weights)  # This also ends a vocabulary-only worker.
    for loaded_model in service.pool.loaded_models:
        if await _has_lost_its_name(service, loaded_model.model):
            await service.pool.unload(loaded_model.model.weights)
    if model:
        await _remove_copies(service, model)


async def _has_lost_its_name(service: Service, model: Model) -> bool:
    if model.stored.path.exists():
        return False
    try:  # Puna and Ollama both move names between the store's two trees.
        named = await service.catalog.describe(model.name)
    except PunaError:
        return True
    return named.weights.identity != model.weights.identity


async def _remove_copies(service: Service, model: Model) -> None:
    files = [model.weights.path, *(adapter.path for adapter in model.adapters)]
    files += [model.weights.projector.path] if model.weights.projector else []
    files += [model.draft.file.path] if model.draft else []
    try:
        await service.nodes.remove_copies([file for file in files if not file.exists()])
    except PunaError as error:
        log.warning("%s was deleted, but not all copies of its files: %s", model.name, error)
