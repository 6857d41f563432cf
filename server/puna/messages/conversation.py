"""A conversation on its way to a template, and the text that comes back."""

from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any, Literal

ThinkLevel = Literal["low", "medium", "high", "max"]
# In a message's text, where its next image goes. Half a surrogate pair, which no request can hold.
IMAGE_PLACE = "\ud800"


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
    images: tuple[bytes, ...] = ()  # whole files, as the client sent them
    is_trusted: bool = False  # It is the Modelfile's own text, so its special tokens act.

    def __reduce__(self) -> tuple[object, ...]:
        """A long chat is pickled on the event loop, and a dataclass's own way is slow."""
        return Message, _values_of_message(self)


_values_of_message = attrgetter(*(field.name for field in fields(Message)))


@dataclass(frozen=True, slots=True)
class Conversation:
    """All that a template sees."""

    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...] = ()  # as the client sent them
    think: bool | str | None = None  # a switch, a level, or not said
    suffix: str = ""
    is_chat: bool = True  # false for a prompt to /api/generate


@dataclass(frozen=True, slots=True)
class PromptText:
    """A rendered prompt. A special token with `escape` inside it is a user's, and stays text."""

    text: str
    escape: str = ""

    def __str__(self) -> str:
        return self.text.replace(self.escape, "") if self.escape else self.text


@dataclass(frozen=True, slots=True)
class SpecialTokens:
    """What a template's user needs to know about a vocabulary."""

    bos: str
    eos: str
    control: dict[str, int]  # structure, which a user's text must never turn into
    added: dict[str, int]  # other tokens that match whole, such as <think>
    ending: frozenset[int]  # those that the model file says end a reply
