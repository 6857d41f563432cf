"""A cursor over streamed text, for parsers that are generators and yield to wait for more of it.

No result depends on how the text was cut into chunks. A parser may go back to try another reading,
and stays linear by asking `may_reread` first.
"""

import re
from collections.abc import Callable, Collection, Generator, Iterable
from typing import TypeVar

from puna.chat.output.patterns import PatternMatcher, atoms, is_marker, matcher

Result = TypeVar("Result")
Parsing = Generator[None, None, Result]

_SPACE = re.compile(r"\s*")
_SOME_SPACE = re.compile(r"\s{0,64}")
_NEXT_WORD = re.compile(r"\s{0,64}(.{0,129})", re.DOTALL)
# Going back may cover this many characters, and the text so far this many times.
_FREE_REREADING, _MAX_REREADINGS = 2**14, 8


class MismatchError(Exception):
    """The text turned out not to be the construct that was being parsed."""


class Cursor:
    def __init__(self, text: str = "", *, is_closed: bool = False) -> None:
        self.is_closed = is_closed
        self.is_cut = False  # A limit ended the text before its writer did.
        self._text = text
        self._position = 0
        self._past: list[str] = []  # These pieces came before `_text`.
        self._past_length = 0
        self._reread = self._farthest = 0

    def feed(self, text: str) -> None:
        if self._position:
            self._past.append(self._text[: self._position])
            self._past_length += self._position
        self._text = self._text[self._position :] + text
        self._position = 0

    @property
    def is_at_end(self) -> bool:
        return self.is_closed and self._position == len(self._text)

    @property
    def offset(self) -> int:
        return self._past_length + self._position

    @property
    def previous(self) -> str:
        """The character before the cursor, or "" at the start."""
        if self._position:
            return self._text[self._position - 1]
        return self._past[-1][-1] if self._past else ""

    @property
    def may_reread(self) -> bool:
        return self._reread <= _FREE_REREADING + _MAX_REREADINGS * self._farthest

    def seek(self, offset: int) -> None:
        """Move to an offset at which the cursor has been."""
        self._farthest = max(self._farthest, self.offset)
        self._reread += max(0, self.offset - offset)
        self._move(offset)

    def since(self, offset: int) -> str:
        length = self.offset - offset
        self._move(offset)
        return self.advance(length)

    def _move(self, offset: int) -> None:
        pieces = [self._text]
        while offset < self._past_length:
            pieces.append(self._past.pop())
            self._past_length -= len(pieces[-1])
        self._text = "".join(reversed(pieces))
        self._position = offset - self._past_length

    def advance(self, count: int) -> str:
        consumed = self._text[self._position : self._position + count]
        self._position += len(consumed)
        return consumed

    def peek(self, pattern: PatternMatcher) -> Parsing[re.Match[str] | None]:
        while not self.is_closed and pattern.partial.fullmatch(self._text, self._position):
            yield
        return pattern.whole.match(self._text, self._position)

    def peek_any(
        self, patterns: Iterable[str], extra_chars: str = "", *, is_padded: bool = False
    ) -> Parsing[re.Match[str] | None]:
        for pattern in patterns:
            if found := (yield from self.peek(matcher(pattern, extra_chars, is_padded=is_padded))):
                return found
        return None

    def starts_with(self, words: Collection[str]) -> Parsing[bool]:
        """Whether one of the words comes next. Other text is not waited for to its word's end."""
        while True:
            found = _NEXT_WORD.match(self._text, self._position)
            assert found
            if found[1].startswith(tuple(words)):
                return True
            is_open = not self.is_closed and found.end() == len(self._text)
            if not (is_open and any(word.startswith(found[1]) for word in words)):
                return False
            yield

    def accept(self, pattern: PatternMatcher) -> Parsing[bool]:
        if found := (yield from self.peek(pattern)):
            self.advance(len(found[0]))
        return bool(found)

    def accept_loosely(self, pattern: str) -> Parsing[None]:
        """Consume the pattern's atoms up to the first that is missing and is not a marker."""
        for atom in atoms(pattern):
            if not ((yield from self.accept(matcher(atom[0]))) or is_marker(atom[0])):
                return

    def peek_span(self, characters: re.Pattern[str]) -> Parsing[str]:
        """Match without consuming. The regex must always match, and have a bounded length."""
        while True:
            found = characters.match(self._text, self._position)
            assert found
            if self.is_closed or found.end() < len(self._text):
                return found[0]
            yield

    def read_span(self, characters: re.Pattern[str]) -> Parsing[str]:
        return self.advance(len((yield from self.peek_span(characters))))

    def ends_after(self, count: int = 0) -> Parsing[bool]:
        """Whether only whitespace follows the next `count` characters, which must have arrived."""
        while True:
            found = _SOME_SPACE.match(self._text, self._position + count)
            if found and found.end() < len(self._text):
                return False
            if self.is_closed:
                return True
            yield

    def skip_space(self) -> Parsing[str]:
        """Skip whitespace. Return the next character without consuming it, or "" at the end."""
        while True:
            found = _SPACE.match(self._text, self._position)
            self.advance(len(found[0]) if found else 0)
            if self.is_closed or self._position < len(self._text):
                return self._text[self._position : self._position + 1]
            yield

    def read_until(self, finder: re.Pattern[str], sink: Callable[[str], None]) -> Parsing[None]:
        """Stream text to `sink` up to a match of `finder`, which must also match at the end."""
        while True:
            found = finder.search(self._text, self._position)
            assert found
            if found.start() > self._position:
                sink(self.advance(found.start() - self._position))
            if self.is_closed or found.end() < len(self._text):
                return
            yield


def parse_closed(parsing: Parsing[Result]) -> Result:
    """Run a parser on a closed cursor, where it never has to wait, and return its result."""
    try:
        next(parsing)
    except StopIteration as stop:
        result: Result = stop.value
        return result
    raise AssertionError("the cursor is not closed")
