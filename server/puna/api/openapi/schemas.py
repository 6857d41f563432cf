"""The JSON Schemas of the bodies, with the shapes that their validators take besides."""

from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from puna.api.agents import CompatBody
from puna.api.anthropic.blocks import ContentBlock
from puna.api.embeddings import EmbedBody
from puna.api.ollama.creation import CreateBody
from puna.api.ollama.wire import OllamaBody
from puna.api.openai import chat, wire
from puna.api.openai.completions import CompletionBody
from puna.api.openai.responses.wire import ResponseBody
from puna.api.parts import as_parts
from puna.api.rerank import RerankBody
from puna.durations import parse_duration
from puna.options import Options
from puna.validation import Fields, listed

Schema = dict[str, Any]

_REFERENCE = "#/components/schemas/{model}"


def _list_of(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _object_with(key: str) -> Schema:
    return {"type": "object", "properties": {key: _TEXT}, "required": [key]}


_TEXT = {"type": "string"}
_TOKENS = _list_of({"type": "integer"})
_MODE = {"enum": ["auto", "none", "required"]}
_OPTIONS = {"$ref": _REFERENCE.format(model=Options.__name__)}
_OTHER_SHAPES: dict[tuple[type[Fields], str], list[Schema]] = {
    (OllamaBody, "format"): [{"enum": ["json", ""]}],
    (Options, "logit_bias"): [_list_of({"type": "array", "minItems": 2, "maxItems": 2})],
    (RerankBody, "documents"): [_list_of({"anyOf": [_TEXT, _object_with("text")]})],
    (chat.ChatCompletionBody, "tool_choice"): [_MODE],
    (chat.FunctionCall, "arguments"): [_TEXT],
    (wire.ContentPart, "image_url"): [_object_with("url")],
    (CompletionBody, "prompt"): [_TEXT, _TOKENS],
    (CompletionBody, "logprobs"): [{"type": "boolean"}],
    (ResponseBody, "input"): [_TEXT],
    (ResponseBody, "tool_choice"): [_MODE],
    (ContentBlock, "source"): [_TEXT],
}
# Those that the model's own type does not tell, as they are read later or by hand.
_TRUE_SHAPES: dict[tuple[type[Fields], str], Schema] = {
    (Fields, "options"): _OPTIONS,
    (CreateBody, "parameters"): _OPTIONS,
    (EmbedBody, "input"): {"anyOf": [_TEXT, _list_of(_TEXT), _TOKENS, _list_of(_TOKENS)]},
}


def body_schemas(bodies: Iterable[type[Fields]]) -> tuple[dict[type[Fields], Schema], Schema]:
    """A reference for each body, and the components that they refer to."""
    kinds: list[type[BaseModel]] = [Options, *bodies]
    references, shared = models_json_schema(
        [(kind, "validation") for kind in dict.fromkeys(kinds)],
        ref_template=_REFERENCE,
        schema_generator=_AsSent,
    )
    return {kind: schema for (kind, _), schema in references.items()}, shared["$defs"]  # type: ignore[misc]


class _AsSent(GenerateJsonSchema):
    def function_before_schema(
        self, schema: core_schema.BeforeValidatorFunctionSchema
    ) -> JsonSchemaValue:
        validator, own = schema["function"]["function"], super().function_before_schema(schema)
        if validator is parse_duration:
            return {"type": ["number", "string"], "examples": ["5m"]}
        return {"anyOf": [own, _TEXT]} if validator in (listed, as_parts) else own

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        result, kind = super().model_schema(schema), schema["cls"]
        fields = result["properties"]
        for (owner, name), shapes in _OTHER_SHAPES.items():
            if issubclass(kind, owner):
                fields[name] = {"anyOf": [fields[name], *shapes]}
        for (owner, name), shape in _TRUE_SHAPES.items():
            if issubclass(kind, owner) and name in fields:
                fields[name] = dict(shape)
        if issubclass(kind, CompatBody):  # any option may stand beside its own fields
            result["allOf"] = [dict(_OPTIONS)]
        return result
