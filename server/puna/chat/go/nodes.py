"""The tree of a parsed template.

Each variable, and each meaning of the dot, is already resolved to a numbered slot of the running
template's frame.
"""

from __future__ import annotations

from dataclasses import dataclass

ROOT_SLOT = 0  # $
DOT_SLOT = 1  # the dot outside any `with` or `range`
MAIN = ""  # the name of the template that is not inside a `define`


@dataclass(frozen=True, slots=True)
class Constant:
    value: str | bool | int | float | complex | None


@dataclass(frozen=True, slots=True)
class ReferenceNode:
    """`.`, `.A.B`, `$x` or `$x.A.B`."""

    name: str  # "." or the variable's
    slot: int | None  # None where Go parses the name but finds no such variable when it runs
    fields: tuple[str, ...]
    offset: int


@dataclass(frozen=True, slots=True)
class FunctionNode:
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
    """Commands joined by `|`. With `targets`, as a statement, it prints nothing."""

    commands: tuple[Command, ...]
    targets: tuple[ReferenceNode, ...]
    offset: int


@dataclass(frozen=True, slots=True)
class TextNode:
    text: str


@dataclass(frozen=True, slots=True)
class Branch:
    keyword: str  # if, with or range
    pipeline: Pipeline
    body: Body
    otherwise: Body
    dot_slot: int  # where `with` and `range` put the dot of their body


@dataclass(frozen=True, slots=True)
class Jump:
    keyword: str  # break or continue


@dataclass(frozen=True, slots=True)
class Include:
    name: str
    pipeline: Pipeline
    offset: int


@dataclass(frozen=True, slots=True)
class Definition:
    body: Body
    slot_count: int


Operand = Constant | ReferenceNode | FunctionNode | Chain | Pipeline
Statement = TextNode | Pipeline | Branch | Jump | Include
Body = tuple[Statement, ...]
