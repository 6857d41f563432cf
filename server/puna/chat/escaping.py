"""Keeps the special tokens in a request's text from acting as tokens.

Each one is broken up with a private-use character, the escape, which the tokeniser removes again.
In text from users and tools, every control token is broken. Clients put markers into system and
assistant messages and into generate's prompt on purpose, so there only turn tokens are broken:
those that open or end a turn.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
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
    """The tokens to escape for a template. Lists are joined by NUL, to send and hash cheaply."""

    control: str = ""  # These are the vocabulary's control tokens.
    turns: str = ""  # These end a reply, or the template writes them around turns.
    added: str = ""  # These are the vocabulary's other tokens that match whole.
    removed: str = ""  # The template removes these texts from a message.
    forged_roles: str = ""  # These words occur in turn tokens, but are not roles of the template.
    own_phrases: str = ""  # This regex finds turn tokens that a model writes inside its own reply.
    is_bare: bool = False  # The template adds nothing to a prompt, so the client writes the turns.


@dataclass(frozen=True, slots=True)
class Escaped:
    conversation: Conversation
    escape: str = ""  # It is empty if nothing was broken.
    turn_tokens: tuple[str, ...] = ()  # These were broken in a system, assistant or prompt text.


def escaped(conversation: Conversation, guard: Guard) -> Escaped:
    escaper = _Escaper(_rules_for(guard), _ESCAPES[0])
    safe = escaper.conversation(conversation)
    if not escaper.has_escaped:
        return Escaped(conversation)
    # The escape must not occur in the request. ASCII JSON shows both the character and its
    # backslash spellings as text, so one search covers them all.
    data = [conversation.tools, conversation.switches, conversation.suffix]
    used = json.dumps([*data, *_texts(conversation)])
    used = used.replace("\\\\", "\\")
    unused = (each for each in _ESCAPES if not any(map(used.__contains__, _spellings(each))))
    if (escape := next(unused, None)) is None:
        raise BadRequestError("messages: too many private-use characters beside special tokens")
    if escape != escaper.escape:
        safe = _Escaper(escaper.rules, escape).conversation(conversation)
    return Escaped(safe, escape, tuple(escaper.turn_tokens))


def prompt_text(rendered: str, escape: str) -> PromptText:
    """Restore the escape where a template has printed it as Python or as ASCII JSON."""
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


class _TokenFinder:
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
        """Find trailing partial tokens, which the next text completes if a template joins them."""
        end = len(text.rstrip())
        for match in self._first.finditer(text, max(0, end - self._longest), end):
            tail = text[match.start() : end]
            index = bisect_right(self._sorted, tail)
            if index < len(self._sorted) and self._sorted[index].startswith(tail):
                yield match.start()

    def interrupted(self, text: str, whole: MarkerSearch) -> set[int]:
        """Find where a token could form once the template removes a text from its middle."""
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
        self.all_tokens = _TokenFinder([*control, *turns], guard)
        self.turns = _TokenFinder(turns, guard)
        self.whole = MarkerSearch([*control, *guard.added.split("\0"), *guard.removed.split("\0")])
        self.own_phrases = re.compile(guard.own_phrases or "(?!)")
        self.forged_roles = set(filter(None, guard.forged_roles.split("\0")))


_rules_for = lru_cache(maxsize=8)(_Rules)


@dataclass(slots=True)
class _Escaper:
    rules: _Rules
    escape: str
    has_escaped: bool = False
    turn_tokens: dict[str, None] = field(default_factory=dict)

    def conversation(self, conversation: Conversation) -> Conversation:
        is_bare = self.rules.is_bare and not conversation.suffix
        marked = ("system", "assistant") if conversation.is_chat else ("system", "user")

        def guarded(message: Message) -> Message:
            may_have_markers = message.role in marked
            # A Modelfile's messages can be a saved chat, so its user and tool turns are escaped.
            is_own = message.is_trusted and (may_have_markers or not conversation.is_chat)
            if is_own or (is_bare and may_have_markers):
                return self._with_calls_escaped(message)
            return self._message(message, may_have_markers=may_have_markers)

        messages = tuple(map(guarded, conversation.messages))
        suffix = self._marked_text(conversation.suffix)
        tools = self._data(conversation.tools)
        switches = self._data(conversation.switches)
        return replace(
            conversation, messages=messages, tools=tools, suffix=suffix, switches=switches
        )

    def _message(self, message: Message, *, may_have_markers: bool) -> Message:
        texts = message.content + message.thinking + message.tool_name + message.tool_call_id
        is_simple = message.role in _USUAL_ROLES and not message.tool_calls
        if is_simple and not self.rules.all_tokens.may_be_in(texts):
            return message
        marked_text = partial(self._marked_text, is_reply=message.role == "assistant")
        escape_text = marked_text if may_have_markers else self._text
        content, thinking = escape_text(message.content), escape_text(message.thinking)
        message = self._with_calls_escaped(message)
        role = self._role(message.role)
        name, call_id = self._text(message.tool_name), self._text(message.tool_call_id)
        if not self.has_escaped:
            return message
        return replace(
            message,
            role=role,
            content=content,
            thinking=thinking,
            tool_name=name,
            tool_call_id=call_id,
        )

    def _with_calls_escaped(self, message: Message) -> Message:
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
            return self._insert_escapes(role, [0])
        before_marks = [mark.start() - 1 for mark in _PUNCTUATION.finditer(role)]
        return self._insert_escapes(role, before_marks)

    def _text(self, text: str) -> str:
        tokens = self.rules.all_tokens
        if not tokens.may_be_in(text):
            return text
        starts = [start for start, _ in tokens.search.find(text)]
        return self._insert_escapes(text, starts + self._partial_starts(text, tokens))

    def _marked_text(self, text: str, *, is_reply: bool = False) -> str:
        """Escape only the turn tokens, in a text whose other markers are meant to act."""
        if not self.rules.turns.may_be_in(text):
            return text
        found = dict(self.rules.turns.search.find(text))
        for phrase in self.rules.own_phrases.finditer(text) if found and is_reply else ():
            for start in range(*phrase.span()):
                found.pop(start, None)
        self.turn_tokens.update(dict.fromkeys(found.values()))
        return self._insert_escapes(text, [*found, *self._partial_starts(text, self.rules.turns)])

    def _partial_starts(self, text: str, tokens: _TokenFinder) -> list[int]:
        return [*tokens.unfinished(text), *tokens.interrupted(text, self.rules.whole)]

    def _insert_escapes(self, text: str, starts: list[int]) -> str:
        """Put the escape after the character at each of `starts`."""
        if not starts:
            return text
        self.has_escaped = True
        cuts = [0, *(start + 1 for start in sorted(set(starts))), len(text)]
        return self.escape.join(text[start:end] for start, end in pairwise(cuts))

    def _data(self, data: Any) -> Any:
        """Search the JSON first, which usually saves a walk through a long list of tools."""
        text = json.dumps(data, ensure_ascii=False).replace('\\"', '"') if data else ""
        return self._walk(data) if next(self.rules.all_tokens.search.find(text), None) else data

    def _walk(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._text(key): self._walk(member) for key, member in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(self._walk, value))
        return self._text(value) if isinstance(value, str) else value
