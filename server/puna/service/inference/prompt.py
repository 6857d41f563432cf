"""From a request's conversation to tokens that fit the context.

`resolve_chat_input` chooses the template, before any weights are loaded. `PromptBuilder` then has
the sandbox render a `PromptText`, has the worker tokenise that, and returns a `Prompt`.
"""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from puna.catalog.model import Model
from puna.chat.message_rewrite import MessageRewrite
from puna.chat.output.call_prefixes import call_marker
from puna.chat.output.reply_format import ReplyFormat
from puna.chat.output.tool_schemas import tools_by_name
from puna.chat.templates import Template, TemplateChoice
from puna.chat.tool_results import in_order_of_calls
from puna.chat.truncation import Fitted, Messages, drop_old_messages, fit_messages, has_old_turns
from puna.errors import BadRequestError, PromptTooLongError
from puna.gguf.fim_tokens import FimTokens
from puna.messages.conversation import Conversation, Message, PromptText
from puna.messages.generate import PlacedImage
from puna.messages.worker import EncodePieces, EncodePrompt
from puna.options import Options
from puna.pool.worker_client import WorkerClient
from puna.service.inference.infill import InfillBuilder, own_fim_tokens
from puna.service.inference.multimodal import PromptImages, refuse_to_cut, with_usable_images
from puna.service.inference.request import GenerateRequest
from puna.service.inference.switches import choices_with_switches, unused_switches
from puna.service.inference.templating import BoundTemplate, Templating
from puna.service.inference.tools_end import find_tools_end

# Given the reply's length so far, this returns the prompt without the chat's oldest turns.
Shorten = Callable[[int], Awaitable["Prompt | None"]]


@dataclass(slots=True)
class Prompt:
    """The tokens to submit, with what the template says about the reply that follows them."""

    text: PromptText
    tokens: list[int]
    warnings: list[str] = field(default_factory=list)
    images: tuple[PlacedImage, ...] = ()
    is_cut: bool = False  # Tokens were removed, so `tokens` no longer matches `text`.
    dropped_messages: int = 0
    tools_end: int = 0  # It is set only for a model that resumes from checkpoints.
    shorten: Shorten | None = None  # It is set if a context shift may drop old turns.
    end_tokens: frozenset[int] = frozenset()
    banned_tokens: frozenset[int] = frozenset()
    stops: tuple[str, ...] = ()
    reply_format: ReplyFormat = field(default_factory=ReplyFormat)


class _Candidates:
    """Makes the prompts that truncation tries, and remembers their lengths and the latest one."""

    def __init__(self, messages: Messages, make: Callable[[Messages], Awaitable[Prompt]]) -> None:
        self.messages = messages
        self._make = make
        self._latest: tuple[Messages, Prompt] | None = None
        self._counts: list[tuple[Messages, int]] = []

    async def prompt(self, messages: Messages) -> Prompt:
        if not self._latest or self._latest[0] != messages:
            self._latest = (messages, await self._make(messages))
            self._counts.append((messages, len(self._latest[1].tokens)))
        return self._latest[1]

    async def count(self, messages: Messages) -> int:
        known = (count for candidate, count in self._counts if candidate == messages)
        return next(known, None) or len((await self.prompt(messages)).tokens)

    def describe_cut(self, fitted: Fitted) -> str:
        total = len(self.messages)
        return f"the oldest {fitted.dropped_messages} of its {total} messages were dropped."


@dataclass(frozen=True, slots=True)
class ChatInput:
    """A conversation and its template, settled before any weights are loaded."""

    conversation: Conversation
    choice: TemplateChoice
    is_verbatim: bool  # The only message is the prompt, with no template around it.
    describes_tools: bool = False  # The template has no place for tools, so a message lists them.
    idle_tools: tuple[dict[str, Any], ...] = ()  # Earlier prompts had them, but calls are now off.
    warnings: tuple[str, ...] = ()
    fim_tokens: FimTokens | None = None  # If set, they frame the prompt, and no template does.


async def resolve_chat_input(
    request: GenerateRequest, model: Model, templating: Templating
) -> ChatInput:
    _check_tool_choice(request)
    conversation, warnings = await with_usable_images(request.conversation, model)
    mode, think = request.tool_choice.mode, conversation.think
    has_called = any(message.tool_calls for message in conversation.messages)
    idle_tools = conversation.tools if mode == "none" and has_called else ()
    if mode == "none":  # A model that sees tools would write its call as text.
        conversation = replace(conversation, tools=())
    if not request.raw:
        messages = _with_stored_messages(replace(request, conversation=conversation), model)
        conversation = replace(conversation, messages=in_order_of_calls(messages))
    wanted = {
        "tools": conversation.tools,
        "thinking": conversation.think,
        "insert": conversation.suffix,
    }
    needs = {capability for capability, is_wanted in wanted.items() if is_wanted}
    if request.template:
        template = Template(request.template, "request")
        await templating.check_syntax(template)
        choice = TemplateChoice(template, await templating.inspect(template), "the request has one")
    else:
        choices = await choices_with_switches(conversation.switches, model, templating)
        preferred = [needs | {"tools"}] if idle_tools else []
        fallbacks = [needs - {"thinking"}] if request.may_drop_thinking else []
        choice = choices.for_needs(*preferred, needs, *fallbacks)
    if fim_tokens := await own_fim_tokens(request, model, choice):
        return ChatInput(request.conversation, choice, is_verbatim=True, fim_tokens=fim_tokens)
    if choice.refusal and not request.raw:
        raise BadRequestError(f"{model.name}: {choice.refusal}")
    missing = needs - choice.traits.capabilities
    if "thinking" in missing and request.may_drop_thinking:
        effort = ", with its reasoning_effort" * isinstance(think, str)
        warnings.append(f"The model cannot think, so thinking was asked for and dropped{effort}.")
        conversation = replace(conversation, think=None)
        missing.remove("thinking")
    if describes_tools := "tools" in missing and mode == "required":
        missing.remove("tools")
    if missing:
        raise BadRequestError(f"{model.name} does not support {min(missing)}")
    if conversation.think is None and "thinking" in choice.traits.capabilities:
        conversation = replace(conversation, think=True)
    template = choice.template
    switches = json.loads(template.switches) if template.switches and template.is_jinja else {}
    warnings += unused_switches(conversation.switches, switches)
    conversation = replace(conversation, switches=switches)
    if isinstance(level := conversation.think, str):
        controls = await templating.thinking_controls(choice)
        conversation = replace(conversation, think=controls.nearest(level))
        if controls.levels and conversation.think != level:
            used = "its default" if conversation.think is True else repr(conversation.think)
            warnings.append(f"The model has no thinking level {level!r}, so it uses {used}.")
    is_bare = not conversation.is_chat and len(conversation.messages) == 1
    is_verbatim = request.raw or (choice.is_base_model and is_bare)
    return ChatInput(
        conversation, choice, is_verbatim, describes_tools, idle_tools, tuple(warnings)
    )


def _check_tool_choice(request: GenerateRequest) -> None:
    choice = request.tool_choice
    if choice.mode != "required":
        return
    tools = tools_by_name(request.conversation.tools)
    if not tools:
        raise BadRequestError("tool_choice: it requires a call, but the request has no tools")
    if choice.name and choice.name not in tools:
        raise BadRequestError(f"tool_choice: {choice.name[:128]!r} is not one of the tools")


def _with_stored_messages(request: GenerateRequest, model: Model) -> Messages:
    own, recipe = request.conversation.messages, model.recipe
    stored = [] if request.context else [replace(each, is_trusted=True) for each in recipe.messages]
    if own[0].role != "system":
        system = [Message("system", recipe.system, is_trusted=True)] if recipe.system else []
        return (*system, *stored, *own)
    return (own[0], *stored, *own[1:]) if not request.conversation.is_chat else (*stored, *own)


@dataclass(frozen=True, slots=True)
class PromptBuilder:
    request: GenerateRequest
    options: Options
    num_ctx: int
    worker: WorkerClient
    templating: Templating
    prompt_images: PromptImages = field(default_factory=PromptImages)

    async def build(self, chat_input: ChatInput, model: Model) -> Prompt:
        if chat_input.fim_tokens:
            builder = InfillBuilder(self.request, chat_input.fim_tokens, self.worker)
            text, tokens, warnings, is_cut = await builder.build(self.num_ctx, self._budget)
            return Prompt(text, tokens, warnings, is_cut=is_cut, end_tokens=builder.end_tokens)
        template = chat_input.choice.template
        bound_template = await self.templating.bind(template, model, self.worker.loaded.special)
        await self.prompt_images.measure(chat_input.conversation, self.worker)
        # With the call token banned, idle tools can stay in the prompt, which keeps it cached.
        if banned := self._call_tokens(chat_input, bound_template):
            shown = replace(chat_input.conversation, tools=chat_input.idle_tools)
            chat_input = replace(chat_input, conversation=shown)
        if chat_input.is_verbatim:
            text = PromptText(self.prompt_images.mark(chat_input.conversation).messages[-1].content)
            prompt = await self._tokenize(text)
        else:
            prompt = await self._from_template(chat_input, bound_template)
        # A model's own template knows how its turns end, even in a raw prompt. ChatML does not.
        if not chat_input.is_verbatim or template.origin != "chatml":
            prompt.end_tokens, prompt.stops = bound_template.end_tokens, bound_template.stops
        prompt.reply_format, prompt.banned_tokens = bound_template.reply_format, banned
        if not prompt.tokens:
            raise BadRequestError(
                "the prompt has no tokens; the template may have dropped its text"
            )
        if len(prompt.tokens) > self.num_ctx:
            self._cut_tokens(prompt)
        return prompt

    async def _shorten(self, chat: _Candidates, reply_length: int) -> Prompt | None:
        """Truncate the chat as its next turn would be, or return None if that frees no room.

        The new prompt's warnings describe this truncation alone.
        """
        fitted = await drop_old_messages(
            chat.messages, chat.count, budget=self._budget, reply_length=reply_length
        )
        shorter = await chat.prompt(fitted.messages)
        if len(shorter.tokens) + reply_length >= self.num_ctx:
            return None
        warning = (
            f"The chat was truncated after {reply_length} tokens of the reply, which had filled "
            f"num_ctx {self.num_ctx}: {chat.describe_cut(fitted)}"
        )
        return replace(shorter, warnings=[warning])

    def _call_tokens(self, chat_input: ChatInput, bound_template: BoundTemplate) -> frozenset[int]:
        """Return the token that every call of an idle tool must begin with, if there is one."""
        if not chat_input.idle_tools:
            return frozenset()
        special, marker = self.worker.loaded.special, call_marker(bound_template.reply_format)
        token = special.control.get(marker, special.added.get(marker))
        return frozenset(() if token is None else [token])

    @property
    def _budget(self) -> int:
        """The maximum length of a truncated prompt, which leaves room for the reply."""
        room = min(self.options.reply_limit or self.num_ctx, self.num_ctx // 4)
        return self.num_ctx - room

    async def _tokenize(self, text: PromptText) -> Prompt:
        images, context = self.prompt_images, self.request.context
        if not images:
            return Prompt(text, await self.worker.call(EncodePrompt(text, context)))
        pieces, numbers = images.split(text)
        encoded = await self.worker.call(EncodePieces(pieces, context))
        tokens, placed = images.splice(encoded, numbers)
        return Prompt(images.readable(text), tokens, images.warnings(numbers), placed)

    async def _from_template(self, chat_input: ChatInput, bound_template: BoundTemplate) -> Prompt:
        conversation, choice = chat_input.conversation, chat_input.choice
        adapt = MessageRewrite.of(
            conversation, choice.template, choice.traits, chat_input.describes_tools
        )

        async def make(messages: Messages) -> Prompt:
            candidate = self.prompt_images.mark(replace(conversation, messages=messages))
            rendered = await self.templating.render(bound_template, candidate, adapt)
            prompt = await self._tokenize(rendered.prompt)
            if rendered.warning:
                prompt.warnings.insert(0, rendered.warning)
            return prompt

        # `context` is the oldest part of a prompt, and has no messages, so `_cut_tokens` cuts it.
        if self.request.truncate and not self.request.context:
            prompt = await self._fit(_Candidates(conversation.messages, make))
        else:
            prompt = await make(conversation.messages)
        systems = [each.content for each in conversation.messages if each.role == "system"]
        if conversation.tools and self.worker.loaded.needs_checkpoints and not self.request.context:
            prompt.tools_end = await find_tools_end(
                bound_template, conversation, adapt, self.templating, self.worker
            )
        prompt.warnings[:0] = choice.warnings(has_system=bool(systems))
        prompt.warnings += choice.lost_systems(systems, prompt.text) + adapt.warnings
        return prompt

    async def _fit(self, chat: _Candidates) -> Prompt:
        fitted = await fit_messages(
            chat.messages, chat.count, budget=self._budget, limit=self.num_ctx
        )
        prompt = replace(
            await chat.prompt(fitted.messages), dropped_messages=fitted.dropped_messages
        )
        if self.request.shift and has_old_turns(fitted.messages):
            prompt.shorten = partial(self._shorten, chat)
        reason = f"to fit num_ctx {self.num_ctx} with room for the reply"
        if fitted.dropped_messages:
            prompt.warnings.append(f"The chat was truncated {reason}: {chat.describe_cut(fitted)}")
        if dropped := fitted.dropped_characters:
            prompt.warnings.append(
                f"The prompt was truncated {reason}: {dropped} characters were cut "
                f"from the longest {' and '.join(fitted.shortened_roles)} text."
            )
        return prompt

    def _cut_tokens(self, prompt: Prompt) -> None:
        """The last resort, which knows nothing of turns: keep the first few tokens and the end."""
        tokens, budget = prompt.tokens, self._budget
        if not self.request.truncate:
            raise PromptTooLongError(len(tokens), self.num_ctx)
        refuse_to_cut(prompt.images, len(tokens), self.num_ctx)
        num_keep = self.options.num_keep if self.options.num_keep >= 0 else budget
        head = min(num_keep + (self.worker.loaded.added_bos is not None), budget // 2)
        prompt.tokens = tokens[:head] + tokens[head - budget :]
        prompt.warnings.append(
            f"The prompt was truncated from {len(tokens)} to {budget} tokens, to fit num_ctx "
            f"{self.num_ctx} with room for the reply: "
            f"its first {head} and last {budget - head} were kept."
        )
        prompt.is_cut, prompt.tools_end = True, 0
