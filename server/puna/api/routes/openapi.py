"""/openapi.json. Routes read their own bodies, unseen by FastAPI, so the bodies are listed here."""

import asyncio
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from typing import Any

from fastapi import Request, Response
from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from puna.api.anthropic import bodies as anthropic
from puna.api.http.guards import OPEN_PATHS
from puna.api.http.request_body import new_router
from puna.api.http.responses import json_response
from puna.api.ollama import bodies as ollama
from puna.api.openai import chat, completions
from puna.api.openai.bodies import ContentPart
from puna.api.openai.responses_body import ResponseBody
from puna.api.routes import embeddings, evaluate, infill, prompt_cache, rerank, tokenize
from puna.api.shared.content import as_parts
from puna.api.shared.fields import CompatBody, NamedBody
from puna.options import Options
from puna.util.durations import parse_duration
from puna.util.validation import Fields, listed

GENERATOR, EMBEDDER, RERANKER, COPY = "smollm2", "all-minilm", "reranker", "my-model"

_JSON = ("application/json",)
_LINES = ("application/x-ndjson", *_JSON)
_EVENTS = ("text/event-stream", *_JSON)
_PLAIN_TEXT = ("text/plain",)

Schema = dict[str, Any]

_REFERENCE = "#/components/schemas/{model}"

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

router = new_router()


@dataclass(frozen=True, slots=True)
class Operation:
    route: str  # This is a method and a path, as in "GET /health".
    summary: str
    body: type[Fields] | type[bytes] | None = None
    example: dict[str, Any] = field(default_factory=dict)
    replies: tuple[str, ...] = _JSON  # These are media types.

    @property
    def method(self) -> str:
        return self.route.split()[0]

    @property
    def path(self) -> str:
        return self.route.split()[1]


_QUESTION = "Why is the sky blue?"
_MODEL = {"model": GENERATOR}
_PROMPT = _MODEL | {"prompt": _QUESTION}
_INPUT = _MODEL | {"input": _QUESTION}
_CHAT = _MODEL | {"messages": [{"role": "user", "content": _QUESTION}]}
_TEXTS = {"model": EMBEDDER, "input": [_QUESTION]}
_DOCUMENTS = {"model": RERANKER, "query": _QUESTION, "documents": ["Air scatters light."]}
_CONTENT = _MODEL | {"content": _QUESTION}
_TOKEN_IDS = _MODEL | {"tokens": [75, 108]}

# fmt: off
OPERATIONS = (
    Operation("POST /api/generate", "Reply to a prompt", ollama.GenerateBody, _PROMPT, _LINES),
    Operation("POST /api/chat", "Reply to a chat", ollama.ChatBody, _CHAT, _LINES),
    Operation("POST /api/embed", "Embed texts", embeddings.EmbedBody, _TEXTS),
    Operation("POST /api/embeddings", "Embed one text, in the older form",
              embeddings.LegacyEmbedBody, {"model": EMBEDDER, "prompt": _QUESTION}),
    Operation("POST /api/rerank", "Rank documents", rerank.RerankBody, _DOCUMENTS),

    Operation("GET /api/tags", "List the stored models"),
    Operation("HEAD /api/tags", "Check that the store can be listed", replies=()),
    Operation("GET /api/ps", "List the loaded models"),
    Operation("POST /api/show", "Describe a model", ollama.ShowBody, _MODEL),
    Operation("POST /api/create", "Make a model", ollama.CreateBody,
              {"model": COPY, "from": GENERATOR, "system": "Be brief."}, _LINES),
    Operation("HEAD /api/blobs/{digest}", "Check that a file is stored", replies=()),
    Operation("POST /api/blobs/{digest}", "Upload a file for a create", bytes, replies=()),
    Operation("POST /api/copy", "Give a model another name", ollama.CopyBody,
              {"source": GENERATOR, "destination": COPY}, ()),
    Operation("DELETE /api/delete", "Delete a model", NamedBody, {"model": COPY}, ()),
    Operation("POST /api/pull", "Download a model", ollama.TransferBody, _MODEL, _LINES),
    Operation("POST /api/push", "Upload a model", ollama.TransferBody,
              {"model": f"me/{COPY}"}, _LINES),
    Operation("POST /api/me", "Say that there is no account, which lets `ollama push` go on"),

    Operation("POST /v1/chat/completions", "OpenAI's chat", chat.ChatCompletionBody, _CHAT,
              _EVENTS),
    Operation("POST /v1/completions", "OpenAI's completions", completions.CompletionBody,
              _PROMPT, _EVENTS),
    Operation("POST /v1/responses", "OpenAI's responses", ResponseBody, _INPUT, _EVENTS),
    Operation("POST /v1/responses/input_tokens", "Count a response's input", ResponseBody, _INPUT),
    Operation("POST /v1/responses/compact", "Summarise a response's input", ResponseBody, _INPUT),
    Operation("POST /v1/embeddings", "OpenAI's embeddings", embeddings.OpenAiEmbedBody, _TEXTS),
    Operation("POST /v1/rerank", "Rank documents", rerank.RerankBody, _DOCUMENTS),
    Operation("GET /v1/models", "List the models, for OpenAI's or Anthropic's clients"),
    Operation("GET /v1/models/{name}", "One entry of that list"),
    Operation("POST /v1/messages", "Anthropic's messages", anthropic.MessagesBody,
              _CHAT | {"max_tokens": 100}, _EVENTS),
    Operation("POST /v1/messages/count_tokens", "Count a chat", anthropic.CountBody, _CHAT),

    Operation("POST /v2/rerank", "Rank documents, for Cohere's clients", rerank.RerankBody,
              _DOCUMENTS),
    Operation("POST /rerank", "Rank documents, or TEI's texts", rerank.RerankBody, _DOCUMENTS),
    Operation("POST /infill", "Fill in the middle, as in llama-server", infill.InfillBody,
              _MODEL | {"input_prefix": "def sky():", "input_suffix": "\n"}, _EVENTS),
    Operation("POST /api/tokenize", "Text to tokens", tokenize.TokenizeBody, _CONTENT),
    Operation("POST /tokenize", "Text to tokens", tokenize.TokenizeBody, _CONTENT),
    Operation("POST /api/detokenize", "Tokens to text", tokenize.DetokenizeBody, _TOKEN_IDS),
    Operation("POST /detokenize", "Tokens to text", tokenize.DetokenizeBody, _TOKEN_IDS),
    Operation("GET /api/cache", "List the saved prompts"),
    Operation("POST /api/cache/warm", "Read a text into the prompt cache", prompt_cache.WarmBody,
              _MODEL | {"text": "Be brief."}, _LINES),
    Operation("POST /api/cache/clear", "Delete saved prompts", prompt_cache.ClearBody, _MODEL),
    Operation("POST /api/check", "Look for faults in a model", evaluate.MeasureBody, _MODEL),
    Operation("POST /api/check/fit", "Say whether a model fits", evaluate.FitBody, _MODEL),
    Operation("POST /api/check/long", "Run a model to its full context", evaluate.MeasureBody,
              _MODEL, _LINES),
    Operation("POST /api/perplexity", "Measure or compare models", evaluate.PerplexityBody,
              _MODEL | {"text": f"{_QUESTION} " * 4, "ctx": 8}, _LINES),

    Operation("GET /", "Say that the server runs", replies=_PLAIN_TEXT),
    Operation("HEAD /", "Check that the server runs", replies=()),
    Operation("GET /api/version", "The version of Ollama that Puna stands in for"),
    Operation("HEAD /api/version", "Check that the server runs", replies=()),
    Operation("GET /health", "Each loaded model's slots and queue"),
    Operation("HEAD /health", "Check that the server runs", replies=()),
    Operation("GET /slots", "What each slot is doing"),
    Operation("GET /api/activity", "The models, requests and cache misses that `puna top` shows"),
    Operation("GET /metrics", "Prometheus metrics", replies=_PLAIN_TEXT),
    Operation("GET /openapi.json", "This document"),
)
# fmt: on


def _list_of(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _object_with(key: str) -> Schema:
    return {"type": "object", "properties": {key: _TEXT}, "required": [key]}


_TEXT = {"type": "string"}
_TOKENS = _list_of({"type": "integer"})
_MODE = {"enum": ["auto", "none", "required"]}
_OPTIONS = {"$ref": _REFERENCE.format(model=Options.__name__)}
# Validators also accept these forms, which a field's type does not show.
_OTHER_SHAPES: dict[tuple[type[Fields], str], list[Schema]] = {
    (ollama.OllamaBody, "format"): [{"enum": ["json", ""]}],
    (Options, "logit_bias"): [_list_of({"type": "array", "minItems": 2, "maxItems": 2})],
    (rerank.RerankBody, "documents"): [_list_of({"anyOf": [_TEXT, _object_with("text")]})],
    (chat.ChatCompletionBody, "tool_choice"): [_MODE],
    (chat.FunctionCall, "arguments"): [_TEXT],
    (ContentPart, "image_url"): [_object_with("url")],
    (completions.CompletionBody, "prompt"): [_TEXT, _TOKENS],
    (completions.CompletionBody, "logprobs"): [{"type": "boolean"}],
    (ResponseBody, "input"): [_TEXT],
    (ResponseBody, "tool_choice"): [_MODE],
    (anthropic.ContentBlock, "source"): [_TEXT],
}
_EMBED_INPUT = {"anyOf": [_TEXT, _list_of(_TEXT), _TOKENS, _list_of(_TOKENS)]}
# These replace the declared types of fields that are validated later, or by hand.
_TRUE_SHAPES: dict[tuple[type[Fields], str], Schema] = {
    (Fields, "options"): _OPTIONS,
    (ollama.CreateBody, "parameters"): _OPTIONS,
    (embeddings.EmbedBody, "input"): _EMBED_INPUT,
}


def body_schemas(bodies: Iterable[type[Fields]]) -> tuple[dict[type[Fields], Schema], Schema]:
    """Return a reference for each body, and the components that they refer to."""
    kinds: list[type[BaseModel]] = [Options, *bodies]
    references, shared = models_json_schema(
        [(kind, "validation") for kind in dict.fromkeys(kinds)],
        ref_template=_REFERENCE,
        schema_generator=_AsSent,
    )
    return {kind: schema for (kind, _), schema in references.items()}, shared["$defs"]  # type: ignore[misc]


class _AsSent(GenerateJsonSchema):
    """Describes bodies as clients send them, before the validators have converted them."""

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
        if issubclass(kind, CompatBody):  # Any option may stand beside such a body's own fields.
            result["allOf"] = [dict(_OPTIONS)]
        return result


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


@router.get("/openapi.json")
async def spec(_: Request) -> Response:
    return json_response(await asyncio.to_thread(document))
