"""What a renderer's template is given: the conversation as Ollama's own renderers see it."""

import json
import re
from typing import Any

from puna.chat.go.data import map_entries, tools_value
from puna.chat.go.values import to_json
from puna.messages.conversation import Conversation, Message

# These are the markers that `PromptImages` puts before a text. Ollama adds a space after them.
_LEADING_IMAGES = re.compile(r"\A((?:\[\d{20,}-\d+\])++)(\s*+)(?=\S)")
_GO_ESCAPES = {ord(each): f"\\u{ord(each):04x}" for each in "<>&\u2028\u2029"}


def renderer_variables(conversation: Conversation) -> dict[str, Any]:
    """`enable_thinking` is true unless the request turns it off, as in Ollama."""
    messages, think = conversation.messages, conversation.think
    last_question = max((i for i, each in enumerate(messages) if each.role == "user"), default=-1)
    return {
        "messages": [_message(each, i > last_question) for i, each in enumerate(messages)],
        "tools": list(map(_tool, conversation.tools)),
        "enable_thinking": think is not False,
        "reasoning_effort": think if isinstance(think, str) else "",
    }


def go_json(
    value: object,
    *,
    spaced: bool = False,
    indent: int | None = None,
    sort_keys: bool = False,
    escapes_html: bool = True,
) -> str:
    """This is the filter `json`. Its defaults are those of Go's encoder."""
    separators = None if spaced or indent else (",", ":")
    text = json.dumps(
        value, ensure_ascii=False, indent=indent, separators=separators, sort_keys=sort_keys
    )
    return text.translate(_GO_ESCAPES) if escapes_html else text


def _message(message: Message, follows_last_question: bool) -> dict[str, Any]:
    calls = [
        {"id": call.id, "name": call.name, "arguments": _arguments(call.arguments)}
        for call in message.tool_calls
    ]
    return {
        "role": message.role,
        "content": _LEADING_IMAGES.sub(lambda found: found[1] + (found[2] or " "), message.content),
        "trimmed_content": _LEADING_IMAGES.sub(r"\1 ", message.content.strip()),
        "thinking": message.thinking,
        "tool_calls": calls,
        "tool_name": message.tool_name,
        "tool_call_id": message.tool_call_id,
        "follows_last_question": follows_last_question,
    }


def _arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Go keeps the order of the arguments, sorts the keys inside them, and writes 2.0 as 2."""
    return {key: json.loads(to_json(value)) for key, value in map_entries(arguments).items()}


def _tool(tool: dict[str, Any]) -> Any:
    """Return the tool as a Go template would print it, but with its properties in their order."""
    shown = json.loads(to_json(tools_value([tool])))[0]
    function = shown["function"]
    if not function["description"]:
        del function["description"]
    properties = function["parameters"]["properties"]
    if isinstance(properties, dict):
        given = map_entries(dict.fromkeys(tool["function"]["parameters"]["properties"]))
        function["parameters"]["properties"] = {name: properties[name] for name in given}
    return shown
