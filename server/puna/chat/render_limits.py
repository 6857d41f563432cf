"""How much work a template may do on a conversation before it counts as a runaway.

Steps are the main limit, because their count is the same on any machine, however busy. The time
limit catches what steps cannot, such as one endless call of a filter. Both grow with the square of
a chat's length, because real templates look back over the whole chat from each message.
"""

import json
from dataclasses import dataclass
from typing import Self

from puna.errors import TemplateError
from puna.messages.conversation import Conversation

MIN_STEPS = 2_000_000
MIN_SECONDS = 1.5  # Real templates take milliseconds for a short chat.
_MAX_QUADRATIC_SECONDS = 60


class RunawayError(TemplateError):
    """The template used up its steps, and would do so again on the same conversation."""

    def __init__(self, message: str = "the template was cut off, as it may loop for ever") -> None:
        super().__init__(message)


class OverrunError(TemplateError):
    """The template ran out of time or memory, perhaps only because the machine was busy."""


@dataclass(frozen=True, slots=True)
class RenderLimits:
    steps: int  # A step is an iteration of a Jinja loop, or a statement in Go.
    seconds: float  # This is processor time.

    @classmethod
    def of(cls, conversation: Conversation) -> Self:
        messages, tools = conversation.messages, conversation.tools
        calls = [call.arguments for message in messages for call in message.tool_calls]
        items = len(messages) + len(calls) + len(tools)
        given = [tools, calls, conversation.switches]
        data = len(json.dumps(given)) if any(given) else 0
        text = sum(len(message.content) + len(message.thinking) for message in messages)
        quadratic_seconds = min(items**2 / 100_000, _MAX_QUADRATIC_SECONDS)
        return cls(
            MIN_STEPS + 16 * (items**2 + data + text),
            MIN_SECONDS + quadratic_seconds + items / 500 + data / 50_000 + text / 1e6,
        )
