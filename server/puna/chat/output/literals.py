"""Parses values as models write them: JSON, Python, or JSON with bare keys and custom quotes."""

import math
import re
import sys
from dataclasses import dataclass
from typing import Any

from puna.chat.output.cursor import Cursor, MismatchError, Parsing, parse_closed
from puna.chat.output.patterns import finder, matcher

_MAX_DEPTH = 64
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_BARE = re.compile(r"[\w$@.+-]{0,512}")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_STRING_STOPS = {quote: re.compile(rf"[{quote}\\]|\Z") for quote in "\"'"}
_ONE_CHARACTER = re.compile(r"(?s).?")
_ESCAPE = re.compile(r"(?s)\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U000[0-9a-fA-F]{5}|.)")
_ESCAPED = dict(zip("nrtbf/\\\"'", "\n\r\t\b\f/\\\"'", strict=True))
_CLOSERS = {"[": "]", "(": ")"}


@dataclass(frozen=True, slots=True)
class LiteralReader:
    cursor: Cursor
    quote: str = ""  # This marker may stand on both sides of a string, which then has no escapes.
    is_constrained: bool = (
        False  # Under a grammar, a number that overflows is clamped, not refused.
    )

    def value(self, depth: int = 0) -> Parsing[Any]:
        first = yield from self.cursor.skip_space()
        if depth > _MAX_DEPTH:
            raise MismatchError
        if first == "{":
            members = {}
            self.cursor.advance(1)
            while (key := (yield from self.next_key())) is not None:
                members[key] = yield from self.value(depth + 1)
                yield from self.skip_comma("}")
            return members
        if first in _CLOSERS:
            items = []
            self.cursor.advance(1)
            while (yield from self.cursor.skip_space()) != _CLOSERS[first]:
                items.append((yield from self.value(depth + 1)))
                yield from self.skip_comma(_CLOSERS[first])
            self.cursor.advance(1)
            return items
        if (string := (yield from self._string(first))) is not None:
            return string
        word = yield from self.cursor.peek_span(_BARE)
        scalar = _scalar(word, self.is_constrained)
        self.cursor.advance(len(word))
        return scalar

    def next_key(self) -> Parsing[str | None]:
        """Consume an object's next key and its colon, or else its closing brace and return None."""
        first = yield from self.cursor.skip_space()
        if first == "}":
            self.cursor.advance(1)
            return None
        key = yield from self._string(first)
        if key is None and not (key := (yield from self.cursor.read_span(_BARE))):
            raise MismatchError
        if (yield from self.cursor.skip_space()) != ":":
            raise MismatchError
        self.cursor.advance(1)
        return key

    def skip_comma(self, closer: str) -> Parsing[None]:
        following = yield from self.cursor.skip_space()
        if following == ",":
            self.cursor.advance(1)
        elif following != closer:
            raise MismatchError

    def _string(self, first: str) -> Parsing[str | None]:
        cursor = self.cursor
        parts: list[str] = []
        if self.quote and (yield from cursor.accept(quote := matcher(self.quote))):
            yield from cursor.read_until(finder((self.quote,)), parts.append)
            if not (yield from cursor.accept(quote)):
                raise MismatchError
            return "".join(parts)
        if first not in _STRING_STOPS:
            return None
        cursor.advance(1)
        while True:
            yield from cursor.read_until(_STRING_STOPS[first], parts.append)
            if (stop := cursor.advance(1)) == first:
                return unescape("".join(parts))
            if not stop:
                raise MismatchError
            parts += [stop, (yield from cursor.read_span(_ONE_CHARACTER))]


def read_literal(text: str, *, is_constrained: bool = False) -> Any:
    """Parse all of `text` as one value, or raise MismatchError."""
    cursor = Cursor(text, is_closed=True)
    value = parse_closed(LiteralReader(cursor, is_constrained=is_constrained).value())
    if parse_closed(cursor.skip_space()):
        raise MismatchError
    return value


def unescape(text: str) -> str:
    """Decode backslash escapes. As in Python, an unknown one stays as written."""

    def character(found: re.Match[str]) -> str:
        code = found[1]
        return chr(int(code[1:], 16)) if len(code) > 1 else _ESCAPED.get(code, found[0])

    halves = _ESCAPE.sub(character, text).encode("utf-16", "surrogatepass")
    return halves.decode("utf-16", "replace")


def _scalar(word: str, is_constrained: bool) -> bool | int | float | None:
    if word.lower() in _CONSTANTS:
        return _CONSTANTS[word.lower()]
    number = _NUMBER.fullmatch(word)
    if number and is_constrained and math.isinf(float(word)):
        return math.copysign(sys.float_info.max, float(word))
    if not number or not math.isfinite(float(word)):
        raise MismatchError
    return float(word) if number.lastindex else int(word)
