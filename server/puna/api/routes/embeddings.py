"""The routes that embed. Vectors are encoded as they arrive, to stall no other reply."""

import base64
import struct
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from typing import Annotated, Any, Literal

from fastapi import Request, Response
from pydantic import BeforeValidator, Field, PlainValidator

from puna.api.http.json_encode import EncodedJson, JsonObject, encode
from puna.api.http.request_body import new_router, read_body, service_of
from puna.api.http.responses import StreamResponse
from puna.api.shared.fields import KeepAlive, NamedBody
from puna.api.shared.replies import without_empty
from puna.errors import BadRequestError
from puna.service.inference.embed import EmbedRequest
from puna.util.validation import Integer, listed

router = new_router()

_Inputs = list[str] | list[list[int]]


def as_numbers(vector: bytes) -> bytes:
    """Write a JSON array. Nine digits are enough to restore a float32 exactly."""
    count = len(vector) // 4
    return b"[%b]" % (b",".join([b"%.9g"] * count) % struct.unpack(f"<{count}f", vector))


def as_base64(vector: bytes) -> bytes:
    return b'"%b"' % base64.b64encode(vector)


def json_array(items: Iterable[bytes]) -> bytes:
    return b"[%b]" % b",".join(items)


def with_member(fields: JsonObject, key: str, value: bytes) -> EncodedJson:
    """Encode `fields`, with a first member whose value is already JSON."""
    rest = b"," + encode(fields)[1:] if fields else b"}"
    return EncodedJson(b"".join((b"{", encode(key), b":", value, rest)))


def while_client_waits(reply: Callable[[], Awaitable[JsonObject]]) -> Response:
    """The work is cancelled if its client leaves."""

    async def lines() -> AsyncGenerator[JsonObject]:
        yield await reply()

    return StreamResponse(lines(), stream=False)


def _inputs(value: object) -> _Inputs:
    if isinstance(value, str):
        return [value] if value else []
    if isinstance(value, list):
        kinds = set(map(type, value))
        if kinds <= {str}:
            return value
        lists = [value] if kinds == {int} else value
        if all(isinstance(each, list) and set(map(type, each)) == {int} for each in lists):
            return lists
    raise ValueError("must be a text, a list of texts, a list of token ids, or a list of those")


class EmbedFields(NamedBody):
    """What embedding and reranking have in common."""

    truncate: bool = True
    options: dict[str, Any] = Field(default_factory=dict)
    keep_alive: KeepAlive = None

    def request_for(self, inputs: _Inputs, **fields: Any) -> EmbedRequest:
        shared = {"truncate": self.truncate, "options": self.options, "keep_alive": self.keep_alive}
        return EmbedRequest(self.model, inputs, **(fields | shared))


class EmbedBody(EmbedFields):
    input: Annotated[_Inputs, PlainValidator(_inputs)] = Field(default_factory=list[str])
    dimensions: Integer = Field(0, ge=0, lt=2**31)

    def to_request(self) -> EmbedRequest:
        return self.request_for(self.input, dimensions=self.dimensions)


class OpenAiEmbedBody(EmbedBody):
    # Here an empty string is one input, where /api/embed takes it for none.
    input: Annotated[_Inputs, PlainValidator(_inputs), BeforeValidator(listed)] = Field(
        default_factory=list[str]
    )
    encoding_format: Annotated[
        Literal["float", "base64"], BeforeValidator(lambda name: str(name).lower() or "float")
    ] = "float"


class LegacyEmbedBody(EmbedFields):
    prompt: str = ""
    truncate: bool = False


@router.post("/api/embed")
async def embed(http: Request) -> Response:
    body = await read_body(http, EmbedBody)

    async def reply() -> JsonObject:
        outcome = await service_of(http).embedder.embed(body.to_request(), as_numbers)
        fields = {
            "model": body.model,
            "total_duration": outcome.total_duration,
            "load_duration": outcome.load_duration,
            "prompt_eval_count": outcome.tokens,
            "warnings": outcome.warnings,
        }
        return with_member(without_empty(fields), "embeddings", json_array(outcome.values))

    return while_client_waits(reply)


@router.post("/api/embeddings")
async def embed_one(http: Request) -> Response:
    body = await read_body(http, LegacyEmbedBody)
    request = body.request_for(_inputs(body.prompt), normalise=False, field_name="prompt")

    async def reply() -> JsonObject:
        outcome = await service_of(http).embedder.embed(request, as_numbers)
        vector = outcome.values[0] if outcome.values else b"[]"
        return with_member(without_empty({"warnings": outcome.warnings}), "embedding", vector)

    return while_client_waits(reply)


@router.post("/v1/embeddings")
async def openai_embed(http: Request) -> Response:
    body = await read_body(http, OpenAiEmbedBody)
    if not body.input:
        raise BadRequestError("input: must not be empty")
    convert = as_base64 if body.encoding_format == "base64" else as_numbers

    async def reply() -> JsonObject:
        outcome = await service_of(http).embedder.embed(body.to_request(), convert)
        data = json_array(
            b'{"object":"embedding","index":%d,"embedding":%b}' % item
            for item in enumerate(outcome.values)
        )
        usage = {"prompt_tokens": outcome.tokens, "total_tokens": outcome.tokens}
        fields = {"object": "list", "model": body.model, "usage": usage}
        return with_member(fields | without_empty({"warnings": outcome.warnings}), "data", data)

    return while_client_waits(reply)
