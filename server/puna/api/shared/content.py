"""Messages' parts, images and tools, as several APIs send them."""

import binascii
import json
import logging
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from typing import Annotated, Any

from pydantic import BeforeValidator

from puna.api.http.json_decode import parse_json
from puna.errors import BadRequestError
from puna.messages.conversation import IMAGE_PLACE, Message, question_index
from puna.service.inference.request import ToolChoice

log = logging.getLogger(__name__)

_DATA_URL = re.compile(r"data:[^,]{0,256};base64,", re.IGNORECASE)
_OTHER_URL = re.compile(r"[a-z][a-z0-9+.-]{0,31}:", re.IGNORECASE)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_HISTORY_ROLES = ("user", "assistant", "tool")

Parts = list[str | bytes]


def short_list(names: Iterable[str]) -> str:
    """List names for a message, within a bound however many and long they are."""
    return ", ".join(sorted({repr(name[:64]) for name in names})[:16])


@lru_cache(maxsize=64)  # An agent repeats the cause at every turn of its chat.
def warn_once(warning: str) -> None:
    log.warning("%s", warning)


def decode_images(texts: list[str], field: str) -> tuple[bytes, ...]:
    return tuple(decode_image(text, f"{field}[{index}]") for index, text in enumerate(texts))


def decode_image(text: str, field: str) -> bytes:
    """Return the image file. Line breaks, the URL-safe alphabet and missing padding all pass."""
    if header := _DATA_URL.match(text):
        text = text[header.end() :]
    elif _OTHER_URL.match(text):
        raise BadRequestError(f"{field}: Puna fetches no URL; send the image itself, in base64")
    digits = text.encode(errors="replace").translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        data = binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except binascii.Error:
        raise BadRequestError(f"{field}: the image is not valid base64") from None
    if not data:
        raise BadRequestError(f"{field}: the image is empty")
    return data


def as_parts(value: object) -> object:
    """Accept a string as one text part, and a lone part as a list of one."""
    if isinstance(value, str):
        return [{"type": "text", "text": value}]
    return [value] if isinstance(value, dict) and "type" in value else value


def _arguments(value: object) -> object:
    """A client keeps a call that was cut short in its history, and the model should see it too."""
    text = value if isinstance(value, str) else None
    if text is not None:
        with suppress(BadRequestError):
            value = parse_json(text.encode()) if text.strip() not in ("", "null") else {}
    if isinstance(value, dict):
        return value
    warn_once("An earlier call's arguments are no JSON object, so the model sees them as text")
    return {"malformed_arguments": json.dumps(value, ensure_ascii=False) if text is None else text}


Arguments = Annotated[dict[str, Any], BeforeValidator(_arguments)]


def read_or_leave_out(read: Callable[[], Parts], *, is_history: bool) -> Parts:
    """A part that stays in an agent's history is not refused, as every later turn would be too."""
    try:
        return read()
    except BadRequestError:
        if not is_history:
            raise
    warn_once("A file or an image in a chat's history cannot be read, so it is left out")
    return ["[A document or an image that cannot be read here was left out.]"]


def history_flags(roles: list[str]) -> list[bool]:
    """Return whether each message is history, as against an instruction or the question."""
    question = question_index(roles)
    return [role in _HISTORY_ROLES and index != question for index, role in enumerate(roles)]


def message_from_parts(role: str, parts: Iterable[str | bytes]) -> Message:
    """Join texts and images in order. An assistant's parts are pieces of one unbroken text."""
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
    """Clients give a tool result only its call's id, but templates want the tool's name."""
    names: dict[str, str] = {}
    named = []
    for message in messages:
        names.update((call.id, call.name) for call in message.tool_calls)
        if message.role == "tool" and not message.tool_name:
            message = replace(message, tool_name=names.get(message.tool_call_id, ""))
        named.append(message)
    return tuple(named)


def function_tool(name: str, description: str, schema: dict[str, Any] | None) -> dict[str, Any]:
    parameters = schema or {"type": "object", "properties": {}}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def leave_out_built_in_tools(kinds: list[str], *, has_others: bool) -> None:
    """Agents offer their vendor's tools among their own, and work without them."""
    if not kinds:
        return
    listed = short_list(kinds)
    if not has_others:
        raise BadRequestError(f"tools: Puna has no built-in tools, such as {listed}")
    warn_once(f"Puna has no built-in tools, so these are not offered to the model: {listed}")


def report_strictness(choice: ToolChoice, *, is_strict: bool) -> None:
    """Frameworks mark every tool as strict, so a refusal would lock them out."""
    if is_strict and choice.mode == "auto":
        warn_once(
            "a tool is strict, but its arguments are bound to its schema only when tool_choice "
            "forces a call"
        )
