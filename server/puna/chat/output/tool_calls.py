"""Reads one tool call, from the end of its prefix."""

import re
from dataclasses import dataclass
from typing import Any

from puna.chat.output.cursor import Cursor, MismatchError, Parsing
from puna.chat.output.expected import ExpectedOutput
from puna.chat.output.literals import LiteralReader, read_literal
from puna.chat.output.pairs import PairReader
from puna.chat.output.patterns import is_distinct, matcher, through_first_marker
from puna.chat.output.reply_format import CallSyntax, Envelope, KeyValuePairs
from puna.chat.output.tool_schemas import ToolSchema
from puna.messages.conversation import ToolCall

_ARGUMENTS_KEYS = ("arguments", "parameters", "args")
_USUAL_KEYS = frozenset({"name", "id", "type", "function", *_ARGUMENTS_KEYS})
_TOOL_NAME = re.compile(r"[^\W\d][\w.:/-]{0,127}")


@dataclass(frozen=True, slots=True)
class CallReader:
    """Raises MismatchError where the text stops being a call."""

    cursor: Cursor
    syntax: CallSyntax
    expected: ExpectedOutput
    is_marked: bool  # The prefix is unlikely to occur in prose.
    is_tentative: bool = False  # The call counts only if no prose follows it.
    takes_other_tools: bool = False

    def takes(self, name: object) -> bool:
        if not isinstance(name, str):
            return False
        is_other = self.takes_other_tools and name not in self.expected.format.header_words
        return name in self.expected.tools or bool(is_other and _TOOL_NAME.fullmatch(name))

    def read(self, name: str, call_id: str) -> Parsing[ToolCall]:
        layout, expected = self.syntax.layout, self.expected
        if isinstance(layout, KeyValuePairs):
            reader = PairReader(
                self.cursor,
                self.syntax,
                self._tool(name),
                expected.tools,
                is_constrained=expected.is_constrained,
            )
            return ToolCall(name, (yield from reader.read(is_tentative=self.is_tentative)), call_id)
        literals = LiteralReader(self.cursor, is_constrained=expected.is_constrained)
        if layout:
            fields = yield from self._read_envelope(layout, literals)
            name, arguments = self._unwrap(layout, fields, name)
            call_id = str(fields.get("id", call_id))
        else:
            arguments = yield from literals.value()
        if isinstance(arguments, str):  # OpenAI's API has the arguments as JSON in a string.
            arguments = read_literal(arguments or "{}")
        if isinstance(arguments, list) and len(arguments) == 1:
            arguments = arguments[0]
        if not isinstance(arguments, dict):
            raise MismatchError
        tool = self._tool(name)
        schemas = tool.properties
        typed = {key: tool.coerce(schemas.get(key), value) for key, value in arguments.items()}
        return ToolCall(name, typed, call_id)

    def _tool(self, name: str) -> ToolSchema:
        return self.expected.tools.get(name) or ToolSchema(name, {})

    def _read_envelope(
        self, envelope: Envelope, literals: LiteralReader
    ) -> Parsing[dict[str, Any]]:
        """Fail as early as possible, so that JSON which is not a call is not held back."""
        fields, closer = {}, through_first_marker(self.syntax.tail)
        self.cursor.advance(1)
        while (key := (yield from literals.next_key())) is not None:
            is_known = key in _USUAL_KEYS or key in envelope.keys or key in self.expected.tools
            if not (self.is_marked or is_known):
                raise MismatchError
            fields[key] = value = yield from literals.value()
            if key == envelope.name_key and isinstance(value, str) and not self.takes(value):
                raise MismatchError
            # Models lose count of their braces, and go from the arguments to the closing marker.
            may_end = isinstance(value, dict) and is_distinct(closer)
            if may_end and (yield from self.cursor.peek(matcher(closer))):
                break
            yield from literals.skip_comma("}")
        return fields

    def _unwrap(self, envelope: Envelope, fields: dict[str, Any], name: str) -> tuple[str, Any]:
        if not envelope.name_key:
            named = fields.keys() & self.expected.tools.keys()
            if len(named := named or {*filter(self.takes, fields.keys() - _USUAL_KEYS)}) == 1:
                name = named.pop()
                return name, fields[name]
        nested = (each for each in fields.values() if isinstance(each, dict))
        for holder in (fields, *nested):
            found = holder.get(envelope.name_key) or holder.get("name") or name
            if self.takes(found):
                keys = (envelope.arguments_key, *_ARGUMENTS_KEYS)
                if key := next((key for key in keys if key in holder), None):
                    return found, {} if holder[key] is None else holder[key]
                # Unless it is marked, an object with only a name is as likely to be an answer.
                is_meant = self.is_marked or (
                    found in self.expected.tools and not self.is_tentative
                )
                # Any other keys would be misplaced arguments, which must not be lost silently.
                if is_meant and holder.keys() <= _USUAL_KEYS | envelope.keys:
                    return found, {}
        raise MismatchError
