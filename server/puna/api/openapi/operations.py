"""Every route with its body's model and an example. Routes read their own bodies, so FastAPI
knows neither."""

from dataclasses import dataclass, field
from typing import Any

from puna.api import cache as prompt_cache
from puna.api import embeddings, measuring, rerank, tokens
from puna.api.anthropic import wire as anthropic
from puna.api.ollama import creation, transfers
from puna.api.ollama import wire as ollama
from puna.api.openai import chat, completions
from puna.api.openai.responses.wire import ResponseBody
from puna.validation import Fields

GENERATOR, EMBEDDER, RERANKER, COPY = "smollm2", "all-minilm", "reranker", "my-model"

_JSON = ("application/json",)
_LINES = ("application/x-ndjson", *_JSON)
_EVENTS = ("text/event-stream", *_JSON)
_PLAIN_TEXT = ("text/plain",)


@dataclass(frozen=True, slots=True)
class Operation:
    route: str  # a method and a path
    summary: str
    body: type[Fields] | type[bytes] | None = None
    example: dict[str, Any] = field(default_factory=dict)
    replies: tuple[str, ...] = _JSON  # media types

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
              embeddings.LegacyEmbedBody,
              {"model": EMBEDDER, "prompt": _QUESTION}),
    Operation("POST /api/rerank", "Rank documents", rerank.RerankBody, _DOCUMENTS),

    Operation("GET /api/tags", "List the stored models"),
    Operation("HEAD /api/tags", "Check that the store can be listed", replies=()),
    Operation("GET /api/ps", "List the loaded models"),
    Operation("POST /api/show", "Describe a model", ollama.ShowBody, _MODEL),
    Operation("POST /api/create", "Make a model", creation.CreateBody,
              {"model": COPY, "from": GENERATOR, "system": "Be brief."}, _LINES),
    Operation("HEAD /api/blobs/{digest}", "Check that a file is stored", replies=()),
    Operation("POST /api/blobs/{digest}", "Upload a file for a create", bytes, replies=()),
    Operation("POST /api/copy", "Give a model another name", ollama.CopyBody,
              {"source": GENERATOR, "destination": COPY}, ()),
    Operation("DELETE /api/delete", "Delete a model", ollama.NamedBody, {"model": COPY}, ()),
    Operation("POST /api/pull", "Download a model", transfers.TransferBody, _MODEL, _LINES),
    Operation("POST /api/push", "Upload a model", transfers.TransferBody,
              {"model": f"me/{COPY}"}, _LINES),

    Operation("POST /v1/chat/completions", "OpenAI's chat", chat.ChatCompletionBody, _CHAT,
              _EVENTS),
    Operation("POST /v1/completions", "OpenAI's completions", completions.CompletionBody,
              _PROMPT, _EVENTS),
    Operation("POST /v1/responses", "OpenAI's responses", ResponseBody, _INPUT, _EVENTS),
    Operation("POST /v1/responses/input_tokens", "Count a response's input", ResponseBody, _INPUT),
    Operation("POST /v1/embeddings", "OpenAI's embeddings", embeddings.OpenAiEmbedBody, _TEXTS),
    Operation("POST /v1/rerank", "Rank documents", rerank.RerankBody, _DOCUMENTS),
    Operation("GET /v1/models", "List the models, for OpenAI's or Anthropic's clients"),
    Operation("GET /v1/models/{name}", "One entry of that list"),
    Operation("POST /v1/messages", "Anthropic's messages", anthropic.MessagesBody,
              _CHAT | {"max_tokens": 100}, _EVENTS),
    Operation("POST /v1/messages/count_tokens", "Count a chat", anthropic.CountBody, _CHAT),

    Operation("POST /api/tokenize", "Text to tokens", tokens.TokenizeBody, _CONTENT),
    Operation("POST /tokenize", "Text to tokens", tokens.TokenizeBody, _CONTENT),
    Operation("POST /api/detokenize", "Tokens to text", tokens.DetokenizeBody, _TOKEN_IDS),
    Operation("POST /detokenize", "Tokens to text", tokens.DetokenizeBody, _TOKEN_IDS),
    Operation("GET /api/cache", "List the saved prompts"),
    Operation("POST /api/cache/warm", "Read a text into the prompt cache", prompt_cache.WarmBody,
              _MODEL | {"text": "Be brief."}, _LINES),
    Operation("POST /api/cache/clear", "Delete saved prompts", prompt_cache.ClearBody, _MODEL),
    Operation("POST /api/check", "Look for faults in a model", measuring.MeasureBody, _MODEL),
    Operation("POST /api/check/long", "Run a model to its full context", measuring.MeasureBody,
              _MODEL, _LINES),
    Operation("POST /api/perplexity", "Measure or compare models", measuring.PerplexityBody,
              _MODEL | {"text": f"{_QUESTION} " * 4, "ctx": 8}, _LINES),

    Operation("GET /", "Say that the server runs", replies=_PLAIN_TEXT),
    Operation("HEAD /", "Check that the server runs", replies=()),
    Operation("GET /api/version", "The version of Ollama that Puna stands in for"),
    Operation("HEAD /api/version", "Check that the server runs", replies=()),
    Operation("GET /health", "Each loaded model's slots and queue"),
    Operation("HEAD /health", "Check that the server runs", replies=()),
    Operation("GET /slots", "What each slot is doing"),
    Operation("GET /metrics", "Prometheus metrics", replies=_PLAIN_TEXT),
    Operation("GET /openapi.json", "This document"),
)
# fmt: on
