"""The functions that a template may call: Go's builtins, and those that Ollama adds."""

from collections.abc import Callable
from datetime import date, timedelta
from typing import NamedTuple

from puna.chat.go import text
from puna.chat.go.fmt import printable, sprint, sprintf, sprintln
from puna.chat.go.values import (
    COMPOSITES,
    Byte,
    GoError,
    Map,
    Slice,
    Struct,
    Value,
    is_integer,
    is_nil,
    to_json,
    type_name,
)


class Builtin(NamedTuple):
    call: Callable[..., Value]
    min_arguments: int
    max_arguments: int | None


def _equal(left: Value, right: Value) -> bool:
    if isinstance(left, COMPOSITES) or isinstance(right, COMPOSITES):
        if left is None or right is None or type(left) is type(right):
            if is_nil(left) or is_nil(right):
                return is_nil(left) and is_nil(right)
            if isinstance(left, Struct) and left.is_pointer:
                return left is right
    elif _same_kind(left, right) or left is None or right is None:
        return bool(left == right)
    raise _incomparable(left, right)


def _less(left: Value, right: Value) -> bool:
    if isinstance(left, str) and isinstance(right, str):
        return text.to_bytes(left) < text.to_bytes(right)
    if _same_kind(left, right) and (is_integer(left) or isinstance(left, float)):
        return bool(left < right)
    raise _incomparable(left, right)


def _less_or_equal(left: Value, right: Value) -> bool:
    return _less(left, right) or _equal(left, right)


def _same_kind(left: Value, right: Value) -> bool:
    return type(left) is type(right) or (is_integer(left) and is_integer(right))


def _incomparable(left: Value, right: Value) -> GoError:
    return GoError(f"cannot compare {type_name(left)} with {type_name(right)}")


def _length(value: Value) -> int:
    if isinstance(value, str):
        return len(value) if value.isascii() else len(text.to_bytes(value))
    if isinstance(value, Slice | Map):
        return len(value)
    raise GoError(f"a value of type {type_name(value)} has no length")


def _index(value: Value, *keys: Value) -> Value:
    if value is None:
        raise GoError("cannot index a missing value")
    for key in keys:
        if isinstance(value, str):
            data = text.to_bytes(value)
            value = Byte(data[_position(key, len(data) - 1)])
        elif isinstance(value, Slice):
            value = value.items[value.start + _position(key, value.length - 1)]
        elif isinstance(value, Map) and isinstance(key, str):
            value = value.entries.get(key, value.type.missing)
        else:
            raise GoError(f"cannot index {type_name(value)} with {type_name(key)}")
    return value


def _slice(value: Value, *indexes: Value) -> Value:
    if isinstance(value, str) and len(indexes) < 3:
        data = text.to_bytes(value)
        start, stop, _ = _bounds(indexes, len(data), len(data))
        return text.from_bytes(data[start:stop])
    if isinstance(value, Slice):
        start, stop, limit = _bounds(indexes, value.length, value.capacity)
        first = value.start + start
        return Slice(value.type, value.items, first, stop - start, limit - start, value.is_nil)
    raise GoError(f"cannot slice {type_name(value)} with {len(indexes)} indexes")


def _bounds(indexes: tuple[Value, ...], length: int, capacity: int) -> tuple[int, int, int]:
    given = [_position(index, capacity) for index in indexes]
    start, stop, limit = *given, *(0, length, capacity)[len(given) :]
    if not start <= stop <= limit:
        raise GoError(f"slice indexes are out of order: {start}, {stop}, {limit}")
    return start, stop, limit


def _position(index: Value, highest: int) -> int:
    if not is_integer(index):
        raise GoError(f"an index must be an integer, not {type_name(index)}")
    if not 0 <= index <= highest:
        raise GoError(f"index {index} is out of range")
    return int(index)


def _escaper(escape: Callable[[str], str]) -> Builtin:
    return Builtin(lambda *values: escape(sprint(*map(printable, values))), 0, None)


def _call(value: Value, *_: Value) -> Value:
    raise GoError(f"cannot call a value of type {type_name(value)}")


def _date(*, days_ago: int) -> Builtin:
    # Ollama accepts a date layout as an argument, and ignores it.
    return Builtin(lambda *_: (date.today() - timedelta(days=days_ago)).isoformat(), 0, None)


def _typescript_type(value: Value) -> Value:
    if isinstance(value, Struct) and "ToTypeScriptType" in value.type.methods:
        return value.type.methods["ToTypeScriptType"](value)
    return "any"


BUILTINS = {
    "not": Builtin(lambda value: not value, 1, 1),
    "eq": Builtin(lambda left, *others: any(_equal(left, other) for other in others), 2, None),
    "ne": Builtin(lambda left, right: not _equal(left, right), 2, 2),
    "lt": Builtin(_less, 2, 2),
    "le": Builtin(_less_or_equal, 2, 2),
    "gt": Builtin(lambda left, right: not _less_or_equal(left, right), 2, 2),
    "ge": Builtin(lambda left, right: not _less(left, right), 2, 2),
    "len": Builtin(_length, 1, 1),
    "index": Builtin(_index, 1, None),
    "slice": Builtin(_slice, 1, 4),
    "print": Builtin(sprint, 0, None),
    "println": Builtin(sprintln, 0, None),
    "printf": Builtin(sprintf, 1, None),
    "html": _escaper(text.escape_html),
    "js": _escaper(text.escape_js),
    "urlquery": _escaper(text.escape_query),
    "call": Builtin(_call, 1, None),
    "json": Builtin(to_json, 1, 1),
    "currentDate": _date(days_ago=0),
    "yesterdayDate": _date(days_ago=1),
    "toTypeScriptType": Builtin(_typescript_type, 1, 1),
}
# These are compiled rather than called, as each stops evaluating at the first argument that has
# the given truth value.
SHORT_CIRCUITS = {"and": False, "or": True}
FUNCTION_NAMES = frozenset({*BUILTINS, *SHORT_CIRCUITS})
