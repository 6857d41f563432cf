"""The tree of a parsed template, and what Ollama reads from it without running it.

The parser has already resolved every variable, and every use of the dot, to a slot: an index into
the frame, which is the list of a running template's variables.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

ROOT_SLOT = 0  # This slot holds `$`.
DOT_SLOT = 1  # This slot holds the dot outside any `with` or `range`.
MAIN = ""  # This names the top-level template, which is outside any `define`.


@dataclass(frozen=True, slots=True)
class Constant:
    value: str | bool | int | float | complex | None


@dataclass(frozen=True, slots=True)
class Reference:
    """`.`, `.A.B`, `$x` or `$x.A.B`."""

    name: str
    slot: int | None  # This is None if Go parses the name, but finds no such variable at run time.
    fields: tuple[str, ...]
    offset: int


@dataclass(frozen=True, slots=True)
class Function:
    name: str
    offset: int


@dataclass(frozen=True, slots=True)
class Chain:
    """Fields of a computed value, as in `(index .Messages 0).Role`."""

    base: Operand
    fields: tuple[str, ...]
    offset: int


@dataclass(frozen=True, slots=True)
class Command:
    operands: tuple[Operand, ...]
    offset: int


@dataclass(frozen=True, slots=True)
class Pipeline:
    """Commands joined by `|`. A statement that assigns to `targets` prints nothing."""

    commands: tuple[Command, ...]
    targets: tuple[Reference, ...]
    offset: int


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Branch:
    keyword: str  # This is "if", "with" or "range".
    pipeline: Pipeline
    body: Body
    otherwise: Body
    dot_slot: int  # `with` and `range` store the dot of their body here.


@dataclass(frozen=True, slots=True)
class Jump:
    keyword: str  # This is "break" or "continue".


@dataclass(frozen=True, slots=True)
class Include:
    name: str
    pipeline: Pipeline
    offset: int


@dataclass(frozen=True, slots=True)
class Definition:
    body: Body
    slot_count: int


Operand = Constant | Reference | Function | Chain | Pipeline
Statement = Text | Pipeline | Branch | Jump | Include
Body = tuple[Statement, ...]


def mentioned_names(body: Body) -> set[str]:
    """Return the fields and variables that `body` reads, in lower case."""
    names = set()
    for statement in body:
        if isinstance(statement, Branch):
            names |= mentioned_names(statement.body) | mentioned_names(statement.otherwise)
        for reference in _references(statement):
            names |= {name.lower() for name in (reference.name, *reference.fields) if name != "."}
    return names


def has_thinking_tags(body: Body) -> bool:
    """Whether text stands on both sides of `.Thinking`, in a range over `.Messages`."""
    opening = closing = ""
    for found in _thinking_bodies(body, over_messages=False):
        first, last = found[0], found[-1]
        opening = first.text.strip() if isinstance(first, Text) else opening
        closing = last.text.strip() if isinstance(last, Text) else closing
    return bool(opening and closing)


def _thinking_bodies(body: Body, *, over_messages: bool) -> Iterator[Body]:
    for statement in body:
        in_messages = over_messages
        if isinstance(statement, Branch) and statement.keyword == "range":
            in_messages = _reads_field(statement, "Messages")
        if in_messages and _reads_field(statement, "Thinking"):
            yield body
        if isinstance(statement, Branch):
            yield from _thinking_bodies(statement.body, over_messages=in_messages)
            yield from _thinking_bodies(statement.otherwise, over_messages=in_messages)


def _reads_field(node: object, name: str) -> bool:
    return any(found.name == "." and found.fields[:1] == (name,) for found in _references(node))


def _references(node: object) -> Iterator[Reference]:
    """Yield the references in a node's own pipeline. Like Ollama, skip `(...).Field`."""
    match node:
        case Reference():
            yield node
        case Branch() | Include():
            yield from _references(node.pipeline)
        case Pipeline():
            for command in node.commands:
                for operand in command.operands:
                    yield from _references(operand)
