"""The OpenAPI document."""

import re
from functools import cache
from importlib.metadata import version

from puna.api.guards import OPEN_PATHS
from puna.api.openapi.operations import GENERATOR, OPERATIONS, Operation
from puna.api.openapi.schemas import Schema, body_schemas
from puna.validation import Fields

_ABOUT = (
    "Ollama's, OpenAI's and Anthropic's APIs. In a body, unknown keys are ignored, keys match in "
    "any case, and null means not given. A key is needed only if the server has PUNA_API_KEY."
)
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}
_PARAMETERS = {
    "digest": {"type": "string", "pattern": "^sha256[:-][0-9a-fA-F]{64}$"},
    "name": {"type": "string", "examples": [GENERATOR]},
}


@cache
def document() -> Schema:
    bodies = (each.body for each in OPERATIONS if each.body and issubclass(each.body, Fields))
    references, components = body_schemas(bodies)
    paths: dict[str, Schema] = {}
    for operation in OPERATIONS:
        paths.setdefault(operation.path, {})[operation.method.lower()] = {
            "summary": operation.summary,
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": _PARAMETERS[name]}
                for name in re.findall(r"{(\w+)}", operation.path)
            ],
            **_request(operation, references),
            "responses": _responses(operation),
            "security": [] if operation.path in OPEN_PATHS else [{}, *({k: []} for k in _KEYS)],
        }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Puna", "version": version("puna"), "description": _ABOUT},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": _KEYS},
    }


def _request(operation: Operation, references: dict[type[Fields], Schema]) -> Schema:
    if not operation.body:
        return {}
    content: Schema = {
        "application/octet-stream": {"schema": {"type": "string", "format": "binary"}}
    }
    if issubclass(operation.body, Fields):
        media = {"schema": references[operation.body], "example": operation.example}
        content = {"application/json": media}
    return {"requestBody": {"required": True, "content": content}}


def _responses(operation: Operation) -> Schema:
    success = {"description": "Done", "content": {kind: {} for kind in operation.replies}}
    failure: Schema = {"description": "An error that names its cause"}
    if operation.method != "HEAD":
        error: Schema = {"type": "string"}
        if operation.path.startswith("/v1/"):
            error = {"type": "object", "required": ["type", "message"]}
        schema = {"type": "object", "properties": {"error": error}, "required": ["error"]}
        failure["content"] = {"application/json": {"schema": schema}}
    return {"2XX": success, "default": failure}
