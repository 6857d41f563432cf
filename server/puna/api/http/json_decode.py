"""Parses the JSON of a request into values that every later step can handle.

The parser is C, and holds the GIL until it calls Python. It is given hooks, and other steps work
on short slices, so that the event loop can run while a thread parses a large body.
"""

import json
import math
import re
import sys
from array import array
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import accumulate

from puna.errors import BadRequestError, TooLargeError
from puna.limits import MAX_CONTAINERS, MAX_NESTING, MAX_VALUES
from puna.util.validation import Place, field_name

_STEP = 2**17  # Each step scans this many characters.
_MAX_INTEGER_DIGITS = 300  # A float can hold any integer of this length.
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_LONE_SURROGATE = re.compile(r"[\ud800-\udfff]")  # The parser has already joined the pairs.
_DEPTH_CHANGES = bytes.maketrans(b"[{]},", b"\x01\x01\xff\xff\x00")  # These bytes are signed.
_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[{]},"))


class NotANumberError(BadRequestError):
    pass


@dataclass(slots=True)
class JsonSize:
    characters: int = 0
    values: int = 0
    containers: int = 0

    @property
    def memory_bytes(self) -> int:
        """Roughly what the body takes once it is parsed and validated."""
        return self.characters + 32 * self.values + 256 * self.containers


_request_json_size: ContextVar[JsonSize] = ContextVar("tally")


def begin_json_size() -> JsonSize:
    """Make all of this request's JSON share the limits, as tool arguments are JSON in JSON."""
    _request_json_size.set(json_size := JsonSize())
    return json_size


def parse_json(data: bytes | bytearray) -> object:
    """As in Go, invalid UTF-8 and half a surrogate pair both become U+FFFD."""
    text = data.decode(json.detect_encoding(data), errors="replace")
    _check_shape(text)
    try:
        value = _decoder.decode(text)
    except ValueError as error:
        raise BadRequestError(f"the request body is not valid JSON: {error}") from None
    return _mended(value, ()) if _may_need_mending(text) else value


def _finite(number: str) -> float:
    """Python clients send Infinity for "never" or "no limit", which a reply's JSON cannot hold."""
    value = float(number)
    return math.copysign(sys.float_info.max, value) if math.isinf(value) else value


def _integer(digits: str) -> float:
    return int(digits) if len(digits) <= _MAX_INTEGER_DIGITS else _finite(digits)


_decoder = json.JSONDecoder(
    object_hook=lambda members: members,
    parse_float=_finite,
    parse_int=_integer,
    parse_constant=_finite,
)


def _check_shape(text: str) -> None:
    """Enforce the limits on depth and size before any value is built."""
    depth, json_size = 0, _request_json_size.get(JsonSize())
    json_size.characters += len(text)
    json_size.values += 1
    for part in _outside_strings(text):
        changes = array("b", part.encode().translate(_DEPTH_CHANGES, _NOT_STRUCTURE))
        opened, closed = changes.count(1), changes.count(-1)
        if max(accumulate(changes, initial=depth)) > MAX_NESTING:
            raise BadRequestError(f"the request body is nested more than {MAX_NESTING} levels deep")
        depth += opened - closed
        json_size.containers += opened
        json_size.values += len(changes) - closed
        if json_size.containers > MAX_CONTAINERS:
            raise TooLargeError(
                f"the request body is over the limit of {MAX_CONTAINERS} lists and objects"
            )
        if json_size.values > MAX_VALUES:
            raise TooLargeError(f"the request body is over the limit of {MAX_VALUES} values")


def _outside_strings(text: str) -> Iterator[str]:
    is_in_string, open_escape = False, ""
    for start in range(0, len(text), _STEP):
        part = (open_escape + text[start : start + _STEP]).replace("\\\\", "").replace('\\"', "")
        open_escape = "\\" if part.endswith("\\") else ""
        between_quotes = part.split('"')
        yield "".join(between_quotes[is_in_string::2])
        is_in_string ^= len(between_quotes) % 2 == 0


def _may_need_mending(text: str) -> bool:
    parts = (text[start : start + _STEP + 3] for start in range(0, len(text), _STEP))
    return any("NaN" in part or _ESCAPED_SURROGATE.search(part) for part in parts)


def _mended(value: object, place: Place) -> object:
    if isinstance(value, str):
        return _without_surrogates(value)
    if isinstance(value, list):
        return [_mended(item, (*place, index)) for index, item in enumerate(value)]
    if isinstance(value, dict):
        return {
            _without_surrogates(key): _mended(item, (*place, key)) for key, item in value.items()
        }
    if isinstance(value, float) and math.isnan(value):
        raise NotANumberError(f"{field_name(place)}: must be a number, and NaN is not one")
    return value


def _without_surrogates(text: str) -> str:
    if text.isascii():
        return text
    parts = (text[start : start + _STEP] for start in range(0, len(text), _STEP))
    return "".join(_LONE_SURROGATE.sub("\ufffd", part) for part in parts)
