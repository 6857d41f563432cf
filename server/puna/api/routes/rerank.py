"""The routes that rerank, in the shapes of Cohere, Jina and Text Embeddings Inference (TEI)."""

import math
from typing import Annotated, Literal

from fastapi import Request, Response
from pydantic import BeforeValidator, Field

from puna.api.http.json_encode import EncodedJson, JsonObject, join_yielding, pieces_of
from puna.api.http.request_body import new_router, read_body, service_of
from puna.api.routes.embeddings import EmbedFields, while_client_waits
from puna.api.shared.replies import new_id, without_empty
from puna.errors import BadRequestError
from puna.service import Service
from puna.service.inference.embed import EmbedResult
from puna.service.manage.default_model import named_or_only_capable
from puna.util.validation import Integer, in_lower_case

# llama.cpp ends these architectures' classifiers with a softmax. The others give a logit.
_GIVE_PROBABILITIES = ("qwen3", "qwen3vl")

router = new_router()


def _text_of(document: object) -> object:
    return document.get("text", document) if isinstance(document, dict) else document


class RerankBody(EmbedFields):
    query: str = Field(min_length=1)
    documents: list[Annotated[str, BeforeValidator(_text_of)]] | None = None
    top_n: Integer = Field(0, ge=0)  # 0 means all.
    return_documents: bool = False
    max_tokens_per_doc: Annotated[Integer, Field(ge=1)] | None = None
    # A request with `texts` is TEI's, and these are its fields.
    texts: list[str] | None = None
    return_text: bool = False
    raw_scores: bool = False
    truncation_direction: Annotated[Literal["right"], BeforeValidator(in_lower_case)] = "right"

    @property
    def inputs(self) -> list[str]:
        return self.documents or self.texts or []

    def best_first(self, scores: list[float]) -> list[tuple[int, float]]:
        return sorted(enumerate(scores), key=lambda pair: -pair[1])[: self.top_n or None]


@router.post("/api/rerank")
@router.post("/v1/rerank")
@router.post("/v2/rerank")
@router.post("/rerank")
async def rerank(http: Request) -> Response:
    body, service = await read_body(http, RerankBody), service_of(http)
    if (body.documents is None) == (body.texts is None):
        raise BadRequestError("documents: give either these or texts")
    body.model = await named_or_only_capable(body.model, "rerank", service)
    request = body.request_for(
        body.inputs,
        query=body.query,
        document_limit=body.max_tokens_per_doc,
        field_name="documents" if body.texts is None else "texts",
    )

    async def reply() -> JsonObject:
        outcome = await service.embedder.rank(request)
        if body.texts is None:
            return _results(body, outcome)
        return await _tei_ranks(body, outcome.values, service)

    return while_client_waits(reply)


def _results(body: RerankBody, outcome: EmbedResult[float]) -> JsonObject:
    """Cohere's clients read `id` and `meta`, and Jina's read `usage`."""

    def result(index: int, score: float) -> JsonObject:
        document = {"document": {"text": body.inputs[index]}} if body.return_documents else {}
        return {"index": index, "relevance_score": score, **document}

    optional = {
        "total_duration": outcome.total_duration,
        "load_duration": outcome.load_duration,
        "warnings": outcome.warnings,
    }
    return {
        "id": new_id("rerank-"),
        "object": "list",
        "model": body.model,
        "results": [result(*pair) for pair in body.best_first(outcome.values)],
        "usage": {"prompt_tokens": outcome.tokens, "total_tokens": outcome.tokens},
        "meta": {"tokens": {"input_tokens": outcome.tokens}, "warnings": outcome.warnings},
        **without_empty(optional),
    }


async def _tei_ranks(body: RerankBody, scores: list[float], service: Service) -> JsonObject:
    """TEI answers with a bare list, whose scores are from 0 to 1 unless they are to be raw."""
    model = await service.catalog.describe(body.model)
    is_final = body.raw_scores or model.header.architecture in _GIVE_PROBABILITIES
    ranks = (
        {"index": index, "score": score if is_final else _sigmoid(score)}
        | ({"text": body.inputs[index]} if body.return_text else {})
        for index, score in body.best_first(scores)
    )
    return EncodedJson(await join_yielding(pieces_of(ranks)))


def _sigmoid(logit: float) -> float:
    return (1 + math.tanh(logit / 2)) / 2  # Unlike `exp`, this cannot overflow.
