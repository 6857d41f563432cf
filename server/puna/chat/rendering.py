"""Renders a conversation through a template of either language."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

from puna.chat.escaping import Escaped, Guard, escaped, prompt_text
from puna.chat.go.template import GoTemplate
from puna.chat.jinja import JinjaTemplate
from puna.chat.render_limits import RunawayError
from puna.chat.templates import Template
from puna.errors import TemplateError
from puna.messages.conversation import Conversation, Message, PromptText

ConversationEdit = Callable[[Conversation], Conversation]

_REPLY_GOES_HERE = "PUNA_CONTINUES_HERE"
# A ballooned prompt must not leave the sandbox: the front would hold it, and a worker tokenise it.
_AMPLE_CHARACTERS = 2**18
_GROWTH = 8
_NAMED_TOKENS = 4


@dataclass(frozen=True, slots=True)
class Markers:
    """A vocabulary's special texts."""

    bos: str = "<s>"
    eos: str = "</s>"
    guard: Guard = field(default_factory=Guard)


@dataclass(frozen=True, slots=True)
class Rendered:
    prompt: PromptText
    warning: str = ""


@lru_cache(maxsize=32)
def compiled(template: Template) -> GoTemplate | JinjaTemplate:
    return JinjaTemplate(template.source) if template.is_jinja else GoTemplate(template.source)


def render(template: Template, conversation: Conversation, markers: Markers) -> Rendered:
    return prepare(template, conversation, markers)()


def prepare(
    template: Template,
    conversation: Conversation,
    markers: Markers,
    adapt: ConversationEdit | None = None,
) -> Callable[[], Rendered]:
    """Do Puna's part of rendering, and return the template's, which has a limit of time.

    `adapt` may move text between roles, as it comes after the escaping.
    """
    safe = escaped(conversation, markers.guard)
    if adapt:
        safe = replace(safe, conversation=adapt(safe.conversation))
    return partial(_render_escaped, template, safe, markers)


def _render_escaped(template: Template, safe: Escaped, markers: Markers) -> Rendered:
    rendered = _render_or_fold(template, safe.conversation, safe.escape, markers)
    if safe.conversation.is_chat or not safe.turn_tokens:
        return rendered
    warning = (
        f"Tokens that open or end a turn ({', '.join(safe.turn_tokens[:_NAMED_TOKENS])}) were read "
        "as plain text. To write the turns yourself, send the prompt with raw: true."
    )
    return replace(rendered, warning=f"{warning} {rendered.warning}".rstrip())


def _render_or_fold(
    template: Template, conversation: Conversation, escape: str, markers: Markers
) -> Rendered:
    try:
        return Rendered(prompt_text(_render_open(template, conversation, markers), escape))
    except TemplateError as refusal:
        folded = _folded(conversation)
        if folded == conversation or not template.is_jinja or isinstance(refusal, RunawayError):
            raise
        try:
            text = _render_open(template, folded, markers)
        except TemplateError:
            raise refusal from None
        # A warning is logged, so it repeats only the template's own words, never a message's.
        is_own = str(refusal).partition(": ")[2] in template.source
        warning = (
            "System messages and neighbours of one role were joined into alternating turns, "
            f"because {refusal if is_own else 'the template refused the conversation'}"
        )
        return Rendered(prompt_text(text, escape), warning)


def render_as_is(
    template: Template,
    conversation: Conversation,
    markers: Markers,
    *,
    open_reply: bool = True,
    is_probe: bool = False,
) -> str:
    """A probe shows how the template writes thinking, under whichever name it looks for that."""
    program = compiled(template)
    if isinstance(program, GoTemplate):
        text = program.render(conversation)  # it decides by itself whether to open a reply
    else:
        text = program.render(
            conversation, bos=markers.bos, eos=markers.eos, open_reply=open_reply, is_probe=is_probe
        )
    if len(text) > _AMPLE_CHARACTERS and len(text) > _longest_prompt(template, conversation):
        raise TemplateError(
            f"the template was cut off, as it made {len(text)} characters of a far shorter chat"
        )
    return text


def _longest_prompt(template: Template, conversation: Conversation) -> int:
    """Room to write the whole template and the tools at every message, and to escape all text."""
    each = len(template.source) + _GROWTH * len(repr(conversation.tools))
    own = len(repr(conversation.messages)) + len(conversation.suffix)
    return _AMPLE_CHARACTERS + len(conversation.messages) * each + _GROWTH * own


def _render_open(template: Template, conversation: Conversation, markers: Markers) -> str:
    """Up to where the model writes, which is inside a closing assistant message if there is one."""
    *earlier, last = conversation.messages
    if not template.is_jinja or last.role != "assistant" or last.tool_calls:
        return render_as_is(template, conversation, markers)
    if last.content:
        marked = replace(last, content=last.content + _REPLY_GOES_HERE)
        whole = replace(conversation, messages=(*earlier, marked))
        text = render_as_is(template, whole, markers, open_reply=False)
        if _REPLY_GOES_HERE in text:
            return text.rpartition(_REPLY_GOES_HERE)[0]
    before = replace(conversation, messages=tuple(earlier))
    return render_as_is(template, before, markers) + last.content


def _folded(conversation: Conversation) -> Conversation:
    """The same text for a template that wants only user and assistant, strictly in turn."""
    turns: list[Message] = []
    for message in conversation.messages:
        if message.role not in ("assistant", "tool"):
            message = replace(message, role="user")
        previous = turns[-1] if turns else None
        if previous and previous.role == message.role != "tool" and not previous.tool_calls:
            turns[-1] = replace(
                message,
                content=_joined(previous.content, message.content),
                thinking=_joined(previous.thinking, message.thinking),
            )
        else:
            turns.append(message)
    if turns[0].role != "user":
        turns.insert(0, Message("user"))
    return replace(conversation, messages=tuple(turns))


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
