"""Splits a template into lexemes and evaluates its literals. It also drops comments and the
whitespace next to trim markers, so the parser sees neither.
"""

import math
import re
from collections.abc import Generator, Iterator
from typing import NamedTuple

from puna.chat.go.text import CONTROL_ESCAPES, from_bytes, to_bytes
from puna.chat.go.values import GoError, excerpt

_ESCAPE = re.compile(
    r"\\(?:(?P<byte>x[0-9a-fA-F]{2}|[0-3][0-7]{2})|(?P<code>u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})|.)"
)
_CONTROLS = {letter: character for character, letter in CONTROL_ESCAPES.items()}
_LEADING_ZERO = re.compile(r"^([+-]?)0(?=[0-9_])")
_SPACE = " \t\r\n"
_OPENING = re.compile(r"\{\{(?P<trim>-[ \t\r\n])?")
_CLOSING = re.compile(r"[ \t\r\n]-\}\}[ \t\r\n]*|\}\}")
_NUMBER = r"""
    (?: 0[xX][0-9a-fA-F_]* (?:\.[0-9a-fA-F_]*)? (?:[pP][+-]?[0-9_]*)?
      | [0-9_]* (?:\.[0-9_]*)? (?:[eE][+-]?[0-9_]*)? ) \w*
"""
_TOKEN = re.compile(
    rf"""
      (?P<space> (?:[ \t\r\n](?!-\}}\}}))+ )
    | (?P<string> "(?:[^"\\\n]|\\.)*+" | `[^`]*` )
    | (?P<character> '(?:[^'\\\n]|\\.)*+' )
    | (?P<number> (?=[-+0-9]|\.[0-9]) [+-]? {_NUMBER} (?:[+-] {_NUMBER})? )
    | (?P<field> \.\w* )
    | (?P<variable> \$\w* )
    | (?P<word> \w+ )
    | (?P<mark> := | [=|(),] )
    """,
    re.VERBOSE,
)
_END_OF_NAME = re.compile(r"[ \t\r\n.,|:()]|\}\}|\Z")


class Lexeme(NamedTuple):
    # The kinds are text, space, field, variable, word, string, character, number and eof.
    # For punctuation, such as "{{", the kind is the text itself.
    kind: str
    text: str
    offset: int


def tokenize(source: str) -> Iterator[Lexeme]:
    position = 0
    while opening := _OPENING.search(source, position):
        text = source[position : opening.start()]
        if opening["trim"]:
            text = text.rstrip(_SPACE)
        if text:
            yield Lexeme("text", text, position)
        if source.startswith("/*", opening.end()):
            position = _skip_comment(source, opening)
        else:
            position = yield from _action(source, opening)
    if position < len(source):
        yield Lexeme("text", source[position:], position)
    yield Lexeme("eof", "", len(source))


def _skip_comment(source: str, opening: re.Match[str]) -> int:
    end = source.find("*/", opening.end() + 2)
    if end < 0:
        raise GoError("this comment is never closed with */}}", opening.start())
    closing = _CLOSING.match(source, end + 2)
    if not closing:
        raise GoError("a comment must end with */}} or */ -}}", end)
    return closing.end()


def _action(source: str, opening: re.Match[str]) -> Generator[Lexeme, None, int]:
    """Yield the tokens from `{{` to `}}`, and return where the text resumes."""
    yield Lexeme("{{", "{{", opening.start())
    position = opening.end()
    while not (closing := _CLOSING.match(source, position)):
        if position == len(source):
            raise GoError("this {{ is never closed with }}", opening.start())
        match = _TOKEN.match(source, position)
        if not match:
            raise _stray_character(source, position)
        kind = match[0] if match["mark"] else str(match.lastgroup)
        if kind in ("field", "variable", "word") and not _END_OF_NAME.match(source, match.end()):
            raise GoError(f"unexpected {source[match.end()]!r} after a name", match.end())
        yield Lexeme(kind, match[0], position)
        position = match.end()
    yield Lexeme("}}", "}}", position)
    return closing.end()


def _stray_character(source: str, position: int) -> GoError:
    character = source[position]
    if character in "\"'`":
        return GoError(f"this {character} is never closed", position)
    if character.isspace():
        return GoError(f"write a plain space in place of U+{ord(character):04X}", position)
    return GoError(f"unexpected {excerpt(character)} between {{{{ and }}}}", position)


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
