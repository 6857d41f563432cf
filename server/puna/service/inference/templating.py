"""Template work for the front: done in the sandbox, and remembered where it cannot change."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from puna.catalog.model import Model
from puna.chat import inspection, templates
from puna.chat.inspection import learn_guard
from puna.chat.output.learning import learn_format
from puna.chat.output.reply_format import ReplyFormat
from puna.chat.render_limits import OverrunError, RunawayError
from puna.chat.rendering import ConversationEdit, Markers, Rendered
from puna.chat.templates import CHATML_END, Template, TemplateChoices, TemplateTraits
from puna.errors import TemplateError
from puna.messages.conversation import Conversation, SpecialTokens
from puna.sandbox import jobs
from puna.sandbox.client import SandboxClient

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_REMEMBERED_RESULTS = 256


@dataclass(frozen=True, slots=True)
class BoundTemplate:
    """A template together with a vocabulary."""

    template: Template
    markers: Markers
    end_of_turn: str | None
    end_tokens: frozenset[int]
    stops: tuple[str, ...]
    reply_format: ReplyFormat
    own_texts: frozenset[tuple[str, str]] = frozenset()  # The Modelfile's, each with its role.
    fault: str = ""  # Why nothing can be rendered. A raw prompt still works.


class Templating:
    def __init__(self, hang_timeout: float) -> None:
        self._sandbox = SandboxClient(hang_timeout)
        self._results: dict[Hashable, asyncio.Future[Any]] = {}

    async def close(self) -> None:
        await self._sandbox.close()

    async def check_syntax(self, template: Template) -> None:
        await self._run(template, partial(jobs.compile_template, template))

    async def inspect(self, template: Template) -> TemplateTraits:
        async def work() -> TemplateTraits:
            try:
                return await self._sample(template, inspection.inspect)
            except TemplateError as error:
                return TemplateTraits(
                    fault=str(error), is_provisional=isinstance(error, OverrunError)
                )

        if self._provisional_fault(template):
            del self._results[template]
        return await self._once(template, work)

    async def choices(self, model: Model) -> TemplateChoices:
        async def inspect(template: Template) -> TemplateTraits:
            traits = await self.inspect(template)
            if traits.is_provisional:
                self._results.pop(model.stored.digest, None)
            return traits

        async def work() -> TemplateChoices:
            choices = await templates.choose_template(
                written=model.recipe.template,
                built_in=model.header.chat_template,
                renderer=model.recipe.config.get("renderer") or "",
                inspect=inspect,
            )
            if choices.usual.fallback and not model.header.is_embedder:
                log.warning("%s: %s", model.name, choices.usual.fallback)
            return choices

        return await self._once(model.stored.digest, work)

    async def bind(self, template: Template, model: Model, special: SpecialTokens) -> BoundTemplate:
        async def work() -> BoundTemplate:
            if fault := self._provisional_fault(template):  # This request has just waited for it.
                del self._results[template]
                raise OverrunError(fault)
            closer, reply_format, traits = None, ReplyFormat(), await self.inspect(template)
            if traits.is_provisional:
                raise OverrunError(traits.fault)
            if not traits.fault:
                find = partial(inspection.find_end_of_turn, special=special)
                closer = await self._sample(template, find)
            if able := traits.capabilities & {"tools", "thinking"}:
                learn = partial(
                    learn_format, capabilities=able, special=special, end_of_turn=closer
                )
                reply_format = await self._sample(template, learn)
            learn_turns = partial(
                learn_guard, special=special, end_of_turn=closer, form=reply_format
            )
            try:
                guard = await self._sample(template, learn_turns)
            except RunawayError as error:
                return _unusable(template, error)
            tokens = special.control | special.added
            return BoundTemplate(
                template,
                Markers(special.bos, special.eos, guard),
                closer,
                frozenset([tokens[closer]] if closer else ()),
                # A model that was not made for ChatML spells its marker out.
                (CHATML_END,) if template.origin == "chatml" else (),
                reply_format,
            )

        try:
            bound_template, recipe = await self._once((template, model.weights), work), model.recipe
        except OverrunError as error:  # It is caught out here so as not to be remembered.
            return _unusable(template, error)
        own = {("system", recipe.system), *((each.role, each.content) for each in recipe.messages)}
        return replace(bound_template, own_texts=frozenset(pair for pair in own if pair[1]))

    async def render(
        self,
        bound_template: BoundTemplate,
        conversation: Conversation,
        adapt: ConversationEdit | None = None,
    ) -> Rendered:
        if bound_template.fault:
            raise TemplateError(bound_template.fault)
        if bound_template.own_texts:
            conversation = _trusting(bound_template.own_texts, conversation)
        work = partial(
            jobs.render,
            bound_template.template,
            conversation,
            bound_template.markers,
            adapt,
        )
        return await self._run(bound_template.template, work)

    async def _sample(self, template: Template, study: Callable[[Template], Result]) -> Result:
        return await self._run(template, partial(jobs.sample, template, study))

    async def _run(self, template: Template, work: Callable[[], Result]) -> Result:
        # Requests can bring any number of templates, so all of those share one lane.
        return await self._sandbox.run(
            work, "request" if template.origin == "request" else template
        )

    def _provisional_fault(self, template: Template) -> str:
        """Why its last inspection failed, if the next one may not."""
        task = self._results.get(template)
        traits: TemplateTraits = (
            task.result() if task and task.done() and not task.exception() else TemplateTraits()
        )
        return traits.fault if traits.is_provisional else ""

    async def _once(self, key: Hashable, work: Callable[[], Awaitable[Result]]) -> Result:
        """The result of `work`, shared by all who ask with this key unless it failed."""
        task = self._results.get(key)
        if task is None or (task.done() and task.exception()):
            task = self._results[key] = asyncio.ensure_future(work())
            if len(self._results) > _REMEMBERED_RESULTS:
                del self._results[next(iter(self._results))]
        result: Result = await asyncio.shield(task)
        return result


def _unusable(template: Template, error: TemplateError) -> BoundTemplate:
    return BoundTemplate(
        template, Markers(), None, frozenset(), (), ReplyFormat(), fault=str(error)
    )


def _trusting(own_texts: frozenset[tuple[str, str]], conversation: Conversation) -> Conversation:
    """Some clients read a Modelfile's text from /api/show, and send it back as their own."""
    messages = (
        replace(each, is_trusted=True)
        if (each.role, each.content) in own_texts
        and not (each.thinking or each.tool_calls or each.tool_name or each.tool_call_id)
        else each
        for each in conversation.messages
    )
    return replace(conversation, messages=tuple(messages))
