"""The words that every layer shares. Plain data, cheap to import and to pickle."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str = ""
    index: int = 0


@dataclass(frozen=True, slots=True)
class Message:
    role: str  # in lower case
    content: str = ""
    thinking: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_name: str = ""
    tool_call_id: str = ""


@dataclass(frozen=True, slots=True)
class Conversation:
    """All that a template sees."""

    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...] = ()  # as the client sent them
    think: bool | str | None = None  # a switch, a level, or not said
    suffix: str = ""


@dataclass(frozen=True, slots=True)
class Progress:
    """One line of a long job's report. `digest` names the item that the counts are about."""

    status: str
    digest: str | None = None
    total: int | None = None
    completed: int | None = None
