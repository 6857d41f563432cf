"""/api/rerank and /v1/rerank, in the format that Cohere, Jina and llama-server share."""

from typing import Annotated

from fastapi import Request, Response
from pydantic import BeforeValidator, Field

from puna.api.bodies import read_body, service_of
from puna.api.embeddings import EmbedFields
from puna.api.encoding import JsonObject
from puna.api.responses import without_empty
from puna.api.routing import new_router
from puna.api.vectors import while_client_waits
from puna.service.embedding import EmbedRequest
from puna.validation import Integer

router = new_router()


def _text_of(document: object) -> object:
    return document.get("text", document) if isinstance(document, dict) else document


class RerankBody(EmbedFields):
    query: str = Field(min_length=1)
    documents: list[Annotated[str, BeforeValidator(_text_of)]]
    top_n: Integer = Field(0, ge=0)  # 0 for all
    return_documents: bool = False


@router.post("/api/rerank")
@router.post("/v1/rerank")
async def rerank(http: Request) -> Response:
    body = await read_body(http, RerankBody)
    request = EmbedRequest(
        body.model,
        body.documents,
        body.query,
        truncate=body.truncate,
        options=body.options,
        keep_alive=body.keep_alive,
        field_name="documents",
    )

    def result(index: int, score: float) -> JsonObject:
        document = {"document": {"text": body.documents[index]}} if body.return_documents else {}
        return {"index": index, "relevance_score": score, **document}

    async def reply() -> JsonObject:
        outcome = await service_of(http).embedder.rank(request)
        ranked = sorted(enumerate(outcome.values), key=lambda pair: -pair[1])
        optional = {
            "total_duration": outcome.total_duration,
            "load_duration": outcome.load_duration,
            "warnings": outcome.warnings,
        }
        return {
            "model": body.model,
            "results": [result(*pair) for pair in ranked[: body.top_n or None]],
            "usage": {"prompt_tokens": outcome.tokens, "total_tokens": outcome.tokens},
            **without_empty(optional),
        }

    return while_client_waits(reply)
