"""Runs templates in the sandbox for the front, and caches the results that cannot change."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from puna.catalog.model import Model
from puna.chat import inspection, renderers, templates
from puna.chat.inspection import learn_guard
from puna.chat.output.learning import learn_format
from puna.chat.output.reply_format import ReplyFormat
from puna.chat.render_limits import OverrunError, RunawayError
from puna.chat.rendering import ConversationEdit, Rendered, SpecialTexts
from puna.chat.templates import (
    CHATML_END,
    Template,
    TemplateChoice,
    TemplateChoices,
    TemplateTraits,
)
from puna.chat.thinking import ThinkingControls, learn_controls
from puna.errors import TemplateError
from puna.messages.conversation import Conversation, SpecialTokens
from puna.sandbox import jobs
from puna.sandbox.client import SandboxClient

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_MAX_CACHED_RESULTS = 256


@dataclass(frozen=True, slots=True)
class BoundTemplate:
    """A template together with a vocabulary."""

    template: Template
    markers: SpecialTexts
    end_of_turn: str | None
    end_tokens: frozenset[int]
    stops: tuple[str, ...]
    reply_format: ReplyFormat
    # These are the role and the text of each message that the Modelfile supplies.
    own_texts: frozenset[tuple[str, str]] = frozenset()
    error: str = ""  # If it is set, nothing can be rendered, and only a raw prompt works.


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
                    error=str(error), is_provisional=isinstance(error, OverrunError)
                )

        if self._provisional_error(template):
            del self._results[template]
        return await self._once(template, work)

    async def choices(self, model: Model, switches: str = "") -> TemplateChoices:
        header, renderer = model.header, str(model.recipe.config.get("renderer") or "")
        if not (renderer or model.recipe.template or header.chat_template):
            renderer = renderers.implied_renderer(header.architecture)
        if renderer == "gemma4":
            renderer = renderers.gemma4_variant(model.name, header.parameter_count)
        key = (model.stored.digest, renderer, switches)

        async def inspect(template: Template) -> TemplateTraits:
            traits = await self.inspect(template)
            if traits.is_provisional:
                self._results.pop(key, None)
            return traits

        async def work() -> TemplateChoices:
            choices = await templates.choose_template(
                written=model.recipe.template,
                built_in=header.chat_template,
                renderer=renderer,
                switches=switches,
                inspect=inspect,
            )
            if choices.usual.fallback_warning and not (header.is_embedder or switches):
                log.warning("%s: %s", model.name, choices.usual.fallback_warning)
            return choices

        return await self._once(key, work)

    async def thinking_controls(self, choice: TemplateChoice) -> ThinkingControls:
        if "thinking" not in choice.traits.capabilities:
            return ThinkingControls()
        template = choice.template
        return await self._once((template, "think"), lambda: self._sample(template, learn_controls))

    async def bind(self, template: Template, model: Model, special: SpecialTokens) -> BoundTemplate:
        async def work() -> BoundTemplate:
            if error := self._provisional_error(template):  # This request has just waited for it.
                del self._results[template]
                raise OverrunError(error)
            closer, reply_format, traits = None, ReplyFormat(), await self.inspect(template)
            if traits.is_provisional:
                raise OverrunError(traits.error)
            if not traits.error:
                find = partial(inspection.find_end_of_turn, special=special)
                closer = await self._sample(template, find)
            if able := traits.capabilities & {"tools", "thinking"}:
                learn = partial(
                    learn_format, capabilities=able, special=special, end_of_turn=closer
                )
                reply_format = await self._sample(template, learn)
            turns = partial(learn_guard, special=special, end_of_turn=closer, form=reply_format)
            try:
                guard = await self._sample(template, turns)
            except RunawayError as runaway:
                return _unusable(template, runaway)
            tokens = special.control | special.added
            return BoundTemplate(
                template,
                SpecialTexts(special.bos, special.eos, guard),
                closer,
                frozenset([tokens[closer]] if closer else ()),
                # A model that was not made for ChatML spells its marker out.
                (CHATML_END,) if template.origin == "chatml" else (),
                reply_format,
            )

        try:
            bound_template, recipe = await self._once((template, model.weights), work), model.recipe
        except OverrunError as error:  # It is caught outside `work` so that it is not cached.
            return _unusable(template, error)
        own = {("system", recipe.system), *((each.role, each.content) for each in recipe.messages)}
        return replace(bound_template, own_texts=frozenset(pair for pair in own if pair[1]))

    async def render(
        self,
        bound_template: BoundTemplate,
        conversation: Conversation,
        adapt: ConversationEdit | None = None,
    ) -> Rendered:
        if bound_template.error:
            raise TemplateError(bound_template.error)
        if bound_template.own_texts:
            conversation = _trusting(bound_template.own_texts, conversation)
        template, markers = bound_template.template, bound_template.markers
        work = partial(jobs.render, template, conversation, markers, adapt)
        return await self._run(template, work)

    async def find_fault(self, schema_text: str, value_text: str) -> str | None:
        """Return what a value breaks of its JSON Schema, or None if that cannot be known."""
        try:
            return await self._sandbox.run(
                partial(jobs.find_fault, schema_text, value_text), "schema"
            )
        except OverrunError:
            return None

    async def _sample(self, template: Template, probe: Callable[[Template], Result]) -> Result:
        return await self._run(template, partial(jobs.sample, template, probe))

    async def _run(self, template: Template, work: Callable[[], Result]) -> Result:
        # Requests can bring any number of templates, so all of those share one lane.
        lane = "request" if template.origin == "request" else template.source
        return await self._sandbox.run(work, lane)

    def _provisional_error(self, template: Template) -> str:
        """Return why the template's last inspection failed, if another try might succeed."""
        task = self._results.get(template)
        traits: TemplateTraits = (
            task.result() if task and task.done() and not task.exception() else TemplateTraits()
        )
        return traits.error if traits.is_provisional else ""

    async def _once(self, key: Hashable, work: Callable[[], Awaitable[Result]]) -> Result:
        """Run `work` once for all callers with this key. A failure is not cached."""
        task = self._results.get(key)
        if task is None or (task.done() and task.exception()):
            task = self._results[key] = asyncio.ensure_future(work())
            if len(self._results) > _MAX_CACHED_RESULTS:
                del self._results[next(iter(self._results))]
        result: Result = await asyncio.shield(task)
        return result


def _unusable(template: Template, error: TemplateError) -> BoundTemplate:
    return BoundTemplate(
        template, SpecialTexts(), None, frozenset(), (), ReplyFormat(), error=str(error)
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
