"""Gives the arguments that a model wrote as text or as XML the types of its tool's JSON Schema,
which may have any shape.
"""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from puna.chat.output.cursor import MismatchError
from puna.chat.output.literals import read_literal

Schema = dict[str, Any]

ANNOTATIONS = frozenset({
    "title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly",
    "$comment", "$schema", "$id", "$defs", "definitions",
})  # fmt: skip
_KINDS = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
    type(None): "null",
}
_COMBINERS = ("anyOf", "oneOf", "allOf")

_TAG = re.compile(r"<(/?)([\w.:$@-]{1,128})>")
_DEEPEST = 64


@dataclass(frozen=True, slots=True)
class ToolSchema:
    name: str
    parameters: Schema

    @property
    def properties(self) -> dict[str, Any]:
        return self.properties_of(self.parameters)

    def properties_of(self, schema: object) -> dict[str, Any]:
        parts = self.parts(schema)
        return {k: v for part in parts for k, v in _mapping(part.get("properties")).items()}

    def parts(self, schema: object) -> Iterator[Schema]:
        """A schema, and each one that it refers to or combines, once."""
        waiting, seen = [schema], set()
        while waiting:
            part = waiting.pop()
            if isinstance(part, dict) and id(part) not in seen:
                seen.add(id(part))
                yield part
                waiting.append(self._target(part.get("$ref")))
                waiting += [each for key in _COMBINERS for each in _items(part.get(key))]

    def kinds(self, schema: object) -> set[str]:
        """The types that a schema names. None means that it does not say."""
        kinds: set[str] = set()
        for part in self.parts(schema):
            named = part.get("type")
            kinds.update(each for each in _items(named) or [named] if isinstance(each, str))
            kinds.update(_KINDS[type(value)] for value in _listed_values(part))
        return kinds | {"integer"} if "number" in kinds else kinds

    def bare_strings(self, schema: object) -> list[str] | None:
        """For a string, or null, that a grammar can bind without quotes: its values, if listed.

        None for any other schema, whose values are then written as JSON.
        """
        is_simple = self.has_only(schema, "type", "enum", "const", "$ref", "anyOf")
        if self.kinds(schema) - {"null"} != {"string"} or not is_simple:
            return None
        listed = (each for part in self.parts(schema) for each in _listed_values(part))
        return [each for each in listed if isinstance(each, str)]

    def has_only(self, schema: object, *keywords: str) -> bool:
        return all(part.keys() <= ANNOTATIONS | {*keywords} for part in self.parts(schema))

    def from_text(self, schema: object, text: str) -> Any:
        """A value that was written with no sign of its type."""
        kinds = self.kinds(schema)
        if kinds == {"string"}:
            return text
        try:
            value = read_literal(text)
        except MismatchError:
            return text
        if "string" in kinds or not kinds:
            is_meant = not isinstance(value, str) and (not kinds or _KINDS[type(value)] in kinds)
            return value if is_meant else text
        return self.typed(schema, value)

    def typed(self, schema: object, value: Any) -> Any:
        """The value in a type that the schema allows, if it only differs in how it was written."""
        kinds = self.kinds(schema)
        if not kinds or value is None or _KINDS[type(value)] in kinds:
            return value
        if isinstance(value, float) and value.is_integer() and "integer" in kinds:
            return int(value)
        if not isinstance(value, str):
            return json.dumps(value, ensure_ascii=False) if "string" in kinds else value
        try:
            inner = read_literal(value)
        except MismatchError:
            return value
        return inner if _KINDS[type(inner)] in kinds else value

    def _target(self, reference: object) -> object:
        if not isinstance(reference, str) or not reference.startswith("#"):
            return None
        target: object = self.parameters
        for step in reference.split("/")[1:]:
            target = _mapping(target).get(step.replace("~1", "/").replace("~0", "~"))
        return target


def tools_by_name(tools: Iterable[dict[str, Any]]) -> dict[str, ToolSchema]:
    functions = (_mapping(tool.get("function")) or tool for tool in tools)
    return {
        name: ToolSchema(name, _mapping(function.get("parameters")))
        for function in functions
        if isinstance(name := function.get("name"), str) and name
    }


def _listed_values(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else _items(schema.get("enum"))


def _items(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


@dataclass(slots=True)
class _Element:
    name: str
    start: int
    text: str = ""
    children: list["_Element"] = field(default_factory=list)


def read_elements(text: str, tool: ToolSchema, schema: object) -> Any:
    """Raises MismatchError unless `text` is a row of elements, which may be empty."""
    first = _TAG.search(text)
    # Some templates put a prefix before every tag.
    prefix = text[: first.start()].strip() if first else text.strip()
    if prefix and text.count(prefix + "<") < 2:
        raise MismatchError
    text = text.replace(prefix + "<", "<")
    path = [_Element("", 0)]
    for tag in _TAG.finditer(text):
        if not tag[1] and len(path) < _DEEPEST:
            path.append(_Element(tag[2], tag.end()))
        elif tag[1] and tag[2] == path[-1].name:
            closed = path.pop()
            closed.text = "" if closed.children else text[closed.start : tag.start()]
            path[-1].children.append(closed)
        else:
            raise MismatchError
    if len(path) > 1:
        raise MismatchError
    return _value(path[0], tool, schema)


def _value(element: _Element, tool: ToolSchema, schema: object) -> Any:
    kinds, children = tool.kinds(schema), element.children
    if not children and (element.text.strip() or not kinds & {"array", "object"}):
        return tool.from_text(schema, element.text)
    if "array" in kinds or (not kinds and all(child.name == "item" for child in children)):
        items = next((part["items"] for part in tool.parts(schema) if "items" in part), None)
        return [_value(child, tool, items) for child in children]
    properties = tool.properties_of(schema)
    return {child.name: _value(child, tool, properties.get(child.name)) for child in children}
