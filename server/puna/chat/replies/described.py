"""Tools for a model whose template has no place for them: they are told of in plain messages."""

import json
from dataclasses import replace

from puna.types import Conversation, Message

_INSTRUCTION = (
    "You can call these tools:\n{tools}\n\n"
    'To call one, reply with only a JSON object: {{"name": <its name>, "arguments": <an object>}}'
)


def with_tools_described(conversation: Conversation, *, takes_system: bool) -> Conversation:
    tools = "\n".join(_json(tool.get("function", tool)) for tool in conversation.tools)
    instruction = _INSTRUCTION.format(tools=tools)
    messages = list(conversation.messages)
    role = "system" if takes_system else "user"
    places = [index for index, message in enumerate(messages) if message.role == role]
    if places:
        place = places[0 if takes_system else -1]
        content = f"{messages[place].content}\n\n{instruction}"
        messages[place] = replace(messages[place], content=content)
    else:
        messages.insert(0, Message(role, instruction))
    plain = (calls_as_text(result_as_text(message)) for message in messages)
    return replace(conversation, messages=tuple(plain), tools=())


def result_as_text(message: Message) -> Message:
    if message.role != "tool":
        return message
    content = f"Result of {message.tool_name or 'the call'}:\n{message.content}"
    return Message("user", content, images=message.images)


def calls_as_text(message: Message) -> Message:
    calls = (_json({"name": call.name, "arguments": call.arguments}) for call in message.tool_calls)
    content = "\n".join(filter(None, (message.content, *calls)))
    return replace(message, content=content, tool_calls=())


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
