"""A model's own messages, in the JSON of Ollama's API, which is also that of their layer."""

from base64 import b64decode, b64encode
from typing import Any

from puna.types import Message, ToolCall

_TEXTS = ("thinking", "tool_name", "tool_call_id")


def message_to_json(message: Message) -> dict[str, Any]:
    optional = {key: getattr(message, key) for key in _TEXTS} | {
        "images": [b64encode(image).decode() for image in message.images],
        "tool_calls": [
            ({"id": call.id} if call.id else {})
            | {"function": {"index": call.index, "name": call.name, "arguments": call.arguments}}
            for call in message.tool_calls
        ],
    }
    entry = {"role": message.role, "content": message.content}
    return entry | {key: value for key, value in optional.items() if value}


def message_from_json(entry: dict[str, Any]) -> Message:
    thinking, tool_name, tool_call_id = (str(entry.get(key) or "") for key in _TEXTS)
    return Message(
        entry["role"].lower(),
        entry.get("content") or "",
        thinking,
        tuple(map(_call, entry.get("tool_calls") or ())),
        tool_name,
        tool_call_id,
        tuple(map(b64decode, entry.get("images") or ())),
    )


def _call(entry: dict[str, Any]) -> ToolCall:
    function = entry["function"]
    return ToolCall(
        str(function.get("name") or ""),
        dict(function.get("arguments") or {}),
        str(entry.get("id") or ""),
        int(function.get("index") or 0),
    )
