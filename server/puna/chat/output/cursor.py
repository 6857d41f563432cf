"""Text that arrives in pieces, for parsers written as generators, which yield to wait for more.

No answer depends on where the pieces were cut, and text that has been passed is never read again.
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
    """The text is not what it began as."""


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
    def is_over(self) -> bool:
        return self.is_closed and self._position == len(self._text)

    def record(self) -> None:
        self._recorded = []

    def recording(self) -> str:
        """What has been passed since `record`."""
        recorded, self._recorded = self._recorded or [], None
        return "".join(recorded)

    def advance(self, count: int) -> str:
        passed = self._text[self._position : self._position + count]
        self._position += len(passed)
        if self._recorded is not None:
            self._recorded.append(passed)
        return passed

    def look(self, pattern: PatternMatcher) -> Parsing[re.Match[str] | None]:
        while not self.is_closed and pattern.partial.fullmatch(self._text, self._position):
            yield
        return pattern.whole.match(self._text, self._position)

    def take(self, pattern: PatternMatcher) -> Parsing[bool]:
        if found := (yield from self.look(pattern)):
            self.advance(len(found[0]))
        return bool(found)

    def take_start_of(self, pattern: str) -> Parsing[None]:
        """Pass as many of the pattern's atoms as are there."""
        for atom in atoms(pattern):
            if not (yield from self.take(matcher(atom[0]))):
                return

    def run(self, characters: re.Pattern[str]) -> Parsing[str]:
        """What an expression of bounded length that always matches finds here. It is not passed."""
        while True:
            found = characters.match(self._text, self._position)
            assert found
            if self.is_closed or found.end() < len(self._text):
                return found[0]
            yield

    def ends_after(self, count: int = 0) -> Parsing[bool]:
        """Whether only space follows the next `count` characters, which have arrived."""
        while True:
            found = _SOME_SPACE.match(self._text, self._position + count)
            if found and found.end() < len(self._text):
                return False
            if self.is_closed:
                return True
            yield

    def skip_space(self) -> Parsing[str]:
        """Gives the character after the space without passing it, or nothing at the end."""
        while True:
            found = _SPACE.match(self._text, self._position)
            self.advance(len(found[0]) if found else 0)
            if self.is_closed or self._position < len(self._text):
                return self._text[self._position : self._position + 1]
            yield

    def pass_until(self, finder: re.Pattern[str], sink: Callable[[str], None]) -> Parsing[None]:
        """Hand text over as it comes, up to a find. `finder` also matches at the end."""
        while True:
            found = finder.search(self._text, self._position)
            assert found
            if found.start() > self._position:
                sink(self.advance(found.start() - self._position))
            if self.is_closed or found.end() < len(self._text):
                return
            yield


def parse_closed(reading: Parsing[Result]) -> Result:
    """The result of reading a closed tape, which never has to wait."""
    try:
        next(reading)
    except StopIteration as stop:
        result: Result = stop.value
        return result
    raise AssertionError("the tape is not closed")
