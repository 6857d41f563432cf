"""Keeps special tokens as text where a user or a tool wrote them.

Each is broken by a private-use character, which the tokeniser takes out again.
"""

import json
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, groupby, pairwise
from typing import Any

from puna.errors import BadRequestError
from puna.marker_search import MarkerSearch
from puna.types import Conversation, Message, PromptText

_UNTRUSTED_ROLES = ("user", "tool")
_ESCAPES = range(0xF0000, 0xF0100)  # one that the conversation does not use is taken


def escaped(conversation: Conversation, guarded: str) -> tuple[Conversation, str]:
    """With the character that breaks the tokens, if there are any. `guarded` is joined by NUL."""
    if not conversation.is_chat:  # code-completion clients write markers into a prompt on purpose
        return conversation, ""
    search, messages = _search_for(guarded), conversation.messages
    calls = [(call.name, call.arguments) for message in messages for call in message.tool_calls]
    data = json.dumps([conversation.tools, calls], ensure_ascii=False).replace('\\"', '"')
    texts = [each.content for each in messages if each.role in _UNTRUSTED_ROLES]
    names = [each.tool_name for each in messages]
    seams = set(_seams(messages, search))
    has_tokens = any(next(search.find(text), None) for text in (data, *texts, *names) if text)
    if not (has_tokens or seams):
        return conversation, ""
    used = set(data).union(*(message.content for message in messages))
    escape = next((chr(code) for code in _ESCAPES if chr(code) not in used), None)
    if escape is None:
        raise BadRequestError("messages: too many private-use characters beside special tokens")

    def broken(text: str) -> str:
        cuts = (start + 1 for start, _ in search.find(text))
        return escape.join(text[start:end] for start, end in pairwise([0, *cuts, len(text)]))

    safe = [_message(message, broken) for message in messages]
    for index in seams:
        content = safe[index].content
        start = len(content) - len(content.lstrip())
        safe[index] = replace(safe[index], content=content[:start] + escape + content[start:])
    tools = tuple(_data(tool, broken) for tool in conversation.tools)
    return replace(conversation, messages=tuple(safe), tools=tools), escape


def prompt_text(rendered: str, escape: str) -> PromptText:
    """A template that prints data as Python or as ASCII JSON has spelled the escape out."""
    if escape:
        for spelling in (repr(escape), json.dumps(escape)):
            rendered = rendered.replace(spelling[1:-1], escape)
    return PromptText(rendered, escape)


@lru_cache(maxsize=8)
def _search_for(guarded: str) -> MarkerSearch:
    return MarkerSearch(guarded.split("\0"))


def _seams(messages: tuple[Message, ...], search: MarkerSearch) -> Iterator[int]:
    """The messages that go on with a token that those before them began.

    Some templates trim neighbours and put nothing between them.
    """
    texts = ((i, each) for i, each in enumerate(messages) if each.role != "system")
    for is_untrusted, run in groupby(texts, lambda pair: pair[1].role in _UNTRUSTED_ROLES):
        if is_untrusted and len(pairs := list(run)) > 1:
            contents = [message.content.strip() for _, message in pairs]
            ends = list(accumulate(map(len, contents)))
            for start, token in search.find("".join(contents)):
                last = bisect_right(ends, start + len(token) - 1)
                if bisect_right(ends, start) != last:
                    yield pairs[last][0]


def _message(message: Message, broken: Callable[[str], str]) -> Message:
    calls = tuple(
        replace(call, name=broken(call.name), arguments=_data(call.arguments, broken))
        for call in message.tool_calls
    )
    content = broken(message.content) if message.role in _UNTRUSTED_ROLES else message.content
    return replace(message, content=content, tool_calls=calls, tool_name=broken(message.tool_name))


def _data(value: Any, broken: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {broken(key): _data(member, broken) for key, member in value.items()}
    if isinstance(value, list):
        return [_data(item, broken) for item in value]
    return broken(value) if isinstance(value, str) else value
