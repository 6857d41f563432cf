"""Writes the JSON of replies. Long lists are written in pieces, as the encoder holds the GIL."""

import asyncio
import json
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Generic, TypeVar

JsonObject = dict[str, Any]
Item = TypeVar("Item")

TURN_SECONDS = 0.002  # A request yields the event loop after holding it for this long.
_ITEMS_AT_ONCE = 64
_GAP = secrets.token_hex(16)  # It marks where a list is still to be written, and is never sent.


class EncodedJson(JsonObject):
    """A line whose JSON has been written already."""

    def __init__(self, data: bytes) -> None:
        self.data = data


@dataclass(frozen=True, slots=True)
class LazyList(Generic[Item]):
    """Like `map`, but it can be written more than once."""

    convert: Callable[[Item], object]
    items: Sequence[Item]

    def __iter__(self) -> Iterator[object]:
        return map(self.convert, self.items)


def encode(value: object) -> bytes:
    return b"".join(pieces_of(value))


def pieces_of(value: object) -> Iterator[bytes]:
    """An iterator or a `LazyList` in the value is written as a list, a few items at a time."""
    if isinstance(value, EncodedJson):
        yield value.data
        return
    lists: list[Iterator[object]] = []

    def leave_gap(items: object) -> str:
        if not isinstance(items, Iterator | LazyList):
            raise TypeError(f"a {type(items).__name__} cannot be written as JSON")
        lists.append(iter(items))
        return _GAP

    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=leave_gap)
    *parts, last = text.split(f'"{_GAP}"') if lists else (text,)
    for part, items in zip(parts, lists, strict=True):
        yield _as_bytes(part) + b"["
        comma = b""
        while some := list(islice(items, _ITEMS_AT_ONCE)):
            yield comma + encode(some)[1:-1]
            comma = b","
        yield b"]"
    yield _as_bytes(last)


async def join_yielding(pieces: Iterable[bytes]) -> bytes:
    """Join the pieces, and let other requests run while they are being made."""
    made, turn_end = [], time.monotonic() + TURN_SECONDS
    for piece in pieces:
        made.append(piece)
        if time.monotonic() >= turn_end:
            await asyncio.sleep(0)
            turn_end = time.monotonic() + TURN_SECONDS
    return b"".join(made)


def _as_bytes(text: str) -> bytes:
    if not text.isascii():
        for line_break in "\u2028\u2029\x85":  # Some clients' line readers split at these.
            text = text.replace(line_break, f"\\u{ord(line_break):04x}")
    return text.encode(errors="replace")
