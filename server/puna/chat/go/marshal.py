"""JSON as Go writes it: compact, with map keys sorted and with <, > and & escaped."""

import json
import math
import re
from collections.abc import Iterable

from puna.chat.go.faults import GoError, join_bounded
from puna.chat.go.numbers import shortest
from puna.chat.go.values import COMPOSITES, Map, Slice, Struct, Value, is_nil

_ALSO_ESCAPED = re.compile("[<>&\u2028\u2029\ud800-\udfff]")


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
            return _json_object(
                (value.fields if value.json_fields is None else value.json_fields).items()
            )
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
