"""Lists, clears and fills the prompt cache."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

from puna.errors import BadRequestError, PunaError
from puna.service import Service
from puna.service.generation import Prepared
from puna.service.requests import Request
from puna.snapshots.shelf import Shelf, Shelved
from puna.types import Adapter, Conversation, Delta, Generation, Message, Progress
from puna.worker.handle import Worker

log = logging.getLogger(__name__)

Role = Literal["system", "user", "raw"]

_PROGRESS_SECONDS = 1
_BETWEEN_TRIALS_SECONDS = 10  # so that a keep_alive of 0 does not load the model for each


@dataclass(frozen=True, slots=True)
class SavedPrompt:
    id: str
    model: str
    tokens: int
    size: int  # with what it shares with others
    used_at: float
    is_pinned: bool


async def saved_prompts(service: Service) -> tuple[list[SavedPrompt], int]:
    """The prompts on disk, the latest first, and the bytes that they take together."""
    copies = [entry for found in await service.nodes.at_each_home(_scan) for entry in found]
    # Of a block that several nodes have, the one that is pinned or was used last.
    ranked = sorted(copies, key=lambda entry: (entry.is_pinned, entry.used_at))
    entries = {entry.block.name: entry for entry in ranked}.values()
    sizes: dict[str, int] = {}
    for block in sorted((entry.block for entry in entries), key=lambda block: block.start):
        sizes[block.name] = block.size + sizes.get(block.parent, 0)
    parents = {entry.block.parent for entry in entries}

    def described(entry: Shelved) -> SavedPrompt:
        block = entry.block
        return SavedPrompt(
            block.name[:12],
            block.model,
            block.end,
            sizes[block.name],
            entry.used_at,
            entry.is_pinned,
        )

    ends = [described(each) for each in entries if each.is_pinned or each.block.name not in parents]
    return sorted(ends, key=lambda end: -end.used_at), sum(entry.block.size for entry in copies)


async def clear_cache(service: Service, weights: str | None, *, for_good: bool = False) -> int:
    """Forget the prompts of the weights with this identity, or of all. Gives the bytes freed.

    With `for_good`, their workers save no more, and leave after the replies that they have.
    """
    for resident in service.pool.residents:
        if weights in (None, resident.model.weights.identity):
            if for_good:
                resident.dismiss(for_good=True)
            with suppress(PunaError):  # a worker that has failed holds nothing
                await resident.worker.wait_until_loaded()
                await resident.worker.clear_cache(for_good=for_good)
    await service.pool.settle()
    return sum(await service.nodes.at_each_home(partial(_clear, weights)))


async def warm(
    service: Service, name: str, text: str, role: Role, *, pin: bool
) -> AsyncGenerator[Progress]:
    """Compute the tokens with which every prompt that has this text begins, and save them."""
    if not service.settings.cache_disk:
        raise BadRequestError("nothing can be saved, as PUNA_CACHE_DISK is 0")
    if not text.strip():
        raise BadRequestError("text: it is empty")
    model = await service.catalog.describe(name)

    async def prepare(request: Request) -> Prepared:
        return await service.generator.prepare(request, model, time.perf_counter_ns())

    async def tokens_of(request: Request) -> list[int]:
        trial = await prepare(replace(request, keep_alive=_BETWEEN_TRIALS_SECONDS))
        trial.lease.release()
        assert trial.prompt
        return trial.prompt.tokens

    other_text = await tokens_of(_asking(" A", name, "y" if text.lstrip()[0] == "x" else "x", role))
    other_question = await tokens_of(_asking("\n?", name, text, role))
    prepared = await prepare(_asking(" A", name, text, role))
    try:
        assert prepared.prompt
        if prepared.options.prompt_cache != "all":
            raise BadRequestError(f"{model.name} has prompt_cache {prepared.options.prompt_cache}")
        # What two questions have in common is the text, with all that the template puts before it.
        first = prepared.prompt.tokens
        pairs = enumerate(zip(first, other_question, strict=False))
        length = next((index for index, (own, other) in pairs if own != other), 0)
        if first[:length] == other_text[:length]:
            raise BadRequestError("the template does not put this text at the start of the prompt")
        for warning in prepared.warnings:
            yield Progress(f"warning: {warning}")
        worker, tokens = prepared.lease.worker, first[: length + 1]  # the last is not kept
        async with aclosing(_compute(worker, tokens, model.adapters)) as counts:
            async for done in counts:
                yield Progress("reading", total=length, completed=min(done, length))
        yield Progress("saving")
        await worker.keep(tokens, model.adapters, pin=pin)
        yield Progress("success", total=length, completed=length)
    finally:
        prepared.lease.release()


def _asking(question: str, name: str, text: str, role: Role) -> Request:
    request = Request(name, Conversation(()), truncate=False, render_only=True, raw=role == "raw")
    messages = [Message("system", text), Message("user", question.strip())]
    if role != "system":
        messages = [Message("user", text.rstrip() + question)]
    return replace(request, conversation=Conversation(tuple(messages), is_chat=role != "raw"))


async def _compute(
    worker: Worker, tokens: list[int], adapters: tuple[Adapter, ...]
) -> AsyncGenerator[int]:
    """Gives the number computed now and then."""
    generation = Generation(tokens, 1, is_lasting=True, adapters=adapters)
    with worker.generate(generation, lambda: None) as events:
        while True:
            try:
                async with asyncio.timeout(_PROGRESS_SECONDS):
                    if not isinstance(await events.next(), Delta):
                        break
            except TimeoutError:
                own = (slot for slot in await worker.slots() if slot.prompt_tokens == len(tokens))
                yield next((slot.kv_tokens for slot in own), 0)
    yield len(tokens)


def _scan(home: Path) -> list[Shelved]:
    return Shelf(home, log.warning).scan()


def _clear(weights: str | None, home: Path) -> int:
    return Shelf(home, log.warning).clear(weights)
