"""Renders a conversation through a template of either language."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

from puna.chat.escaping import Escaped, Guard, escaped, prompt_text
from puna.chat.go.template import GoTemplate
from puna.chat.jinja import JinjaTemplate, RendererTemplate
from puna.chat.render_limits import RunawayError
from puna.chat.repairs import repaired
from puna.chat.templates import Template
from puna.errors import TemplateError
from puna.messages.conversation import Conversation, PromptText

ConversationEdit = Callable[[Conversation], Conversation]

_REPLY_GOES_HERE = "PUNA_CONTINUES_HERE"
# A prompt far longer than its chat must not leave the sandbox, as the front process would have to
# hold it and a worker to tokenise it.
_BASE_LENGTH = 2**18
_MAX_GROWTH = 8
_MAX_TOKENS_IN_WARNING = 4


@dataclass(frozen=True, slots=True)
class SpecialTexts:
    """The special tokens that rendering needs from a vocabulary."""

    bos: str = "<s>"
    eos: str = "</s>"
    guard: Guard = field(default_factory=Guard)


@dataclass(frozen=True, slots=True)
class Rendered:
    prompt: PromptText
    warning: str = ""


def compiled(template: Template) -> GoTemplate | JinjaTemplate:
    return _compiled(replace(template, switches="") if template.switches else template)


@lru_cache(maxsize=32)
def _compiled(template: Template) -> GoTemplate | JinjaTemplate:
    if template.origin == "renderer":
        return RendererTemplate(template.source)
    return JinjaTemplate(template.source) if template.is_jinja else GoTemplate(template.source)


def render(template: Template, conversation: Conversation, markers: SpecialTexts) -> Rendered:
    return prepare(template, conversation, markers)()


def prepare(
    template: Template,
    conversation: Conversation,
    markers: SpecialTexts,
    adapt: ConversationEdit | None = None,
) -> Callable[[], Rendered]:
    """Escape the conversation, and return the call that runs the template, for the caller to time.

    `adapt` runs after the escaping, so it can safely move text from one role to another.
    """
    safe = escaped(conversation, markers.guard)
    if adapt:
        safe = replace(safe, conversation=adapt(safe.conversation))
    return partial(_render_escaped, template, safe, markers)


def _render_escaped(template: Template, safe: Escaped, markers: SpecialTexts) -> Rendered:
    rendered = _render_with_retry(template, safe, markers)
    if safe.conversation.is_chat or not safe.turn_tokens:
        return rendered
    tokens = ", ".join(safe.turn_tokens[:_MAX_TOKENS_IN_WARNING])
    warning = (
        f"Tokens that open or end a turn ({tokens}) were read as plain text. "
        "To write the turns yourself, send the prompt with raw: true."
    )
    return replace(rendered, warning=f"{warning} {rendered.warning}".rstrip())


def _render_with_retry(template: Template, safe: Escaped, markers: SpecialTexts) -> Rendered:
    """If a template refuses the conversation, try again with the repairs that it needs."""

    def attempt(conversation: Conversation) -> str | None:
        try:
            return _render_open(template, conversation, markers)
        except RunawayError:
            raise
        except TemplateError:
            return None

    try:
        text = _render_open(template, safe.conversation, markers)
        return Rendered(prompt_text(text, safe.escape))
    except TemplateError as refusal:
        if isinstance(refusal, RunawayError):
            raise
        # A Go template gets its messages as in Ollama.
        if not (found := repaired(safe.conversation, attempt, only_tools=not template.is_jinja)):
            raise
        # A warning is logged, so it repeats only the template's own words, never a message's.
        is_own = str(refusal).partition(": ")[2] in template.source
        reason = refusal if is_own else "the template refused the conversation"
        return Rendered(prompt_text(found.text, safe.escape), f"{found.change}, because {reason}")


def render_as_is(
    template: Template,
    conversation: Conversation,
    markers: SpecialTexts,
    *,
    open_reply: bool = True,
    is_probe: bool = False,
) -> str:
    """Render with no escaping or retry. A probe passes thinking under every name in use."""
    program = compiled(template)
    if template.switches and not conversation.switches:  # A sample has none of its own.
        conversation = replace(conversation, switches=json.loads(template.switches))
    if isinstance(program, GoTemplate):
        text = program.render(conversation)  # A Go template itself decides whether to open a reply.
    else:
        text = program.render(
            conversation, bos=markers.bos, eos=markers.eos, open_reply=open_reply, is_probe=is_probe
        )
    if len(text) > _BASE_LENGTH and len(text) > _max_prompt_length(template, conversation):
        raise TemplateError(
            f"the template was cut off, as it made {len(text)} characters of a far shorter chat"
        )
    return text


def _max_prompt_length(template: Template, conversation: Conversation) -> int:
    """Allow for the whole template and the tools at every message, and for escaping all text."""
    per_message = len(template.source) + _MAX_GROWTH * len(
        repr((conversation.tools, conversation.switches))
    )
    text_length = len(repr(conversation.messages)) + len(conversation.suffix)
    return _BASE_LENGTH + len(conversation.messages) * per_message + _MAX_GROWTH * text_length


def _render_open(template: Template, conversation: Conversation, markers: SpecialTexts) -> str:
    """Render up to where the model goes on, which is inside a final assistant message if any."""
    *earlier, last = conversation.messages
    decides_itself = not template.is_jinja or template.origin == "renderer"
    if decides_itself or last.role != "assistant" or last.tool_calls:
        return render_as_is(template, conversation, markers)
    if last.content:
        marked = replace(last, content=last.content + _REPLY_GOES_HERE)
        whole = replace(conversation, messages=(*earlier, marked))
        text = render_as_is(template, whole, markers, open_reply=False)
        if _REPLY_GOES_HERE in text:
            return text.rpartition(_REPLY_GOES_HERE)[0]
    before = replace(conversation, messages=tuple(earlier))
    return render_as_is(template, before, markers) + last.content
