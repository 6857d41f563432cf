"""Keeps special tokens as text where a user or a tool wrote them.

Each is broken by a private-use character, which the tokeniser takes out again.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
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
    if not any(next(search.find(text), None) for text in (data, *texts, *names) if text):
        return conversation, ""
    used = set(data).union(*(message.content for message in messages))
    escape = next((chr(code) for code in _ESCAPES if chr(code) not in used), None)
    if escape is None:
        raise BadRequestError("messages: too many private-use characters beside special tokens")

    def broken(text: str) -> str:
        cuts = (start + 1 for start, _ in search.find(text))
        return escape.join(text[start:end] for start, end in pairwise([0, *cuts, len(text)]))

    safe = tuple(_message(message, broken) for message in messages)
    tools = tuple(_data(tool, broken) for tool in conversation.tools)
    return replace(conversation, messages=safe, tools=tools), escape


def prompt_text(rendered: str, escape: str) -> PromptText:
    """A template that prints data as Python or as ASCII JSON has spelled the escape out."""
    if escape:
        for spelling in (repr(escape), json.dumps(escape)):
            rendered = rendered.replace(spelling[1:-1], escape)
    return PromptText(rendered, escape)


@lru_cache(maxsize=8)
def _search_for(guarded: str) -> MarkerSearch:
    return MarkerSearch(guarded.split("\0"))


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
