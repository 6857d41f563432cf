"""Tokenize and detokenize, in llama-server's format."""

import asyncio
from collections.abc import Iterator

from fastapi import Request, Response

from puna.api.http.request_body import new_router, read_body, service_of
from puna.api.http.responses import json_response, spooled_json_response
from puna.messages.worker import Tokenize
from puna.service.inference.load_request import named_or_only_model, with_vocabulary
from puna.util.validation import Fields, Integer

_MAX_TOKENS_ON_LOOP = 2**13

router = new_router()


class TokenizeBody(Fields):
    model: str = ""
    content: str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Fields):
    model: str = ""
    tokens: list[Integer]


@router.post("/tokenize")
@router.post("/api/tokenize")
async def tokenize(request: Request) -> Response:
    body, service = await read_body(request, TokenizeBody), service_of(request)
    model = await named_or_only_model(body.model, service.catalog, service.pool)
    job = Tokenize(body.content, body.add_special, body.parse_special, body.with_pieces)
    tokens, pieces = await with_vocabulary(model, service.pool, lambda worker: worker.call(job))
    entries: Iterator[object] = iter(tokens)
    if body.with_pieces:
        pairs = zip(tokens, pieces, strict=True)
        entries = ({"id": id_, "piece": _shown(piece)} for id_, piece in pairs)
    if len(tokens) > _MAX_TOKENS_ON_LOOP:
        return await asyncio.to_thread(spooled_json_response, {"tokens": entries})
    return json_response({"tokens": list(entries)})


@router.post("/detokenize")
@router.post("/api/detokenize")
async def detokenize(request: Request) -> Response:
    body, service = await read_body(request, DetokenizeBody), service_of(request)
    model = await named_or_only_model(body.model, service.catalog, service.pool)
    text = await with_vocabulary(model, service.pool, lambda worker: worker.detokenize(body.tokens))
    return json_response({"content": text})


def _shown(piece: bytes) -> str | list[int]:
    """Return the piece's text, or its bytes if it is only part of a character."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
