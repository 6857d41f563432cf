"""Builds one grammar for a whole reply: free thinking, and then calls or a constrained answer."""

import json
import re

from puna.chat.output.expected import ExpectedOutput
from puna.chat.output.patterns import ARGUMENTS, ID, INDEX, KEY, NAME, PLACEHOLDER, padding
from puna.chat.output.reply_format import CallSyntax, Envelope, KeyValuePairs, ValueStyle
from puna.chat.output.tool_schemas import ANNOTATIONS, Schema, ToolSchema
from puna.messages.generate import Grammar

_SPACE = r"/[ \n]{1,4}/?"
_PLACEHOLDER_REGEXES = {ID: "/[a-zA-Z0-9]{9}/", INDEX: "/[0-9]{1,3}/"}
_POINTER = re.compile(r'"\$ref": "#(?=[/"])')


def reply_grammar(expected: ExpectedOutput, answer: Grammar | None) -> Grammar:
    """Allow `answer` if there is one, and calls to the expected tools if there are any."""
    form = expected.format
    thinking = form.thinking if expected.may_think or expected.is_thinking else None
    calls = form.calls if expected.tools else None
    if answer and calls and (joined := _answer_or_bare_call(answer, calls, expected.tools)):
        answer, calls = joined, None
    if answer and not (calls or thinking or form.openers):
        return answer
    writer = _Writer(expected)
    # `fresh` has the ways to start a reply, and `later` the ways to go on after thinking.
    fresh, later = [], []
    if answer:
        # The closer is optional, since models end their turn without it as well.
        closer = f"{_text(form.text_closer)}?" if form.openers and form.text_closer else ""
        body = f"{writer.part(answer)} {closer}"
        opener = form.text_opener if form.text_opener.strip() else ""
        fresh.append(f"{_padded(opener)} {body}")
        later.append(f"{_text(form.text_opener_after_thinking.lstrip())} {body}")
    if calls:
        space = padding(calls.prefix)
        fresh.append(f"{_text(space) + '?' if space else ''} {writer.calls(calls, calls.prefix)}")
        later.append(writer.calls(calls, calls.prefix_after_thinking))
    starts = [] if expected.is_thinking else fresh
    if thinking:
        opener = "" if expected.is_thinking else _padded(thinking.padding + thinking.opener)
        thought = writer.text_through(thinking.closer.strip())
        starts = [*starts, f"{opener} {thought} {_SPACE} {writer.rule(*later)}"]
    source = "\n".join([f"start: {' | '.join(starts)}", *writer.rules.values()])
    field = "tools"
    if answer:
        field = f"{answer.field} or tools" if calls else answer.field
    parts = tuple((name, part) for part, name in writer.parts.items())
    return Grammar("lark", source, field, parts)


def _answer_or_bare_call(
    answer: Grammar, calls: CallSyntax, tools: dict[str, ToolSchema]
) -> Grammar | None:
    """Merge both into one schema, as llguidance cannot lex two that start with a brace."""
    envelope = calls.layout
    is_bare = calls.prefix.strip() == ARGUMENTS and answer.syntax == "json"
    if not (is_bare and isinstance(envelope, Envelope)):
        return None
    own = {"answer": json.loads(answer.source)}
    choices: list[Schema | str] = ["answer"]
    for index, tool in enumerate(tools.values()):
        own[f"tool{index}"] = _object_schema(tool.parameters)
        arguments = _reference(f"tool{index}")
        members: Schema = {tool.name: arguments}
        if envelope.name_key:
            members = {envelope.name_key: {"const": tool.name}, envelope.arguments_key: arguments}
        choices.append({"type": "object", "properties": members, "required": list(members)})
    return Grammar("json", json.dumps(_any_of(own, choices)), f"{answer.field} or tools")


class _Writer:
    """Collects rules in llguidance's Lark. Each method returns an expression that uses them."""

    def __init__(self, expected: ExpectedOutput) -> None:
        self.rules: dict[str, str] = {}
        self.parts: dict[Grammar, str] = {}
        self._names: dict[str, str] = {}
        self._expected = expected

    def part(self, grammar: Grammar) -> str:
        return "@" + self.parts.setdefault(grammar, f"part_{len(self.parts)}")

    def rule(self, *choices: str, attribute: str = "") -> str:
        body = " | ".join(choice.strip() or '""' for choice in choices)
        name = self._names.setdefault(attribute + body, f"rule_{len(self._names)}")
        self.rules[name] = f"{name}{attribute}: {body}"
        return name

    def text_through(self, closer: str) -> str:
        return self.rule(f"/(?s:.*)/ {_text(closer)}", attribute="[lazy]")

    def calls(self, syntax: CallSyntax, prefix: str) -> str:
        more = ""
        if syntax.next is not None and self._expected.is_parallel:
            more = self._call(syntax, syntax.next) + "*"
        return f"{self._call(syntax, prefix.lstrip())} {more} {self._filled(syntax.ending)}"

    def _call(self, syntax: CallSyntax, prefix: str) -> str:
        layout = syntax.layout
        if isinstance(layout, Envelope):
            prefix = prefix.replace(ARGUMENTS, layout.pattern)
        pattern = prefix + (ARGUMENTS if isinstance(layout, KeyValuePairs) else "") + syntax.tail
        choices = []
        for tool in self._expected.tools.values():
            if isinstance(layout, KeyValuePairs):
                arguments = self.rule(
                    *(self._pairs(layout, tool, each) for each in tool.variants())
                )
            else:
                arguments = self._json(_in_either_order(_object_schema(tool.parameters)))
            is_quoted = isinstance(layout, Envelope)
            name = json.dumps(tool.name, ensure_ascii=False)[1:-1] if is_quoted else tool.name
            choices.append(self._filled(pattern, name, arguments))
        return self.rule(*choices)

    def _filled(self, pattern: str, name: str = "", arguments: str = "") -> str:
        expressions = _PLACEHOLDER_REGEXES | {ARGUMENTS: arguments}
        pieces = PLACEHOLDER.split(pattern.replace(NAME, PLACEHOLDER.sub("", name)))
        return " ".join(expressions.get(piece) or _text(piece) for piece in pieces)

    def _json(self, schema: object) -> str:
        return self.part(Grammar("json", json.dumps(schema), "tools"))

    def _pairs(self, pairs: KeyValuePairs, tool: ToolSchema, variant: Schema) -> str:
        """Allow the orders that models use: the schema's, required keys first, or sorted."""
        required, schemas = tool.required_by(variant), tool.properties_of(variant)
        schemas |= {key: {} for key in sorted(required) if key not in schemas}
        written = {
            key: self.rule(*self._pair(pairs, tool, key, schema))
            for key, schema in schemas.items()
            if schema is not False
        }

        def in_order(keys: list[str]) -> str:
            # These rules match the remaining keys, when no pair or some pair has been written.
            from_start = from_pair = self.rule("")
            for key in reversed(keys):
                present = f"{written[key]} {from_pair}"
                first, later = [present], [f"{_text(pairs.separator)} {present}"]
                if key not in required:
                    first, later = [*first, from_start], [*later, from_pair]
                from_start, from_pair = self.rule(*first), self.rule(*later)
            return from_start

        required_first = sorted(written, key=lambda key: key not in required)
        orders = (list(written), required_first, sorted(written))
        return self.rule(*dict.fromkeys(map(in_order, orders)))

    def _pair(self, pairs: KeyValuePairs, tool: ToolSchema, key: str, schema: object) -> list[str]:
        """Return the expressions for all the ways to write one property."""

        def around(style: ValueStyle) -> tuple[str, str]:
            return (pairs.key + style.before).replace(KEY, key), style.after.replace(KEY, key)

        string, number = pairs.style_of("string"), pairs.style_of("number")
        types, listed = tool.types(schema), tool.bare_strings(schema)
        if listed is None or string.quote or not string.after.strip():
            json_type = min(types - {"null"}, default="object")
            is_literal = string.quote or not number.after.strip()
            before, after = around(number if is_literal else pairs.style_of(json_type))
            values = [self._json(_property_schema(tool, schema))]
            if types == {"boolean"} and tool.has_only(schema, "type"):
                values += [_text("True"), _text("False")]  # Many templates print Python's spelling.
            return [f"{_text(before)} {value} {_text(after)}" for value in values]
        before, after = around(string)
        choices = [_text(before + value + after) for value in listed]
        if not listed:
            choices = [f"{_text(before)} {self.text_through(after.strip())}"]
        if "null" in types and not any("enum" in each for each in tool.subschemas(schema)):
            choices.append(_text("null".join(around(number))))
        return choices


def _object_schema(parameters: Schema) -> Schema:
    if parameters.keys() - ANNOTATIONS <= {"type", "required"} and not parameters.get("required"):
        return {"type": "object", "properties": {}, "additionalProperties": False}
    return parameters | {"type": "object"}


def _in_either_order(schema: Schema) -> Schema:
    """Also allow the required keys first, since a grammar cannot go back to a skipped key."""
    properties, required = schema.get("properties"), schema.get("required")
    if not (isinstance(properties, dict) and isinstance(required, list)):
        return schema
    keys = sorted(properties, key=lambda key: key not in required)
    if keys == list(properties):
        return schema
    reordered = schema | {"properties": {key: properties[key] for key in keys}}
    return _any_of({"listed": schema, "reordered": reordered}, ["listed", "reordered"])


def _any_of(named: dict[str, Schema], choices: list[Schema | str]) -> Schema:
    """Build a union. A choice is a key of `named`, or a schema that may refer to one."""
    branches = [_reference(each) if isinstance(each, str) else each for each in choices]
    return {
        "anyOf": branches,
        "$defs": {name: _rebased(each, name) for name, each in named.items()},
    }


def _reference(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


def _property_schema(tool: ToolSchema, schema: object) -> object:
    """Make a property's schema stand alone, with the tool's whole schema if it has references."""
    if not isinstance(schema, dict):
        return {}
    if '"$ref"' not in json.dumps(schema):
        return schema
    whole = _rebased(tool.parameters, "parameters")
    return _rebased(schema, "parameters") | {"$defs": {"parameters": whole}}


def _rebased(schema: Schema, name: str) -> Schema:
    """Rewrite a schema's references for a root that has moved to `$defs/<name>`."""
    inner = {key: value for key, value in schema.items() if key not in ("$id", "$schema")}
    rebased: Schema = json.loads(_POINTER.sub(rf"\g<0>/$defs/{name}", json.dumps(inner)))
    return rebased


def _padded(pattern: str) -> str:
    space = padding(pattern)
    return f"{_text(space)}? {_text(pattern.lstrip())}" if space else _text(pattern)


def _text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""
