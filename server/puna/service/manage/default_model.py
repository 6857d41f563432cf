"""Chooses a model for clients of single-model servers, such as llama.vim, which name none."""

import asyncio

from puna.errors import BadRequestError
from puna.service import Service

_NAMES_SHOWN = 4


async def named_or_only_capable(name: str, capability: str, service: Service) -> str:
    """Without a name, take the only loaded model with the capability, or the only stored one."""
    if name:
        return name
    loaded = [each.model for each in service.pool.loaded_models]
    names = {model.name for model in loaded if await service.lister.can(model, capability)}
    if not names:
        stored = await asyncio.to_thread(service.store.list)
        pairs = zip(stored, await service.lister.facts(stored), strict=True)
        names = {str(model.name) for model, facts in pairs if capability in facts.capabilities}
    if len(names) == 1:
        return names.pop()
    if not names:
        raise BadRequestError(f"model is required, and none has the capability {capability}")
    raise BadRequestError(
        f"model is required, as {len(names)} have the capability {capability} "
        f"({', '.join(sorted(names)[:_NAMES_SHOWN])}); name one, or load only one"
    )
