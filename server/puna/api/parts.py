"""From the parts of OpenAI's and Anthropic's messages to the one text that a template takes."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby

from puna.types import IMAGE_PLACE, Message


def as_parts(value: object) -> object:
    """A string stands for one part of text, and one part for a list of one."""
    if isinstance(value, str):
        return [{"type": "text", "text": value}]
    return [value] if isinstance(value, dict) and "type" in value else value


def message_from_parts(role: str, parts: Iterable[str | bytes]) -> Message:
    """One message from its texts and images, in order. A reply's parts are pieces of one text."""
    separator = "" if role == "assistant" else "\n\n"
    content, images = "", list[bytes]()
    for _, neighbours in groupby(filter(None, parts), type):
        run = list(neighbours)
        files = [part for part in run if isinstance(part, bytes)]
        content += separator.join(part for part in run if isinstance(part, str))
        content += IMAGE_PLACE * len(files)
        images += files
    return Message(role, content, images=tuple(images))


def with_tool_names(messages: Iterable[Message]) -> tuple[Message, ...]:
    """A result has only the id of its call, and templates want the tool's name."""
    names: dict[str, str] = {}
    named = []
    for message in messages:
        names.update((call.id, call.name) for call in message.tool_calls)
        if message.role == "tool" and not message.tool_name:
            message = replace(message, tool_name=names.get(message.tool_call_id, ""))
        named.append(message)
    return tuple(named)
