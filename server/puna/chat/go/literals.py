"""The values of Go's string, character and number literals."""

import math
import re

from puna.chat.go.faults import GoError, excerpt
from puna.chat.go.lexer import Lexeme
from puna.chat.go.text import CONTROL_ESCAPES, from_bytes, to_bytes

_ESCAPE = re.compile(
    r"\\(?:(?P<byte>x[0-9a-fA-F]{2}|[0-3][0-7]{2})|(?P<code>u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})|.)"
)
_CONTROLS = {letter: character for character, letter in CONTROL_ESCAPES.items()}
_LEADING_ZERO = re.compile(r"^([+-]?)0(?=[0-9_])")


def string_value(token: Lexeme) -> str:
    if token.text.startswith("`"):
        return token.text[1:-1].replace("\r", "")
    return from_bytes(to_bytes(_unescape(token)))


def character_value(token: Lexeme) -> int:
    text = _unescape(token)
    if len(text) != 1:
        raise GoError(f"write the string {excerpt(token.text)} in double quotes", token.offset)
    data = to_bytes(text)
    return data[0] if len(data) == 1 else ord(text)


def number_value(token: Lexeme) -> int | float | complex:
    try:
        return _parse_number(token.text)
    except (ValueError, OverflowError):
        raise GoError(f"{excerpt(token.text)} is not a valid number", token.offset) from None


def _unescape(token: Lexeme) -> str:
    def replace(match: re.Match[str]) -> str:
        if digits := match["byte"]:
            return from_bytes(bytes([int(digits[1:], 16) if digits[0] == "x" else int(digits, 8)]))
        if digits := match["code"]:
            code = int(digits[1:], 16)
            if code <= 0x10FFFF and not 0xD800 <= code <= 0xDFFF:
                return chr(code)
        letter = match[0][1]
        if letter in ("\\", token.text[0]):
            return letter
        if letter in _CONTROLS:
            return _CONTROLS[letter]
        raise GoError(f"invalid escape {match[0]}", token.offset + 1 + match.start())

    return _ESCAPE.sub(replace, token.text[1:-1])


def _parse_number(text: str) -> int | float | complex:
    if not text.isascii() or "j" in text.lower():
        raise ValueError(text)
    if text.endswith("i") and text[-2] not in "+-":
        return complex(text[:-1] + "j")
    is_hex = text.lstrip("+-").startswith(("0x", "0X"))
    if is_hex and "p" in text.lower():
        return float.fromhex(text.replace("_", ""))
    if not is_hex and any(mark in text for mark in ".eE"):
        if math.isinf(float(text)):
            raise OverflowError(text)
        return float(text)
    value = int(_LEADING_ZERO.sub(r"\g<1>0o", text), 0)
    if not -(2**63) <= value < 2**64:
        raise OverflowError(text)
    return value
