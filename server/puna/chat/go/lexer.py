"""Cut a template into tokens. Comments and the space that trim markers remove end here."""

import re
from collections.abc import Generator, Iterator
from typing import NamedTuple

from puna.chat.go.faults import GoError, excerpt


class Lexeme(NamedTuple):
    # text, space, field, variable, word, string, character, number, eof, or a mark such as "{{"
    kind: str
    text: str
    offset: int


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
