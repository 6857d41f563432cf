"""Keeps special tokens as text where a request wrote them.

Each is broken by a private-use character, the escape, which the tokeniser takes out again. What
comes from users and tools can spell no control token. Clients write markers on purpose into system
and assistant messages and into generate's prompt, so there only those that frame turns are broken.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise
from typing import Any

from puna.errors import BadRequestError
from puna.messages.conversation import Conversation, Message, PromptText
from puna.util.marker_search import MarkerSearch

_ESCAPES = [chr(code) for code in range(0xF0000, 0xF0100)]
_USUAL_ROLES = ("system", "user", "assistant", "tool")
_PUNCTUATION = re.compile(r"[^\w -]")


@dataclass(frozen=True, slots=True)
class Guard:
    """What must stay text. Each string is a list joined by NUL, which is cheap to send and hash."""

    control: str = ""  # The vocabulary's control tokens.
    turns: str = ""  # The end tokens, and those that the template writes around turns.
    added: str = ""  # The vocabulary's other tokens that match whole.
    removed: str = ""  # Texts that the template takes out of a message.
    forged_roles: str = ""  # Words of turn tokens that are no role of the template.
    own_phrases: str = ""  # A regex for where a model writes turn tokens inside its own reply.
    is_bare: bool = False  # The template adds nothing to a prompt, so the client writes the turns.


@dataclass(frozen=True, slots=True)
class Escaped:
    conversation: Conversation
    escape: str = ""  # It is empty if nothing was broken.
    turn_tokens: tuple[str, ...] = ()  # These were broken in a system, assistant or prompt text.


def escaped(conversation: Conversation, guard: Guard) -> Escaped:
    breaker = _Breaker(_rules_for(guard), _ESCAPES[0])
    safe = breaker.conversation(conversation)
    if not breaker.has_broken:
        return Escaped(conversation)
    # As ASCII JSON shows both an escape and its spellings, one search rules out all of them.
    used = json.dumps([conversation.tools, conversation.suffix, *_texts(conversation)])
    used = used.replace("\\\\", "\\")
    unused = (each for each in _ESCAPES if not any(map(used.__contains__, _spellings(each))))
    if (escape := next(unused, None)) is None:
        raise BadRequestError("messages: too many private-use characters beside special tokens")
    if escape != breaker.escape:
        safe = _Breaker(breaker.rules, escape).conversation(conversation)
    return Escaped(safe, escape, tuple(breaker.turn_tokens))


def prompt_text(rendered: str, escape: str) -> PromptText:
    """A template that prints data as Python or as ASCII JSON has spelled the escape out."""
    if escape:
        for spelling in _spellings(escape):
            rendered = rendered.replace(spelling, escape)
    return PromptText(rendered, escape)


def _spellings(escape: str) -> tuple[str, str]:
    return repr(escape)[1:-1], json.dumps(escape)[1:-1]


def _texts(conversation: Conversation) -> Iterator[object]:
    for each in conversation.messages:
        yield each.role, each.content, each.thinking, each.tool_name, each.tool_call_id
        yield [(call.id, call.name, call.arguments) for call in each.tool_calls]


class _Tokens:
    """Finds a set of tokens in a text, and the places where a template could complete one."""

    def __init__(self, tokens: Iterable[str], guard: Guard) -> None:
        self._sorted = sorted(set(filter(None, tokens)))
        self._longest = max(map(len, self._sorted), default=0)
        self.search = MarkerSearch(self._sorted)
        self._removed = list(filter(None, guard.removed.split("\0")))
        firsts = _any_of(token[0] for token in self._sorted)
        seconds = [*(token[1:2] for token in self._sorted), *(text[0] for text in self._removed)]
        self._first = re.compile(firsts)
        self._start = re.compile(f"{firsts}(?={_any_of(seconds)})")

    def may_be_in(self, text: str) -> bool:
        return bool(self._first.search(text))

    def unfinished(self, text: str) -> Iterator[int]:
        """Where a token starts that a neighbour could finish, as some templates trim and join."""
        end = len(text.rstrip())
        for match in self._first.finditer(text, max(0, end - self._longest), end):
            tail = text[match.start() : end]
            index = bisect_right(self._sorted, tail)
            if index < len(self._sorted) and self._sorted[index].startswith(tail):
                yield match.start()

    def interrupted(self, text: str, whole: MarkerSearch) -> set[int]:
        """Where a token could start once the template has taken something out of its middle."""
        if not any(removed in text for removed in self._removed):
            return set()
        starts = {match.start() for match in self._start.finditer(text)}
        return starts.difference(start for start, _ in whole.find(text))


def _any_of(characters: Iterable[str]) -> str:
    members = re.escape("".join(set(characters)))
    return f"[{members}]" if members else "(?!)"


class _Rules:
    def __init__(self, guard: Guard) -> None:
        control, turns = guard.control.split("\0"), guard.turns.split("\0")
        self.is_bare = guard.is_bare
        self.every = _Tokens([*control, *turns], guard)
        self.turns = _Tokens(turns, guard)
        self.whole = MarkerSearch([*control, *guard.added.split("\0"), *guard.removed.split("\0")])
        self.own_phrases = re.compile(guard.own_phrases or "(?!)")
        self.forged_roles = set(filter(None, guard.forged_roles.split("\0")))


@lru_cache(maxsize=8)
def _rules_for(guard: Guard) -> _Rules:
    return _Rules(guard)


@dataclass(slots=True)
class _Breaker:
    rules: _Rules
    escape: str
    has_broken: bool = False
    turn_tokens: dict[str, None] = field(default_factory=dict)

    def conversation(self, conversation: Conversation) -> Conversation:
        is_bare = self.rules.is_bare and not conversation.suffix
        marked = ("system", "assistant") if conversation.is_chat else ("system", "user")

        def guarded(message: Message) -> Message:
            may_have_markers = message.role in marked
            # A saved chat is a model's own text too, with all that its user and its tools wrote.
            is_own = message.is_trusted and (may_have_markers or not conversation.is_chat)
            if is_own or (is_bare and may_have_markers):
                return self._with_calls_broken(message)
            return self._message(message, may_have_markers=may_have_markers)

        messages = tuple(map(guarded, conversation.messages))
        suffix = self._marked_text(conversation.suffix)
        tools = self._data(conversation.tools)
        return replace(conversation, messages=messages, tools=tools, suffix=suffix)

    def _message(self, message: Message, *, may_have_markers: bool) -> Message:
        texts = message.content + message.thinking + message.tool_name + message.tool_call_id
        is_simple = message.role in _USUAL_ROLES and not message.tool_calls
        if is_simple and not self.rules.every.may_be_in(texts):
            return message
        is_reply = message.role == "assistant"
        content, thinking = (
            self._marked_text(text, is_reply=is_reply) if may_have_markers else self._text(text)
            for text in (message.content, message.thinking)
        )
        message = self._with_calls_broken(message)
        role = self._role(message.role)
        name, call_id = self._text(message.tool_name), self._text(message.tool_call_id)
        if not self.has_broken:
            return message
        return replace(
            message,
            role=role,
            content=content,
            thinking=thinking,
            tool_name=name,
            tool_call_id=call_id,
        )

    def _with_calls_broken(self, message: Message) -> Message:
        calls = tuple(
            replace(
                call,
                id=self._text(call.id),
                name=self._text(call.name),
                arguments=self._data(call.arguments),
            )
            for call in message.tool_calls
        )
        return replace(message, tool_calls=calls) if calls else message

    def _role(self, role: str) -> str:
        """A template may make a token of a role, by `<|{{ role }}|>` or by changing its case."""
        if role in self.rules.forged_roles:
            return self._cut(role, [0])
        return self._cut(role, [mark.start() - 1 for mark in _PUNCTUATION.finditer(role)])

    def _text(self, text: str) -> str:
        tokens = self.rules.every
        if not tokens.may_be_in(text):
            return text
        return self._cut(
            text, [*(i for i, _ in tokens.search.find(text)), *self._parts(text, tokens)]
        )

    def _marked_text(self, text: str, *, is_reply: bool = False) -> str:
        if not self.rules.turns.may_be_in(text):
            return text
        found = dict(self.rules.turns.search.find(text))
        for phrase in self.rules.own_phrases.finditer(text) if found and is_reply else ():
            for start in range(*phrase.span()):
                found.pop(start, None)
        self.turn_tokens.update(dict.fromkeys(found.values()))
        return self._cut(text, [*found, *self._parts(text, self.rules.turns)])

    def _parts(self, text: str, tokens: _Tokens) -> list[int]:
        return [*tokens.unfinished(text), *tokens.interrupted(text, self.rules.whole)]

    def _cut(self, text: str, starts: list[int]) -> str:
        """Put the escape after the character at each of `starts`."""
        if not starts:
            return text
        self.has_broken = True
        cuts = [0, *(start + 1 for start in sorted(set(starts))), len(text)]
        return self.escape.join(text[start:end] for start, end in pairwise(cuts))

    def _data(self, data: Any) -> Any:
        """One search of its JSON spares a walk through a long list of tools."""
        text = json.dumps(data, ensure_ascii=False).replace('\\"', '"') if data else ""
        return self._walk(data) if next(self.rules.every.search.find(text), None) else data

    def _walk(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._text(key): self._walk(member) for key, member in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(self._walk, value))
        return self._text(value) if isinstance(value, str) else value
