"""Reshapes a conversation that its template refuses, and loses none of its text.

An agent sends its history again at every turn, so one refusal would end its session. The repairs
are tried in order, each on top of those before it, and then those that were not needed are undone.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from puna.chat.message_rewrite import calls_as_text, lone_results_as_text, result_as_text
from puna.chat.output.patterns import markers
from puna.chat.tool_repairs import completed, flattened
from puna.chat.tool_results import no_result, one_call_a_turn
from puna.messages.conversation import Conversation, Message, ToolCall

Messages = tuple[Message, ...]
Edit = Callable[[Conversation], Conversation]

_NO_REPLY = "..."


@dataclass(frozen=True, slots=True)
class Repaired:
    text: str
    change: str  # It is the start of a sentence that says what was changed.


def repaired(
    conversation: Conversation, attempt: Callable[[Conversation], str | None], *, only_tools: bool
) -> Repaired | None:
    """`attempt` renders a conversation, or returns None if the template refuses it."""

    def edited(changes: Sequence[str]) -> Conversation:
        return reduce(lambda so_far, change: _REPAIRS[change](so_far), changes, conversation)

    changes, latest, text = list[str](), conversation, None
    for change, edit in _REPAIRS.items():
        if text is not None or (candidate := edit(latest)) == latest:
            continue
        if not only_tools or candidate.messages == latest.messages:
            changes.append(change)
            latest, text = candidate, attempt(candidate)
    if text is None:
        return None
    for change in changes[-2::-1]:
        fewer = [each for each in changes if each != change]
        if (simpler := attempt(edited(fewer))) is not None:
            changes, text = fewer, simpler
    said = "; ".join(changes)
    return Repaired(text, said[0].upper() + said[1:])


def _on_messages(edit: Callable[[Messages], Iterator[Message]]) -> Edit:
    return lambda conversation: replace(conversation, messages=tuple(edit(conversation.messages)))


def _text_into_thinking(messages: Messages) -> Iterator[Message]:
    for each in messages:
        if each.tool_calls and each.content and each.thinking:
            each = replace(each, content="", thinking=_joined(each.thinking, each.content))
        yield each


def _with_replies_filled_in(messages: Messages) -> Iterator[Message]:
    """A user may interrupt a tool loop, before the results or after them."""
    unanswered: deque[ToolCall] = deque()
    is_in_loop = False
    for index, each in enumerate(messages):
        if each.role != "tool":
            yield from map(no_result, unanswered)
            unanswered = deque(each.tool_calls)
        elif unanswered:
            unanswered.popleft()
        if is_in_loop and each.role not in ("assistant", "tool"):
            yield Message("assistant", _NO_REPLY)
        is_in_loop = each.role == "tool" or bool(each.tool_calls)
        is_empty = each.role == "assistant" and not (each.content.strip() or each.tool_calls)
        yield replace(each, content=_NO_REPLY) if is_empty and index + 1 < len(messages) else each


def _with_markers_broken(messages: Messages) -> Iterator[Message]:
    def broken(text: str) -> str:
        for marker in {each for each in markers(text) if "|" in each}:
            text = text.replace(marker, f"{marker[0]} {marker[1:]}")
        return text

    for each in messages:
        if each.role == "assistant":
            each = replace(each, content=broken(each.content), thinking=broken(each.thinking))
        yield each


def _alternating(messages: Messages) -> Iterator[Message]:
    turns: list[Message] = []
    for message in messages:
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
        yield Message("user")
    yield from turns


def _with_neighbours_joined(messages: Messages) -> Iterator[Message]:
    """A system prompt stays one, so that the start of the prompt stays in the cache."""
    has_system = messages[0].role == "system" and len(messages) > 1
    yield from messages[:has_system]
    yield from _alternating(messages[has_system:])


def _calls_and_results_as_text(messages: Messages) -> Iterator[Message]:
    return _alternating(tuple(calls_as_text(result_as_text(each)) for each in messages))


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


_REPAIRS: dict[str, Edit] = {
    "what the tools lack was filled in": lambda it: replace(
        it, tools=tuple(map(completed, it.tools))
    ),
    "the text beside a call joined its thinking": _on_messages(_text_into_thinking),
    "results without a call became the user's text": _on_messages(lone_results_as_text),
    "parallel calls got a turn each": _on_messages(one_call_a_turn),
    "missing replies were filled in": _on_messages(_with_replies_filled_in),
    "neighbours of one role were joined into alternating turns": _on_messages(
        _with_neighbours_joined
    ),
    "the tools' schemas were simplified": lambda it: replace(
        it, tools=tuple(map(flattened, it.tools))
    ),
    "markers in earlier replies were broken up": _on_messages(_with_markers_broken),
    "system messages and neighbours of one role were joined into alternating turns": _on_messages(
        _alternating
    ),
    "calls and results became text": _on_messages(_calls_and_results_as_text),
}
