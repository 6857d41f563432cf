"""How a template fails, and the limits that make it fail before it exhausts the process."""

from collections.abc import Iterable

MAX_NESTING = 100
MAX_CALL_DEPTH = 100_000
MAX_FRAME_SLOTS = 20_000_000
MAX_TEXT_LENGTH = 64 * 1024 * 1024
MAX_PRINTF_WIDTH = 1_000_000

TOO_MUCH_TEXT = "the template makes more than 64 MB of text"


class GoError(Exception):
    """A fault, at an offset in the source once some caller knows which."""

    def __init__(self, message: str, offset: int | None = None) -> None:
        super().__init__(message)
        self.offset = offset

    def locate(self, offset: int) -> None:
        if self.offset is None:
            self.offset = offset

    def describe(self, source: str) -> str:
        if self.offset is None:
            return str(self)
        line = source.count("\n", 0, self.offset) + 1
        column = self.offset - source.rfind("\n", 0, self.offset)
        return f"line {line}, column {column}: {self}"


def join_bounded(separator: str, pieces: Iterable[str]) -> str:
    """Join as `str.join` does, but give up before the result is too large to hold."""
    kept = []
    length = 0
    for piece in pieces:
        length += len(piece) + len(separator)
        if length > MAX_TEXT_LENGTH:
            raise GoError(TOO_MUCH_TEXT)
        kept.append(piece)
    return separator.join(kept)


def excerpt(text: str) -> str:
    """Quote a piece of source for a message."""
    return repr(text if len(text) <= 40 else text[:40] + "...")
