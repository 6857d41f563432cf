"""Go's values. Strings, numbers and booleans are Python's own, and nil is None."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from puna.chat.go.faults import GoError

Value = Any


class Byte(int):
    """What indexing a string gives."""


@dataclass(frozen=True, slots=True)
class GoType:
    name: str
    methods: Mapping[str, Callable[[Value], Value]] = field(default_factory=dict)
    # For a map: what a missing key gives, and whether keys keep their order or are sorted.
    missing: Value = None
    keeps_order: bool = False
    # What stands for the value in JSON, where that is not the value itself.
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
    json_fields: dict[str, Value] | None = None  # where JSON has other keys than `fields`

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
    """The keys and elements that `range` visits."""
    if isinstance(value, Slice):
        return enumerate(value)
    if isinstance(value, Map):
        return iter(value.items())
    if is_integer(value):
        return enumerate(range(value))
    if value is None:
        return iter(())
    raise GoError(f"range cannot iterate over a value of type {type_name(value)}")
