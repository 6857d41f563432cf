"""Go's values, their JSON, and the limits that stop a template before it exhausts the process.

Strings, numbers and booleans are Python's own, and nil is None.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from puna.chat.go.text import shortest

MAX_NESTING = 100
MAX_CALL_DEPTH = 100_000
MAX_FRAME_SLOTS = 20_000_000
MAX_TEXT_LENGTH = 64 * 1024 * 1024
MAX_PRINTF_WIDTH = 1_000_000

TOO_MUCH_TEXT = "the template makes more than 64 MB of text"

Value = Any

_ALSO_ESCAPED = re.compile("[<>&\u2028\u2029\ud800-\udfff]")


class GoError(Exception):
    """An error in a template. The innermost caller that knows its offset fills that in."""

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


class Byte(int):
    """Go's uint8, which is the result of indexing a string."""


@dataclass(frozen=True, slots=True)
class GoType:
    name: str
    methods: Mapping[str, Callable[[Value], Value]] = field(default_factory=dict)
    # A map returns `missing` for an absent key, and sorts its keys unless it `keeps_order`.
    missing: Value = None
    keeps_order: bool = False
    # This replaces the value before it is encoded as JSON, like Go's MarshalJSON.
    json_form: Callable[[Value], Value] | None = None


@dataclass(slots=True, eq=False)
class Slice:
    """A view of `items`, so that slicing costs the same at any length."""

    type: GoType
    items: Sequence[Value]
    start: int
    length: int
    capacity: int
    is_nil: bool = False

    @classmethod
    def of(cls, go_type: GoType, items: Sequence[Value] | None) -> Slice:
        count = len(items or ())
        return cls(go_type, items or (), 0, count, count, is_nil=items is None)

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Value]:
        return map(self.items.__getitem__, range(self.start, self.start + self.length))


@dataclass(slots=True, eq=False)
class Map:
    type: GoType
    entries: dict[str, Value]
    is_nil: bool = False

    def __len__(self) -> int:
        return len(self.entries)

    def items(self) -> list[tuple[str, Value]]:
        keys = self.entries if self.type.keeps_order else sorted(self.entries)
        return [(key, self.entries[key]) for key in keys]


@dataclass(slots=True, eq=False)
class Struct:
    type: GoType
    fields: dict[str, Value]
    json_fields: dict[str, Value] | None = None  # If set, these replace `fields` in JSON.

    @property
    def is_pointer(self) -> bool:
        return self.type.name.startswith("*")


COMPOSITES = (Slice, Map, Struct)
_SCALAR_NAMES = {
    str: "string",
    bool: "bool",
    int: "int",
    Byte: "uint8",
    float: "float64",
    complex: "complex128",
    type(None): "<nil>",
}


def type_name(value: Value) -> str:
    return value.type.name if isinstance(value, COMPOSITES) else _SCALAR_NAMES[type(value)]


def is_integer(value: Value) -> bool:
    return type(value) in (int, Byte)


def is_nil(value: Value) -> bool:
    return value is None or (isinstance(value, Slice | Map) and value.is_nil)


def select(value: Value, name: str) -> Value:
    """Evaluate `.name` on a value: a method, a field or a key."""
    if isinstance(value, COMPOSITES):
        if name in value.type.methods:
            return value.type.methods[name](value)
        if isinstance(value, Map):
            return value.entries.get(name, value.type.missing)
        if isinstance(value, Struct):
            if name in value.fields:
                return value.fields[name]
            known = ", ".join(f".{field}" for field in value.fields)
            raise GoError(f"there is no field .{name} here, only {known}")
    raise GoError(f"there is no field .{name} in a value of type {type_name(value)}")


def enumerate_value(value: Value) -> Iterator[tuple[Value, Value]]:
    """Return the keys and elements that `range` visits."""
    if isinstance(value, Slice):
        return enumerate(value)
    if isinstance(value, Map):
        return iter(value.items())
    if is_integer(value):
        return enumerate(range(value))
    if value is None:
        return iter(())
    raise GoError(f"range cannot iterate over a value of type {type_name(value)}")


def to_json(value: Value) -> str:
    if isinstance(value, COMPOSITES) and value.type.json_form:
        value = value.type.json_form(value)
    if is_nil(value):
        return "null"
    match value:
        case str():
            return _ALSO_ESCAPED.sub(_json_escape, json.dumps(value, ensure_ascii=False))
        case float():
            return _json_float(value)
        case complex():
            raise GoError("JSON has no complex numbers")
        case Slice():
            return "[" + join_bounded(",", map(to_json, value)) + "]"
        case Map():
            return _json_object(value.items())
        case Struct():
            members = value.fields if value.json_fields is None else value.json_fields
            return _json_object(members.items())
    return json.dumps(value)


def _json_escape(match: re.Match[str]) -> str:
    code = ord(match[0])
    return f"\\u{0xFFFD if code >= 0xD800 else code:04x}"


def _json_float(value: float) -> str:
    if not math.isfinite(value):
        return "null"
    return shortest(value, plain_exponents=range(-6, 21)).replace("e-0", "e-")


def _json_object(members: Iterable[tuple[str, Value]]) -> str:
    pairs = (f"{to_json(key)}:{to_json(value)}" for key, value in members)
    return "{" + join_bounded(",", pairs) + "}"
