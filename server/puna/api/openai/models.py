"""/v1/models, for OpenAI's clients and for Anthropic's, which use the same paths."""

import asyncio

from fastapi import Request, Response

from puna.api.http.json_encode import JsonObject
from puna.api.http.request_body import new_router, service_of
from puna.api.http.responses import json_response
from puna.api.shared.replies import timestamp, without_empty
from puna.store.manifests import StoredModel
from puna.store.names import ModelName

router = new_router("/v1")


@router.get("/models")
async def list_models(http: Request) -> Response:
    service = service_of(http)
    stored = await asyncio.to_thread(service.store.list)
    lengths = await service.context_lengths.of_all(stored)
    models = [
        _entry(str(model.name), model, length, http)
        for model, length in zip(stored, lengths, strict=True)
    ]
    return json_response({"object": "list", "data": models, "has_more": False})


@router.get("/models/{name:path}")
async def show_model(http: Request, name: str) -> Response:
    if not name:
        return await list_models(http)
    service = service_of(http)
    model = await asyncio.to_thread(service.store.read, ModelName.parse(name))
    return json_response(_entry(name, model, await service.context_lengths.of_stored(model), http))


def _entry(name: str, model: StoredModel, context_length: int | None, http: Request) -> JsonObject:
    entry: JsonObject = {"id": name}
    if "anthropic-version" in http.headers:
        entry |= {"type": "model", "display_name": name, "lifecycle": "active"}
        entry |= {"created_at": timestamp(model.modified_at)}
        entry |= without_empty({"max_input_tokens": context_length})
    else:
        created_at = int(model.modified_at)
        entry |= {"object": "model", "created": created_at, "owned_by": model.name.namespace}
    return entry | without_empty({"context_length": context_length})
