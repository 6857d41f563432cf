"""The routes that manage models."""

import asyncio
import time

from fastapi import Request, Response

from puna.api.bodies import read_body, service_of
from puna.api.ollama.descriptions import describe, show_model
from puna.api.ollama.wire import CopyBody, NamedBody, ShowBody
from puna.api.responses import json_response, timestamp
from puna.api.routing import new_router
from puna.api.spooling import spooled_json_response
from puna.durations import LONGEST_SECONDS
from puna.service.deletion import delete_model
from puna.service.uploading import receive_blob
from puna.store.names import ModelName

router = new_router()


@router.api_route("/api/tags", methods=["GET", "HEAD"])
async def tags(request: Request) -> Response:
    models = [
        describe(model) | {"size": model.size, "modified_at": timestamp(model.modified_at)}
        for model in await asyncio.to_thread(service_of(request).store.list)
    ]
    return json_response({"models": models})


@router.get("/api/ps")
async def running(request: Request) -> Response:
    loaded_models = [
        each for each in service_of(request).pool.loaded_models if each.worker.is_loaded
    ]
    models = [
        describe(loaded_model.model.stored)
        | {
            "size": loaded_model.worker.footprint.total_bytes,
            "size_vram": loaded_model.worker.footprint.gpu_bytes,
            "context_length": loaded_model.num_ctx,
            "expires_at": timestamp(min(loaded_model.expires_at, time.time() + LONGEST_SECONDS)),
        }
        for loaded_model in sorted(loaded_models, key=lambda loaded_model: -loaded_model.expires_at)
    ]
    return json_response({"models": models})


@router.post("/api/show")
async def show(request: Request) -> Response:
    body, service = await read_body(request, ShowBody), service_of(request)
    model = await service.catalog.describe(body.model)
    choices = await service.templating.choices(model)
    respond = spooled_json_response if body.verbose else json_response
    return await asyncio.to_thread(
        lambda: respond(show_model(model, choices, service.store.blobs, body.verbose))
    )


@router.head("/api/blobs/{digest}")
async def has_blob(request: Request, digest: str) -> Response:
    return Response(status_code=200 if service_of(request).store.blobs.has(digest) else 404)


@router.post("/api/blobs/{digest}")
async def add_blob(request: Request, digest: str) -> Response:
    size = int(request.headers.get("content-length", 0))
    is_new = await receive_blob(service_of(request).store, digest, request.stream(), size)
    return Response(status_code=201 if is_new else 200)


@router.post("/api/copy")
async def copy(request: Request) -> Response:
    body = await read_body(request, CopyBody)
    names = map(ModelName.parse, (body.source, body.destination))
    await asyncio.to_thread(service_of(request).store.copy, *names)
    await service_of(request).retention.review()
    return Response()


@router.delete("/api/delete")
async def delete(request: Request) -> Response:
    body, service = await read_body(request, NamedBody), service_of(request)
    await delete_model(service, body.model)
    return Response()
