"""Checks a finished reply against its format's schema, and each call against its tool's."""

import json
from dataclasses import dataclass, field

from puna.chat.output.schema_check import needs_check
from puna.chat.output.tool_schemas import ToolSchema
from puna.errors import PunaError
from puna.messages.conversation import ToolCall
from puna.messages.generate import Delta, Grammar
from puna.service.inference.templating import Templating


@dataclass(slots=True)
class ReplyCheck:
    _templating: Templating
    _answer: Grammar | None
    _tools: dict[str, ToolSchema]
    _texts: list[str] = field(default_factory=list)
    _calls: list[ToolCall] = field(default_factory=list)

    def __post_init__(self) -> None:
        answer = self._answer
        if answer and not (answer.syntax == "json" and needs_check(answer.source)):
            self._answer = None

    def note(self, part: Delta) -> Delta:
        if self._answer:
            self._texts.append(part.text)
        self._calls += part.tool_calls
        return part

    async def finish(self, *, is_cut: bool) -> list[str]:
        """Return warnings. A call is delivered whatever its fault, as the agent can answer it."""
        if self._answer and not (self._calls or is_cut):
            name, schema = self._answer.field, self._answer.source
            fault = await self._templating.find_fault(schema, "".join(self._texts))
            if fault:
                raise PunaError(f"{name}: the reply breaks the schema's {fault}")
            return [f"The reply could not be checked against the whole {name}."] * (fault is None)
        return list(dict.fromkeys(filter(None, [await self._warning(c) for c in self._calls])))

    async def _warning(self, call: ToolCall) -> str:
        if not (tool := self._tools.get(call.name)):
            return "The model called a tool that was not offered."
        texts = json.dumps(tool.parameters), json.dumps(call.arguments)
        if (fault := await self._templating.find_fault(*texts)) is None:
            return f"A call to {call.name!r} could not be checked against its schema."
        return fault and f"A call to {call.name!r} was delivered, but breaks its schema's {fault}."
