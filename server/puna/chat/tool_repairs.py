"""Restates a valid tool in the narrower shapes that some templates take for granted."""

import json
from typing import Any

from puna.chat.output.tool_schemas import ToolSchema

Tool = dict[str, Any]


def completed(tool: Tool) -> Tool:
    """Give a tool, and each of its parameters, the keys that are optional."""
    function = tool.get("function", tool)
    if not isinstance(function, dict):
        return tool
    parameters = _completed_schema(_mapping(function.get("parameters")) | {"type": "object"})
    defaults = {"description": function.get("description") or "", "parameters": parameters}
    return {"type": "function", "function": function | defaults}


def flattened(tool: Tool) -> Tool:
    """Leave each parameter one type and a description, which holds the rest of its schema."""
    function = (tool := completed(tool)).get("function")
    if not isinstance(function, dict):
        return tool
    schema = ToolSchema("", function["parameters"])
    properties = {key: _flat(schema, value) for key, value in schema.properties.items()}
    parameters = {"type": "object", "properties": properties, "required": sorted(schema.required)}
    shared = {key: value for key, value in schema.parameters.items() if key not in parameters}
    description = _described(function["description"], shared)
    return tool | {"function": function | {"description": description, "parameters": parameters}}


def _completed_schema(schema: dict[str, Any]) -> dict[str, Any]:
    schema = {key: value for key, value in schema.items() if value is not None or key == "default"}
    if schema.get("type") == "object":
        members = _mapping(schema.get("properties")).items()
        schema["properties"] = {
            key: _completed_schema(_mapping(value)) | {"description": _description(value)}
            for key, value in members
        }
        schema.setdefault("required", [])
    return schema


def _flat(tool: ToolSchema, schema: object) -> dict[str, Any]:
    types = tool.types(schema) - {"null"}
    rest = {key: value for key, value in _mapping(schema).items() if key != "description"}
    kind = "number" if "number" in types else min(types, default="string")
    if rest.get("type") == kind:
        del rest["type"]
    flat: dict[str, Any] = {"type": kind, "description": _described(_description(schema), rest)}
    if kind == "array":
        items = tool.types(_mapping(schema).get("items")) - {"null", "array"}
        return flat | {"items": {"type": max(items, default="string")}}
    return flat | {"properties": {}, "additionalProperties": {}} if kind == "object" else flat


def _description(schema: object) -> str:
    return str(_mapping(schema).get("description") or "")


def _described(description: object, schema: dict[str, Any]) -> str:
    if not schema:
        return str(description)
    return f"{description} JSON Schema: {json.dumps(schema, ensure_ascii=False)}".lstrip()


def _mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
