"""Lists and fills the prompt cache."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, replace

from puna.errors import BadRequestError
from puna.messages.progress import Progress
from puna.service import Service
from puna.service.prompt_cache.warm import Role, Warmer, sample_request
from puna.snapshots.disk_store import VARIANT, StoredBlock
from puna.util.text import with_plain_newlines


@dataclass(frozen=True, slots=True)
class SavedPrompt:
    id: str
    model: str
    tokens: int
    size: int  # It includes blocks shared with other prompts, and is 0 for a pin not yet computed.
    used_at: float
    is_pinned: bool


async def saved_prompts(service: Service) -> tuple[list[SavedPrompt], int]:
    """Return the pins and saved prompts, latest first, and the bytes that they take together."""
    copies = await service.retention.sweep()
    # If several nodes have a block, the copy that is pinned or was used last stands for it.
    ranked = sorted(copies, key=lambda entry: (entry.is_pinned, entry.used_at))
    entries = {entry.block.name: entry for entry in ranked}.values()
    sizes: dict[str, int] = {}
    for block in sorted((entry.block for entry in entries), key=lambda block: block.start):
        sizes[block.name] = block.size + sizes.get(block.parent, 0)

    def described(entry: StoredBlock) -> SavedPrompt:
        block, used_at = entry.block, entry.used_at
        size = sizes[block.name]
        return SavedPrompt(block.name[:12], block.model, block.end, size, used_at, entry.is_pinned)

    prompts = []
    labelled = {label: entry for entry in entries for label in entry.labels}
    pins, old_pins = service.retention.pins.by_id.values(), service.retention.old_pins.waiting
    shown: set[tuple[str, str]] = set()
    for pin in sorted(pins, key=lambda pin: pin.is_inherited):
        row = SavedPrompt(pin.id[:12], pin.origin.name, pin.tokens, 0, pin.pinned_at, True)
        if entry := labelled.get(pin.labels[0] if pin.labels else ""):
            row = replace(described(entry), id=row.id, model=row.model)
        if not (pin.is_inherited and (pin.origin.weights, pin.text) in shown):
            prompts.append(row)
        shown.add((pin.origin.weights, pin.text))
    for old in old_pins:
        prompts.append(
            SavedPrompt(old.id[:12], old.model, len(old.tokens), old.size, old.used_at, True)
        )
    parents = {entry.block.parent for entry in entries}
    listed = {VARIANT}.union(*(pin.labels for pin in pins))
    for entry in entries:
        if (entry.is_pinned or entry.block.name not in parents) and not entry.labels & listed:
            prompts.append(described(entry))
    size = sum(entry.block.size for entry in copies) + sum(old.size for old in old_pins)
    return sorted(prompts, key=lambda prompt: -prompt.used_at), size


async def warm(
    service: Service, name: str, text: str, role: Role, *, pin: bool
) -> AsyncGenerator[Progress]:
    """Compute the tokens with which every prompt that has this text begins, and save them."""
    if not service.settings.cache_disk:
        raise BadRequestError("nothing can be saved, as PUNA_CACHE_DISK is 0")
    if not text.strip():
        raise BadRequestError("text: it is empty")
    model = await service.catalog.describe(name)
    request = sample_request(name, with_plain_newlines(text), role)
    leased, _, _ = await service.generator.prepare(request, model)
    try:
        if leased.options.prompt_cache != "all":
            raise BadRequestError(f"{model.name} has prompt_cache {leased.options.prompt_cache}")
        warmer = Warmer(model, leased.lease.worker, service.templating, leased.num_ctx)
        prefixes = await warmer.plan(text, role)
        for warning in leased.warnings:
            yield Progress(f"warning: {warning}")
        for index, prefix in enumerate(prefixes):
            async with aclosing(warmer.compute(prefix)) as steps:
                async for step in steps:
                    yield step
            yield Progress("saving")
            await warmer.keep(prefix, pin=pin, is_variant=index > 0)
        if pin:
            await service.retention.restorer.pin(warmer, text, role, prefixes)
        yield Progress("success", total=prefixes[0].length, completed=prefixes[0].length)
    finally:
        leased.lease.release()
