"""Learns what a template does by rendering sample conversations through it."""

import re
from collections.abc import Iterator
from dataclasses import replace

from puna.chat.go.template import GoTemplate
from puna.chat.limits import RunawayError
from puna.chat.rendering import Markers, compiled, render, render_as_is
from puna.chat.templates import Template, TemplateTraits
from puna.errors import TemplateError
from puna.types import Conversation, Message, SpecialTokens, ToolCall

_SYSTEM = Message("system", "Zq system rule")
_SECOND_SYSTEM = Message("system", "Zq second rule")
_LATE_SYSTEM = Message("system", "Zq late rule")
_QUESTION = Message("user", "Zq first question")
_ANSWER = Message("assistant", "Zq answer")
_FOLLOW_UP = Message("user", "Zq second question")
_THOUGHT = "Zq thought"
_CALLS = (ToolCall("zq_lookup", {"key": "Zq one"}), ToolCall("zq_lookup", {"key": "Zq two"}))
_CALLER = Message("assistant", tool_calls=_CALLS[:1])
_RESULT = Message("tool", "Zq result", tool_name="zq_lookup")
_TOOL = {
    "type": "function",
    "function": {
        "name": "zq_lookup",
        "description": "Looks a key up",
        "parameters": {
            "type": "object",
            "properties": {"key": {"type": "string", "description": "The key"}},
            "required": ["key"],
        },
    },
}
_THINKING_WORDS = re.compile(
    r"enable_thinking|reasoning_content|reasoning_effort|\bthinking\b|think>|\[/?THINK\]"
)


def inspect(template: Template) -> TemplateTraits:
    def sample(*messages: Message, tools: bool = False) -> str:
        conversation = Conversation(messages, (_TOOL,) if tools else ())
        try:
            return render(template, conversation, Markers()).prompt.text
        except TemplateError as error:
            if isinstance(error, RunawayError) and messages == (_QUESTION,) and not tools:
                raise  # The other samples would each take as long.
            faults.append(str(error))
            return ""

    faults: list[str] = []
    try:
        program = compiled(template)
        plain = sample(_QUESTION)
    except TemplateError as error:
        return TemplateTraits(fault=str(error))
    with_tools = sample(_QUESTION, tools=True)
    chat = sample(_SYSTEM, _QUESTION, _ANSWER, _FOLLOW_UP)
    if isinstance(program, GoTemplate):
        capabilities = program.capabilities
    else:
        found = {
            "tools": "zq_lookup" in with_tools,
            "thinking": _THINKING_WORDS.search(template.source),
        }
        capabilities = frozenset(name for name, is_found in found.items() if is_found)
    if _QUESTION.content not in plain + with_tools + chat and _FOLLOW_UP.content not in chat:
        return TemplateTraits(
            faults[0] if faults else "the template drops the user's text", capabilities
        )
    crowded = sample(_SYSTEM, _SECOND_SYSTEM, _QUESTION, _ANSWER, _LATE_SYSTEM, _FOLLOW_UP)
    keeps_all = all(rule.content in crowded for rule in (_SYSTEM, _SECOND_SYSTEM, _LATE_SYSTEM))
    tool_turn = sample(_QUESTION, _CALLER, _RESULT)
    return TemplateTraits(
        capabilities=capabilities,
        drops_system=bool(chat) and _SYSTEM.content not in chat,
        drops_some_systems=_SYSTEM.content in chat and not keeps_all,
        drops_history=bool(chat) and _ANSWER.content not in chat,
        drops_calls=bool(tool_turn) and "Zq one" not in tool_turn,
        drops_results=bool(tool_turn) and _RESULT.content not in tool_turn,
        reads_go_messages=isinstance(program, GoTemplate) and "messages" in program.names,
    )


def find_end_of_turn(template: Template, special: SpecialTokens) -> str | None:
    """The special token that closes a final assistant turn, and never occurs inside one."""
    tokens = sorted(special.control | special.added, key=len, reverse=True)
    markers = Markers(special.bos, special.eos)
    inside = "\n".join(_insides_of_turns(template, markers))
    # Many Go templates leave a closing assistant message open, so see an earlier one as well.
    for messages in ((_QUESTION, _ANSWER), (_QUESTION, _ANSWER, _FOLLOW_UP)):
        for text in _renderings(template, Conversation(messages), markers):
            tail = text.partition(_ANSWER.content)[2].lstrip()
            while closer := next((token for token in tokens if tail.startswith(token)), None):
                if closer not in inside:
                    return closer
                tail = tail.removeprefix(closer).lstrip()
    return next((t for t in _last_tokens(template, markers, tokens) if t not in inside), None)


def _last_tokens(template: Template, markers: Markers, tokens: list[str]) -> Iterator[str]:
    """The token that ends a finished chat, if words come between it and the answer."""
    for closed in _renderings(template, Conversation((_QUESTION, _ANSWER)), markers):
        for opened in _renderings(template, Conversation((_QUESTION,)), markers, open_reply=True):
            tail = closed.partition(_ANSWER.content)[2].rstrip()
            # A template that always opens the next reply does not show how one ends.
            yield from (t for t in tokens if tail.endswith(t) and not opened.rstrip().endswith(t))


def _insides_of_turns(template: Template, markers: Markers) -> Iterator[str]:
    """What the template puts between the thinking, the text and the calls of one turn."""
    thoughtful = replace(_ANSWER, thinking=_THOUGHT)
    caller = replace(thoughtful, content="", tool_calls=_CALLS)
    for turn in (thoughtful, caller, replace(_ANSWER, tool_calls=_CALLS)):
        conversation = Conversation((_QUESTION, turn), (_TOOL,), think=True)
        for text in _renderings(template, conversation, markers):
            parts = (_THOUGHT, _ANSWER.content, "Zq one", "Zq two")
            if found := [text.rindex(part) for part in parts if part in text]:
                yield text[min(found) : max(found)]


def _renderings(
    template: Template, conversation: Conversation, markers: Markers, *, open_reply: bool = False
) -> Iterator[str]:
    """The conversation as the template writes it, or nothing if it will not."""
    for tools in (conversation.tools, () if conversation.tools else (_TOOL,)):
        try:
            sample = replace(conversation, tools=tools)
            yield render_as_is(template, sample, markers, open_reply=open_reply, is_probe=True)
        except TemplateError:
            continue
        return
