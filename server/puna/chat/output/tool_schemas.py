"""Converts arguments that a model wrote as text or XML to the types in its tool's JSON Schema.

The schema comes from a client unchecked, so any part of it may have any shape.
"""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from puna.chat.output.cursor import MismatchError
from puna.chat.output.literals import read_literal

Schema = dict[str, Any]

ANNOTATIONS = frozenset({
    "title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly",
    "$comment", "$schema", "$id", "$defs", "definitions",
})  # fmt: skip
_JSON_TYPES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
    type(None): "null",
}
_UNIONS = ("anyOf", "oneOf")
_COMBINERS = (*_UNIONS, "allOf")
_TAG = re.compile(r"<(/?)([\w.:$@-]{1,128})>")
_MAX_DEPTH = 64


@dataclass(frozen=True, slots=True)
class ToolSchema:
    name: str
    parameters: Schema

    @property
    def properties(self) -> dict[str, Any]:
        return self.properties_of(self.parameters)

    @property
    def required(self) -> set[str]:
        return self.required_by(self.parameters)

    def required_by(self, schema: object) -> set[str]:
        """Return the keys that every value must have, whichever branch of a union it matches."""
        lists = (_items(part.get("required")) for part in self.subschemas(schema, ("allOf",)))
        return {key for keys in lists for key in keys if isinstance(key, str)}

    def variants(self) -> list[Schema]:
        """Return a schema for each branch of a union at the top, or else the one schema."""
        own = {key: value for key, value in self.parameters.items() if key not in _UNIONS}
        branches = _items(self.parameters.get("oneOf")) or _items(self.parameters.get("anyOf"))
        # Of two schemas for one key, `properties_of` keeps that of the earlier part.
        return [{"allOf": [branch, own]} for branch in branches] or [self.parameters]

    def fits(self, keys: Collection[str]) -> bool:
        """Whether these are all the required keys, and only keys that the tool has."""
        known = self.properties.keys() | self.required
        return self.required <= set(keys) and (not known or known >= set(keys))

    def properties_of(self, schema: object) -> dict[str, Any]:
        members = (_mapping(part.get("properties")) for part in self.subschemas(schema))
        return {key: value for properties in members for key, value in properties.items()}

    def subschemas(self, schema: object, combiners: Iterable[str] = _COMBINERS) -> Iterator[Schema]:
        """Yield a schema and every schema that it refers to or combines, once each."""
        waiting, seen = [schema], set()
        while waiting:
            part = waiting.pop()
            if isinstance(part, dict) and id(part) not in seen:
                seen.add(id(part))
                yield part
                waiting.append(self._resolve(part.get("$ref")))
                waiting += [each for key in combiners for each in _items(part.get(key))]

    def types(self, schema: object) -> set[str]:
        """Return the JSON types that a schema names. The set is empty if it names none."""
        types: set[str] = set()
        for part in self.subschemas(schema):
            named = part.get("type")
            types.update(each for each in _items(named) or [named] if isinstance(each, str))
            types.update(_JSON_TYPES[type(value)] for value in _listed_values(part))
        return types | {"integer"} if "number" in types else types

    def bare_strings(self, schema: object) -> list[str] | None:
        """Return the listed values of a string that a grammar can constrain without quotes.

        The list is empty if any string will do. For other schemas the result is None, and values
        are written as JSON. The string may be nullable.
        """
        is_simple = self.has_only(schema, "type", "enum", "const", "$ref", "anyOf")
        if self.types(schema) - {"null"} != {"string"} or not is_simple:
            return None
        listed = (each for part in self.subschemas(schema) for each in _listed_values(part))
        return [each for each in listed if isinstance(each, str)]

    def has_only(self, schema: object, *keywords: str) -> bool:
        return all(part.keys() <= ANNOTATIONS | {*keywords} for part in self.subschemas(schema))

    def from_text(self, schema: object, text: str) -> Any:
        """Convert a value that was written with no sign of its type."""
        types = self.types(schema)
        if types == {"string"}:
            return text
        try:
            value = read_literal(text)
        except MismatchError:
            return text
        if "string" in types or not types:
            is_allowed = not types or _JSON_TYPES[type(value)] in types
            return value if is_allowed and not isinstance(value, str) else text
        return self.coerce(schema, value)

    def coerce(self, schema: object, value: Any) -> Any:
        """Convert a value to a type that the schema allows, if only its spelling differs."""
        types = self.types(schema)
        if not types or value is None or _JSON_TYPES[type(value)] in types:
            return value
        if isinstance(value, float) and value.is_integer() and "integer" in types:
            return int(value)
        if not isinstance(value, str):
            return json.dumps(value, ensure_ascii=False) if "string" in types else value
        try:
            inner = read_literal(value)
        except MismatchError:
            return value
        return inner if _JSON_TYPES[type(inner)] in types else value

    def _resolve(self, reference: object) -> object:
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
    """Parse zero or more XML elements as a list or an object, or raise MismatchError."""
    first = _TAG.search(text)
    # Some templates put a prefix before every tag.
    prefix = text[: first.start()].strip() if first else text.strip()
    if prefix and text.count(prefix + "<") < 2:
        raise MismatchError
    text = text.replace(prefix + "<", "<")
    path = [_Element("", 0)]
    for tag in _TAG.finditer(text):
        if not tag[1] and len(path) < _MAX_DEPTH:
            path.append(_Element(tag[2], tag.end()))
        elif tag[1] and tag[2] == path[-1].name:
            closed = path.pop()
            closed.text = "" if closed.children else text[closed.start : tag.start()]
            path[-1].children.append(closed)
        else:
            raise MismatchError
    if len(path) > 1:
        raise MismatchError
    return _element_value(path[0], tool, schema)


def _element_value(element: _Element, tool: ToolSchema, schema: object) -> Any:
    types, children = tool.types(schema), element.children
    if not children and (element.text.strip() or not types & {"array", "object"}):
        return tool.from_text(schema, element.text)
    if "array" in types or (not types and all(child.name == "item" for child in children)):
        items = next((part["items"] for part in tool.subschemas(schema) if "items" in part), None)
        return [_element_value(child, tool, items) for child in children]
    properties = tool.properties_of(schema)
    return {
        child.name: _element_value(child, tool, properties.get(child.name)) for child in children
    }
