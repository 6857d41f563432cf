"""What OpenAI's and Anthropic's requests have in common."""

import json
import logging
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from dataclasses import replace
from functools import lru_cache
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from puna.api.events import Event
from puna.api.ollama.constraints import Limits
from puna.durations import parse_duration
from puna.errors import BadRequestError
from puna.options import PARAMETER_TYPES, Options
from puna.service.requests import Done, Request
from puna.types import Conversation, Delta, Grammar, Message

log = logging.getLogger(__name__)

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_LEVELS: dict[Effort | None, bool | str] = {"none": False, "minimal": "low", "xhigh": "high"}


def as_parts(value: object) -> object:
    """A string stands for one part of text."""
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


class Body(Limits):
    """Any of Ollama's options may stand beside the dialect's own fields, or in `options`."""

    model_config = ConfigDict(extra="allow")

    model: str = ""
    stream: bool = False
    options: dict[str, Any] = Field(default_factory=dict)
    keep_alive: Annotated[Any, BeforeValidator(parse_duration)] = None

    def refuse(self, **reasons: str) -> None:
        """A field that would change the result is refused, never ignored."""
        for name, reason in reasons.items():
            if (self.model_extra or {}).get(name) not in (None, False, "", []):
                raise BadRequestError(f"{name}: {reason}")

    def request_for(
        self, conversation: Conversation, shape: Grammar | None, **renamed: object
    ) -> Request:
        """`renamed` has the options for which the dialect has a name of its own."""
        limits, options = self.over(self.options)
        grammar = limits.to_grammar(None)
        if shape and grammar:
            raise BadRequestError(f"{shape.field} and {grammar.field}: give only one of them")
        extra = self.model_extra or {}
        beside = {key: value for key, value in extra.items() if key in PARAMETER_TYPES}
        Options.read(beside)  # so that a fault is named as the client wrote it
        inside = {key.lower(): value for key, value in options.items()}
        given = {key: value for key, value in (beside | renamed).items() if value not in (None, [])}
        # These clients never see a warning, and they shorten their history when told to.
        return Request(
            self.model,
            conversation,
            inside | given,
            self.keep_alive,
            truncate=False,
            stream=self.stream,
            grammar=shape or grammar,
            thinking_budget=limits.most_thinking,
        )


def think_for(effort: Effort | None) -> bool | str | None:
    return _LEVELS.get(effort, effort)


def schema_grammar(schema: dict[str, Any], field: str) -> Grammar:
    return Grammar("json", json.dumps(schema, ensure_ascii=False), field)


def joined(role: str, parts: Iterable[str | bytes]) -> Message:
    """One message from its texts and images. A reply's parts are pieces of one text."""
    parts = list(parts)
    texts = [part for part in parts if isinstance(part, str) and part]
    images = tuple(part for part in parts if isinstance(part, bytes))
    return Message(role, ("" if role == "assistant" else "\n\n").join(texts), images=images)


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


def function_tool(name: str, description: str, schema: dict[str, Any] | None) -> dict[str, Any]:
    parameters = schema or {"type": "object", "properties": {}}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def leave_out_built_in_tools(kinds: list[str], *, has_others: bool) -> None:
    """Agents offer their vendor's tools among their own, and work without them."""
    if not kinds:
        return
    listed = ", ".join(sorted({repr(kind[:64]) for kind in kinds})[:16])
    if not has_others:
        raise BadRequestError(f"tools: Puna has no built-in tools, such as {listed}")
    _log_left_out(listed)


@lru_cache(maxsize=16)  # as they come again at every turn
def _log_left_out(listed: str) -> None:
    log.warning("Puna has no built-in tools, so these are not offered to the model: %s", listed)


async def without_reply(events: AsyncGenerator[Event]) -> AsyncGenerator[Event]:
    """For a limit of no tokens. The engine has been asked for one, which is its least."""
    async with aclosing(events):
        async for event in events:
            if isinstance(event, Done):
                usage = event.usage and replace(event.usage, eval_count=0)
                yield replace(event, reason="length", usage=usage)
            elif not isinstance(event, Delta):
                yield event
