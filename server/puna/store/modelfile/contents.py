"""What a Modelfile says, and the little that its reader and its writer must agree on."""

from dataclasses import dataclass, field
from typing import Any

from puna.types import Message

ROLES = ("system", "user", "assistant")
NO_BREAK_SPACES = "\u00a0\u2007\u202f"
# All that is invisible around a word, including what pasting from a web page brings along.
BLANKS = (
    " \t\v\f\x85\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2008\u2009\u200a"
    "\u200b\u2028\u2029\u205f\u2060\u3000\ufeff" + NO_BREAK_SPACES
)


@dataclass
class Modelfile:
    sources: list[str] = field(default_factory=list)  # FROM: the model, then any projector
    adapters: list[str] = field(default_factory=list)
    template: str | None = None
    system: str | None = None
    licenses: list[str] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    parameters: dict[str, Any] = field(default_factory=dict)
    renderer: str | None = None
    parser: str | None = None
    requires: str | None = None
    warnings: list[str] = field(default_factory=list, compare=False)
    # Where each "FROM", "TEMPLATE", "PARAMETER stop" and so on begins, for faults found later.
    lines: dict[str, list[int]] = field(default_factory=dict, compare=False)


def with_plain_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
