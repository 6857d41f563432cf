"""The typed value of a PARAMETER. Each reader raises ValueError, saying what it wanted."""

import json
import re
from collections.abc import Callable
from typing import Any

RETIRED = frozenset(
    {
        "f16_kv",
        "logits_all",
        "low_vram",
        "mirostat",
        "mirostat_eta",
        "mirostat_tau",
        "num_gqa",
        "numa",
        "penalize_newline",
        "tfs_z",
        "use_mlock",
        "vocab_only",
    }
)

_INTEGER = re.compile(r"[+-]?[0-9]{1,19}")
# `ollama show --modelfile` writes an integer of a million or more in this form.
_INTEGER_WITH_EXPONENT = re.compile(r"-?[1-9](\.[0-9]+)?e\+(0[6-9]|1[0-8])")
_DECIMAL = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
_LARGEST_FLOAT32 = 3.4028235e38
_BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


def _integer(text: str) -> int:
    if _INTEGER.fullmatch(text) and -(2**63) <= int(text) < 2**63:
        return int(text)
    if _INTEGER_WITH_EXPONENT.fullmatch(text) and float(text).is_integer():
        return int(float(text))
    raise ValueError("a whole number, such as 40")


def _decimal(text: str) -> float:
    if _DECIMAL.fullmatch(text) and abs(float(text)) <= _LARGEST_FLOAT32:
        return float(text)
    raise ValueError("a number, such as 0.7")


def _boolean(text: str) -> bool:
    if text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    raise ValueError("true or false")


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text, parse_float=_decimal, parse_constant=_decimal)
    except (ValueError, RecursionError):
        value = None
    if isinstance(value, dict):
        return value
    raise ValueError('a JSON object on one line, such as {"42": -1.5}')


READERS: dict[type, Callable[[str], Any]] = {
    int: _integer,
    float: _decimal,
    bool: _boolean,
    dict: _json_object,
    str: str,
    list: str,
}
