"""A cursor over streamed text, for parsers that are generators and yield to wait for more of it.

No result depends on how the text was cut into chunks, and consumed text is never scanned again.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from puna.chat.output.patterns import PatternMatcher, atoms, matcher

Result = TypeVar("Result")
Parsing = Generator[None, None, Result]

_SPACE = re.compile(r"\s*")
_SOME_SPACE = re.compile(r"\s{0,64}")


class MismatchError(Exception):
    """The text turned out not to be the construct that was being parsed."""


class Cursor:
    def __init__(self, text: str = "", *, is_closed: bool = False) -> None:
        self.is_closed = is_closed
        self._text = text
        self._position = 0
        self._recorded: list[str] | None = None

    def feed(self, text: str) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0

    @property
    def is_at_end(self) -> bool:
        return self.is_closed and self._position == len(self._text)

    def start_recording(self) -> None:
        self._recorded = []

    def stop_recording(self) -> str:
        """Return the text that was consumed since `start_recording`."""
        recorded, self._recorded = self._recorded or [], None
        return "".join(recorded)

    def advance(self, count: int) -> str:
        consumed = self._text[self._position : self._position + count]
        self._position += len(consumed)
        if self._recorded is not None:
            self._recorded.append(consumed)
        return consumed

    def peek(self, pattern: PatternMatcher) -> Parsing[re.Match[str] | None]:
        while not self.is_closed and pattern.partial.fullmatch(self._text, self._position):
            yield
        return pattern.whole.match(self._text, self._position)

    def accept(self, pattern: PatternMatcher) -> Parsing[bool]:
        if found := (yield from self.peek(pattern)):
            self.advance(len(found[0]))
        return bool(found)

    def accept_start_of(self, pattern: str) -> Parsing[None]:
        """Consume the pattern's atoms up to the first one that is missing."""
        for atom in atoms(pattern):
            if not (yield from self.accept(matcher(atom[0]))):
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
