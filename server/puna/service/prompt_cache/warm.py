"""From a text to the tokens with which its prompts will begin, and from those to snapshots."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from puna.catalog.model import Model
from puna.errors import BadRequestError, PromptTooLongError
from puna.messages.conversation import Conversation, Message
from puna.messages.generate import Delta, Generation
from puna.messages.progress import Progress
from puna.messages.worker import ListSlots
from puna.options import merge_options
from puna.pool.worker_client import WorkerClient
from puna.service.inference.prompt import PromptBuilder, resolve_chat_input
from puna.service.inference.request import GenerateRequest
from puna.service.inference.templating import Templating
from puna.snapshots.blocks import digest
from puna.snapshots.disk_store import VARIANT
from puna.util.text import with_plain_newlines

Role = Literal["system", "user", "raw"]

_PROGRESS_SECONDS = 1


@dataclass(frozen=True, slots=True)
class PromptPrefix:
    """What is saved for one spelling of a text."""

    tokens: list[int]  # The last is never reused, as a prompt's last token is always computed.
    trimmed_length: int  # This many tokens stay the same if a client trims the text's end.

    @property
    def length(self) -> int:
        return len(self.tokens) - 1

    @property
    def prompts(self) -> list[list[int]]:
        """A sliding-window or recurrent model resumes only where a prompt has ended."""
        is_trimmable = 0 < self.trimmed_length < self.length
        return [*([self.tokens[: self.trimmed_length + 1]] if is_trimmable else []), self.tokens]


@dataclass(frozen=True, slots=True)
class Warmer:
    """The caller must hold a lease on the worker. For `plan`, a vocabulary alone is enough."""

    model: Model
    worker: WorkerClient
    templating: Templating
    num_ctx: int

    async def plan(self, text: str, role: Role) -> list[PromptPrefix]:
        """Plan for the text with plain line breaks, then for any other spelling of it."""
        plain = with_plain_newlines(text)
        prefixes = [await self.prefix(plain, role)]
        for spelling in dict.fromkeys((text, plain.lstrip(), text.lstrip())):
            with suppress(PromptTooLongError):  # Then no client can send it either.
                other = prefixes[0] if spelling == plain else await self.prefix(spelling, role)
                if other not in prefixes:
                    prefixes.append(other)
        return prefixes

    async def prefix(self, text: str, role: Role) -> PromptPrefix:
        # What two questions have in common is the text, with all that the template puts before it.
        tokens = await self._encode(text, role)
        length = _common_length(tokens, await self._encode(text, role, "\n?"))
        other_text = await self._encode("y" if text.lstrip()[:1] == "x" else "x", role)
        if _common_length(tokens, other_text) >= length:
            raise BadRequestError("the template does not put this text at the start of the prompt")
        trimmed_length = length
        if role == "system" and text != text.rstrip():  # The other roles are trimmed anyway.
            for ending in ("", "\r\n"):
                trimmed = await self._encode(text.rstrip() + ending, role)
                trimmed_length = min(trimmed_length, _common_length(tokens, trimmed))
        return PromptPrefix(tokens[: length + 1], trimmed_length)

    async def compute(
        self, prefix: PromptPrefix, chunk_limit: int | None = None
    ) -> AsyncGenerator[Progress]:
        for tokens in prefix.prompts:
            generation = Generation(
                tokens, 1, chunk_limit=chunk_limit, is_warmup=True, adapters=self.model.adapters
            )
            with self.worker.submit(generation, lambda: None) as events:
                while True:
                    try:
                        async with asyncio.timeout(_PROGRESS_SECONDS):
                            if not isinstance(await events.next(), Delta):
                                break
                    except TimeoutError:
                        done = min(await self._count_computed(tokens), prefix.length)
                        yield Progress("reading", total=prefix.length, completed=done)
        yield Progress("reading", total=prefix.length, completed=prefix.length)

    async def keep(self, prefix: PromptPrefix, *, pin: bool, is_variant: bool = False) -> None:
        """Wait until the prefix is on disk. Raises PunaError if the worker does not have it."""
        for tokens in reversed(prefix.prompts):
            label = VARIANT if is_variant and tokens == prefix.tokens else ""
            await self.worker.keep(
                tokens, self.model.adapters, pin=self._label(tokens) if pin else label
            )

    def labels(self, prefixes: list[PromptPrefix]) -> tuple[str, ...]:
        """Return the labels that `keep` gives a pin's markers. The whole text's comes first."""
        return tuple(self._label(each) for prefix in prefixes for each in reversed(prefix.prompts))

    def _label(self, tokens: list[int]) -> str:
        weights, adapters = self.worker.load.weights, [each.digest for each in self.model.adapters]
        vision = weights.projector and weights.projector.identity
        return digest(
            ascii((weights.identity, weights.overrides, vision, adapters, tokens)).encode()
        )

    async def _encode(self, text: str, role: Role, question: str = " A") -> list[int]:
        request = sample_request(self.model.name, text, role, question)
        options = merge_options(self.model.recipe.parameters, {})
        chat_input = await resolve_chat_input(request, self.model, self.templating)
        builder = PromptBuilder(request, options, self.num_ctx, self.worker, self.templating)
        return (await builder.build(chat_input, self.model)).tokens

    async def _count_computed(self, tokens: list[int]) -> int:
        slots = await self.worker.call(ListSlots())
        own = (slot for slot in slots if slot.prompt_tokens == len(tokens))
        return next((slot.kv_tokens for slot in own), 0)


def sample_request(name: str, text: str, role: Role, question: str = " A") -> GenerateRequest:
    """Make a request in which a sample question follows the text."""
    messages = [Message("system", text), Message("user", question.strip())]
    if role != "system":
        messages = [Message("user", text.rstrip() + question)]
    conversation = Conversation(tuple(messages), is_chat=role != "raw")
    return GenerateRequest(name, conversation, truncate=False, raw=role == "raw")


def _common_length(first: list[int], second: list[int]) -> int:
    pairs = zip(first, second, strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
