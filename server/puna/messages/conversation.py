"""A conversation on its way to a template, and the text that comes back."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any

# These are in rising order. Every model that thinks takes them, and some have names of their own.
THINK_LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max", "ultra")
# This marks the place of an image in a message's text. It is half of a surrogate pair, which no
# request can contain.
IMAGE_PLACE = "\ud800"


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str = ""
    index: int = 0


@dataclass(frozen=True, slots=True)
class Message:
    role: str  # It is in lower case.
    content: str = ""
    thinking: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_name: str = ""
    tool_call_id: str = ""
    images: tuple[bytes, ...] = ()  # These are whole files, as the client sent them.
    is_trusted: bool = False  # Special tokens act only in the Modelfile's own messages.

    def __reduce__(self) -> tuple[object, ...]:
        """A long chat is pickled on the event loop, and a dataclass's own pickling is slow."""
        return Message, _values_of_message(self)


_values_of_message = attrgetter(*(each.name for each in fields(Message)))


def question_index(roles: Sequence[str]) -> int | None:
    """Return the index of the user's last message, unless the chat has gone on to a tool since."""
    later = ((index, roles[index]) for index in reversed(range(len(roles))))
    index, role = next((each for each in later if each[1] in ("user", "tool")), (None, ""))
    return index if role == "user" else None


@dataclass(frozen=True, slots=True)
class Conversation:
    """Everything that a template sees."""

    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...] = ()
    think: bool | str | None = None  # None means that the request did not say.
    suffix: str = ""
    is_chat: bool = True  # It is False for a prompt to /api/generate.
    switches: dict[str, Any] = field(default_factory=dict)  # The template's own variables.


@dataclass(frozen=True, slots=True)
class PromptText:
    """A rendered prompt. A special token that a user typed has `escape` in it, and stays text."""

    text: str
    escape: str = ""

    def __str__(self) -> str:
        return self.text.replace(self.escape, "") if self.escape else self.text


@dataclass(frozen=True, slots=True)
class SpecialTokens:
    """What the front needs to know about a vocabulary in order to use a template."""

    bos: str
    eos: str
    control: dict[str, int]  # A user's text must never turn into one of these.
    added: dict[str, int]  # These other tokens match whole too, as <think> does.
    ending: frozenset[int]  # The model file says that these end a reply.
