"""Puts tool results in the order of their calls, as most templates pair them by position alone."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise

from puna.messages.conversation import Message, ToolCall

Messages = tuple[Message, ...]

_NO_RESULT = "[This call has no result.]"
_KEYS: tuple[tuple[Callable[[ToolCall], str], Callable[[Message], str]], ...] = (
    (lambda call: call.id, lambda result: result.tool_call_id),
    (lambda call: call.name, lambda result: result.tool_name),
    (lambda _: "any", lambda _: "any"),
)


def in_order_of_calls(messages: Messages) -> Messages:
    starts = [index for index, each in enumerate(messages) if each.role == "assistant"]
    ordered = list(messages[: starts[0]] if starts else messages)
    for start, end in pairwise([*starts, len(messages)]):
        calls, later = messages[start].tool_calls, messages[start + 1 : end]
        ordered += [messages[start], *(_after(calls, later) if len(calls) > 1 else later)]
    return tuple(ordered)


def one_call_a_turn(messages: Messages) -> Iterator[Message]:
    """Results follow their calls in order, so each call takes the next."""
    waiting, is_answered = list[Message](), False
    for each in messages:
        if each.role != "tool":
            yield from waiting
            waiting = [Message("assistant", tool_calls=(call,)) for call in each.tool_calls[1:]]
            yield replace(each, tool_calls=each.tool_calls[:1])
            is_answered = False
            continue
        if waiting and is_answered:
            yield waiting.pop(0)
        is_answered = True
        yield each
    yield from waiting


def no_result(call: ToolCall) -> Message:
    return Message("tool", _NO_RESULT, tool_name=call.name, tool_call_id=call.id)


def _after(calls: tuple[ToolCall, ...], later: Messages) -> Iterator[Message]:
    """A result goes with the call of its id, else of its tool's name, else with the next one."""
    results: dict[int, Message] = {}
    others = dict(enumerate(later))
    for call_key, result_key in _KEYS:
        free: defaultdict[str, deque[int]] = defaultdict(deque)
        for place, call in enumerate(calls):
            if place not in results and (key := call_key(call)):
                free[key].append(place)
        for index, each in list(others.items()):
            if each.role == "tool" and (places := free[result_key(each)]):
                results[places.popleft()] = others.pop(index)
    for place, call in enumerate(calls[: max(results, default=-1) + 1]):
        # Without a stand-in for a missing result, each later one would move up to the wrong call.
        yield results.get(place) or no_result(call)
    yield from others.values()
