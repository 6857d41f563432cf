"""Messages and tools as Ollama shows them to a template.

In a schema's JSON, the keys that Ollama knows come first, in Ollama's order. The other keys follow,
although Ollama would drop them. The types have Ollama's names because `printf "%T"` prints them.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from puna.chat.go.text import without_surrogates
from puna.chat.go.values import GoType, Map, Slice, Struct, Value, to_json
from puna.messages.conversation import Message, ToolCall

_TYPESCRIPT_TYPES = {
    "string": "string",
    "number": "number",
    "integer": "number",
    "boolean": "boolean",
    "null": "null",
    "array": "any[]",
    "object": "Record<string, any>",
}


def _typescript_type(schema: Struct) -> str:
    choices = [_typescript_type(choice) for choice in schema.fields["AnyOf"]]
    names = [_TYPESCRIPT_TYPES.get(name, "any") for name in schema.fields["Type"]]
    return " | ".join(choices or names) or "any"


def _type_names_text(names: Slice) -> str:
    return f"[{' '.join(names)}]" if len(names) > 1 else "".join(names)


def _type_names_json(names: Slice) -> Value:
    return next(iter(names)) if len(names) == 1 else replace(names, type=_STRINGS)


def _object_text(value: Map) -> str:
    return "{}" if value.is_nil else to_json(value)


OBJECT = GoType("map[string]interface {}")
_ARRAY = GoType("[]interface {}")
_STRINGS = GoType("[]string")
_MESSAGES = GoType("[]*template.templateMessage")
_MESSAGE = GoType("*template.templateMessage")
_NO_IMAGES = Slice.of(GoType("[]api.ImageData"), None)
_CALLS = GoType("[]template.templateToolCall")
_CALL = GoType("template.templateToolCall")
_CALLED_FUNCTION = GoType("template.templateToolCallFunction")
_ARGUMENTS = GoType("template.templateArgs", {"String": _object_text})
_TOOLS = GoType("template.templateTools", {"String": to_json})
_TOOL = GoType("template.templateTool", {"String": to_json})
_FUNCTION = GoType("template.templateToolFunction", {"String": to_json})
_PARAMETERS = GoType("template.templateToolFunctionParameters", {"String": to_json})
_PROPERTY = GoType("api.ToolProperty", {"ToTypeScriptType": _typescript_type})
_CHOICES = GoType("[]api.ToolProperty")
_TYPE_NAMES = GoType("api.PropertyType", {"String": _type_names_text}, json_form=_type_names_json)
_NESTED_PROPERTIES = GoType(
    "*api.ToolPropertiesMap",
    {
        "Len": len,
        "All": lambda properties: properties,
        "ToMap": lambda properties: replace(properties, type=_PROPERTIES),
    },
    keeps_order=True,
)


def messages_value(messages: Iterable[Message]) -> Slice:
    return Slice.of(_MESSAGES, [_message(message) for message in messages])


def tools_value(tools: Iterable[Mapping[str, Any]] | None) -> Slice:
    return Slice.of(_TOOLS, None if tools is None else [_tool(tool) for tool in tools])


def _message(message: Message) -> Struct:
    fields = {
        "Role": _string(message.role),
        "Content": _string(message.content),
        "Thinking": _string(message.thinking),
        "Images": _NO_IMAGES,
        "ToolCalls": Slice.of(_CALLS, [_call(call) for call in message.tool_calls] or None),
        "ToolName": _string(message.tool_name),
        "ToolCallID": _string(message.tool_call_id),
    }
    return Struct(_MESSAGE, fields)


def _call(call: ToolCall) -> Struct:
    arguments = Map(_ARGUMENTS, map_entries(call.arguments))
    function = {"Index": call.index, "Name": _string(call.name), "Arguments": arguments}
    return Struct(_CALL, {"ID": _string(call.id), "Function": Struct(_CALLED_FUNCTION, function)})


def _tool(tool: Mapping[str, Any]) -> Struct:
    given = _mapping(tool.get("function"))
    function = {
        "Name": _string(given.get("name")),
        "Description": _string(given.get("description")),
        "Parameters": _parameters(_mapping(given.get("parameters"))),
    }
    fields = {
        "Type": _string(tool.get("type")),
        "Items": _from_json(tool.get("items")),
        "Function": Struct(_FUNCTION, function, _json_fields(function)),
    }
    return Struct(_TOOL, fields, _json_fields(fields))


def _parameters(schema: Mapping[str, Any]) -> Struct:
    fields = {
        "Type": _string(schema.get("type")),
        "Defs": _from_json(schema.get("$defs")),
        "Items": _from_json(schema.get("items")),
        "Required": Slice.of(_STRINGS, _strings(schema.get("required"))),
        "Properties": _properties(_PROPERTIES, schema.get("properties")),
    }
    json_fields = _schema_json(schema, fields, always=("type", "properties"))
    return Struct(_PARAMETERS, fields, json_fields)


def _properties(go_type: GoType, given: Any) -> Map:
    entries = {_string(name): _property(schema) for name, schema in _mapping(given).items()}
    return Map(go_type, entries, is_nil=not isinstance(given, dict))


def _property(given: Any) -> Struct:
    schema = _mapping(given)
    names, any_of, enum, nested = map(schema.get, ("type", "anyOf", "enum", "properties"))
    choices = [_property(choice) for choice in any_of] if isinstance(any_of, list) else None
    fields = {
        "AnyOf": Slice.of(_CHOICES, choices or None),
        "Type": Slice.of(_TYPE_NAMES, _strings([names] if isinstance(names, str) else names)),
        "Items": _from_json(schema.get("items")),
        "Description": _string(schema.get("description")),
        "Enum": _from_json(enum) if isinstance(enum, list) else Slice.of(_ARRAY, None),
        "Properties": _properties(_NESTED_PROPERTIES, nested) if isinstance(nested, dict) else None,
        "Required": Slice.of(_STRINGS, _strings(schema.get("required"))),
    }
    return Struct(_PROPERTY, fields, _schema_json(schema, fields))


def _schema_json(
    schema: Mapping[str, Any], fields: Mapping[str, Value], *, always: tuple[str, ...] = ()
) -> dict[str, Value]:
    """Return the members of a schema's JSON. Empty ones are left out, except those in `always`."""
    members, unknown = {}, dict(schema)
    for name, value in fields.items():
        key = _json_key(name)
        given = unknown.pop(key, None)
        if not value and given not in (None, "", []):
            members[key] = _from_json(given)  # The Go field's type could not hold this value.
        elif value or key in always:
            members[key] = value
    return members | map_entries(unknown)


def _json_fields(fields: Mapping[str, Value]) -> dict[str, Value]:
    return {_json_key(name): value for name, value in fields.items() if value is not None}


@cache
def _json_key(field_name: str) -> str:
    return "$defs" if field_name == "Defs" else field_name[0].lower() + field_name[1:]


def _from_json(value: Any) -> Value:
    """Convert decoded JSON to the values that Go's decoder would have produced."""
    if isinstance(value, dict):
        return Map(OBJECT, map_entries(value))
    if isinstance(value, list | tuple):
        return Slice.of(_ARRAY, [_from_json(item) for item in value])
    if isinstance(value, str):
        return without_surrogates(value)
    # Go decodes every number as a float. An integer that would be rounded, such as an id, is kept.
    return float(value) if type(value) is int and abs(value) <= 2**53 else value


def map_entries(mapping: Mapping[str, Any]) -> dict[str, Value]:
    return {_string(key): _from_json(value) for key, value in mapping.items()}


def _string(value: Any) -> str:
    return without_surrogates(value) if isinstance(value, str) else ""


def _strings(value: Any) -> list[str] | None:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return [without_surrogates(item) for item in value]
    return None


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


# This comes last because a missing key yields an empty property, which `_property` has to build.
_PROPERTIES: GoType = GoType(
    "template.templateProperties", {"String": _object_text}, missing=_property({})
)
