"""Template work for the front: done in the sandbox, and remembered where it cannot change."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from puna.chat import choice, inspection
from puna.chat.choice import Choices
from puna.chat.rendering import Adapter, Markers, Rendered
from puna.chat.replies.formats import ReplyFormat
from puna.chat.replies.learning import learn_format
from puna.chat.templates import CHATML_END, Template, Traits
from puna.errors import TemplateError
from puna.service.catalog import Model
from puna.types import Conversation, SpecialTokens
from puna.worker import sandbox_jobs
from puna.worker.sandbox import Sandbox

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_REMEMBERED_RESULTS = 256


@dataclass(frozen=True, slots=True)
class Binding:
    """A template together with a vocabulary."""

    template: Template
    markers: Markers
    end_of_turn: str | None
    end_tokens: frozenset[int]
    stops: tuple[str, ...]
    reply_format: ReplyFormat


class Templating:
    def __init__(self, hang_timeout: float) -> None:
        self._sandbox = Sandbox(hang_timeout)
        self._results: dict[Hashable, asyncio.Future[Any]] = {}

    async def close(self) -> None:
        await self._sandbox.close()

    async def check_syntax(self, template: Template) -> None:
        await self._sandbox.run(partial(sandbox_jobs.compile_template, template))

    async def inspect(self, template: Template) -> Traits:
        async def work() -> Traits:
            try:
                return await self._sample(template, inspection.inspect)
            except TemplateError as error:
                return Traits(fault=str(error))

        return await self._once(template, work)

    async def choices(self, model: Model) -> Choices:
        async def work() -> Choices:
            choices = await choice.choose(
                written=model.recipe.template,
                built_in=model.header.chat_template,
                renderer=model.recipe.config.get("renderer") or "",
                inspect=self.inspect,
            )
            if choices.usual.fallback and not model.header.is_embedder:
                log.warning("%s: %s", model.name, choices.usual.fallback)
            return choices

        return await self._once(model.stored.digest, work)

    async def bind(self, template: Template, model: Model, special: SpecialTokens) -> Binding:
        async def work() -> Binding:
            closer, reply_format, traits = None, ReplyFormat(), await self.inspect(template)
            if not traits.fault:
                find = partial(inspection.find_end_of_turn, special=special)
                closer = await self._sample(template, find)
            if able := traits.capabilities & {"tools", "thinking"}:
                learn = partial(
                    learn_format, capabilities=able, special=special, end_of_turn=closer
                )
                reply_format = await self._sample(template, learn)
            tokens = special.control | special.added
            return Binding(
                template,
                Markers(special.bos, special.eos, "\0".join(special.control)),
                closer,
                frozenset([tokens[closer]] if closer else ()),
                # A model that was not made for ChatML spells its marker out.
                (CHATML_END,) if template.origin == "chatml" else (),
                reply_format,
            )

        return await self._once((template, model.weights), work)

    async def render(
        self, binding: Binding, conversation: Conversation, adapt: Adapter | None = None
    ) -> Rendered:
        work = partial(sandbox_jobs.render, binding.template, conversation, binding.markers, adapt)
        return await self._sandbox.run(work)

    async def _sample(self, template: Template, study: Callable[[Template], Result]) -> Result:
        return await self._sandbox.run(partial(sandbox_jobs.sample, template, study))

    async def _once(self, key: Hashable, work: Callable[[], Awaitable[Result]]) -> Result:
        """The result of `work`, shared by all who ask with this key unless it failed."""
        task = self._results.get(key)
        if task is None or (task.done() and task.exception()):
            task = self._results[key] = asyncio.ensure_future(work())
            if len(self._results) > _REMEMBERED_RESULTS:
                del self._results[next(iter(self._results))]
        result: Result = await asyncio.shield(task)
        return result
