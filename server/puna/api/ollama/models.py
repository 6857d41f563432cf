"""The routes that list, show, create, copy, delete, pull and push models."""

import asyncio
import logging
import math
import time
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from fastapi import Request, Response

from puna.api.http.json_encode import JsonObject
from puna.api.http.request_body import new_router, offload_if_large, read_body, service_of
from puna.api.http.responses import StreamResponse, json_response, spooled_json_response
from puna.api.ollama.bodies import CopyBody, CreateBody, ShowBody, TransferBody, to_messages
from puna.api.shared.fields import NamedBody
from puna.api.shared.replies import placement_of, progress_lines, timestamp, without_empty
from puna.catalog.model import Model, find_pooling
from puna.chat.templates import TemplateChoices
from puna.chat.thinking import ThinkingControls
from puna.errors import ModelFileError, TemplateError
from puna.gguf.header import Array, Header, read_header
from puna.service.manage.create import CreateRequest, receive_blob
from puna.service.manage.delete import delete_model
from puna.service.manage.listing import ModelFacts, facts_of
from puna.service.manage.transfers import push_model
from puna.store.blobs import Blobs
from puna.store.manifests import PROJECTOR, WEIGHTS, StoredModel, describe_weights, message_to_json
from puna.store.modelfile import Modelfile
from puna.store.modelfile_writer import format_parameters, write_modelfile
from puna.store.names import ModelName
from puna.util.durations import MAX_DURATION_SECONDS

log = logging.getLogger(__name__)

_LEFT_OUT_KEYS = ("general.name", "tokenizer.chat_template")

router = new_router()


def describe(model: StoredModel) -> JsonObject:
    name = str(model.name)
    return {"name": name, "model": name, "digest": model.digest, "details": _details(model)}


def _list_entry(model: StoredModel, facts: ModelFacts) -> JsonObject:
    entry = describe(model) | {"size": model.size, "modified_at": timestamp(model.modified_at)}
    lengths = {"context_length": facts.context_length, "embedding_length": facts.embedding_length}
    entry["details"] = _details(model) | without_empty(lengths)
    return entry | without_empty({"capabilities": list(facts.capabilities)})


def show_model(
    model: Model,
    choices: TemplateChoices,
    thinking: ThinkingControls | None,
    blobs: Blobs,
    verbose: bool,
) -> JsonObject:
    """With `verbose`, the GGUF's arrays are iterators."""
    recipe, header, choice = model.recipe, model.header, choices.usual
    warnings = choice.warnings(has_system=bool(recipe.system))
    template, origin = choice.template.source, str(choice.template.origin)
    if header.is_embedder:
        _, warnings = find_pooling(header)
        template, origin = "{{ .Prompt }}", "none"  # This is how Ollama shows no template.
    optional = {
        "system": recipe.system,
        "license": "\n".join(recipe.licenses),
        "messages": list(map(message_to_json, recipe.messages)),
        "parameters": format_parameters(recipe.parameters),
        **{key: recipe.config.get(key) for key in ("renderer", "parser", "requires")},
        "warnings": _file_warnings(model) + warnings,
        "thinking": thinking and asdict(thinking),
        "projector_info": _projector_info(model, blobs, verbose),
        "draft": _draft_info(model),
    }
    weights = recipe.file(WEIGHTS)
    return without_empty(optional) | {
        "modelfile": _modelfile(model, blobs),
        "template": template,
        "template_source": origin,
        "details": _details(model.stored) | {"parent_model": weights.parent if weights else ""},
        "model_info": _model_info(header, verbose),
        "tensors": [
            {"name": tensor.name, "type": tensor.type_name, "shape": tensor.shape}
            for tensor in header.tensors
        ],
        "capabilities": list(facts_of(model, choices).capabilities),
        "modified_at": timestamp(model.stored.modified_at),
    }


def _file_warnings(model: Model) -> list[str]:
    if not model.ollama_layout:
        return model.repairs
    if not model.ollama_layout.translation:
        return [model.ollama_layout.refusal]
    return [
        *model.repairs,
        f"This GGUF is in Ollama's own layout for {model.ollama_layout.family}, so Puna runs it "
        f"through a translation, which it keeps in {model.weights.path.parent}.",
    ]


def _details(model: StoredModel) -> JsonObject:
    """Types are checked, as one odd config would make a typed client refuse the whole list."""
    config = model.recipe.config
    families = config.get("model_families")

    def text(key: str) -> str:
        value = config.get(key)
        return value if isinstance(value, str) else ""

    return {
        "parent_model": "",  # As in Ollama, only /api/show names it.
        "format": text("model_format"),
        "family": text("model_family"),
        "families": list(map(str, families)) if isinstance(families, list) else [],
        "parameter_size": text("model_type"),
        "quantization_level": text("file_type"),
    }


def _projector_info(model: Model, blobs: Blobs, verbose: bool) -> JsonObject:
    layer = model.recipe.file(PROJECTOR)
    try:
        return _model_info(read_header(blobs.path(layer.digest)), verbose) if layer else {}
    except (ModelFileError, OSError) as error:
        log.warning("%s: its projector cannot be read (%s)", model.name, error)
        return {}


def _draft_info(model: Model) -> JsonObject:
    if not model.draft:
        return {"kind": "mtp"} if model.weights.has_heads else {}
    details = describe_weights(model.draft.header)
    return {
        "kind": "mtp" if model.draft.file.is_heads else "model",
        "architecture": details["model_family"],
        "parameter_size": details["model_type"],
        "quantization_level": details["file_type"],
    }


def _modelfile(model: Model, blobs: Blobs) -> str:
    recipe = model.recipe
    projectors = (blobs.path(each.digest) for each in recipe.files if each.media_type == PROJECTOR)
    weights = model.split_blobs or [model.header.path]
    modelfile = Modelfile(
        sources=[str(path) for path in (*weights, *projectors)],
        adapters=[str(adapter.path) for adapter in model.adapters],
        drafts=[str(blobs.path(each.digest)) for each in recipe.drafts],
        template=recipe.template or None,
        system=recipe.system or None,
        licenses=recipe.licenses,
        messages=recipe.messages,
        parameters=recipe.parameters,
        renderer=recipe.config.get("renderer"),
        parser=recipe.config.get("parser"),
        requires=recipe.config.get("requires"),
    )
    hint = f"# To build on this model, replace FROM with: FROM {model.name}\n\n"
    return hint + write_modelfile(modelfile)


def _model_info(header: Header, verbose: bool) -> JsonObject:
    def shown(key: str, value: Any) -> Any:
        if isinstance(value, Array):
            return map(shown_item, header.each_item(key)) if verbose else None
        # Seven digits is all that a float32 has, and JSON has no NaN.
        if isinstance(value, float):
            return float(f"{value:.7g}") if math.isfinite(value) else None
        return value

    def shown_item(item: Any) -> Any:
        return [] if isinstance(item, Array) else shown("", item)

    info = {key: shown(key, v) for key, v in header.metadata.items() if key not in _LEFT_OUT_KEYS}
    return info | {"general.parameter_count": header.parameter_count}


@router.api_route("/api/tags", methods=["GET", "HEAD"])
async def tags(request: Request) -> Response:
    service = service_of(request)
    models = await asyncio.to_thread(service.store.list)
    facts = await service.lister.facts(models)
    return json_response({"models": list(map(_list_entry, models, facts))})


@router.get("/api/ps")
async def running(request: Request) -> Response:
    loaded_models = [m for m in service_of(request).pool.loaded_models if m.worker.is_loaded]
    models = [
        {
            **describe(loaded.model.stored),
            "size": loaded.worker.footprint.total_bytes,
            "size_vram": loaded.worker.footprint.gpu_bytes,
            "placement": placement_of(loaded.worker.footprint),
            "context_length": loaded.num_ctx,
            "expires_at": timestamp(min(loaded.expires_at, time.time() + MAX_DURATION_SECONDS)),
        }
        for loaded in sorted(loaded_models, key=lambda loaded: -loaded.expires_at)
    ]
    return json_response({"models": models})


@router.post("/api/show")
async def show(request: Request) -> Response:
    body, service = await read_body(request, ShowBody), service_of(request)
    model = await service.catalog.describe(body.model)
    choices = await service.templating.choices(model)
    thinking = None
    if not model.header.is_embedder:
        with suppress(TemplateError):  # The warnings say what is wrong with the template.
            thinking = await service.templating.thinking_controls(choices.for_needs({"thinking"}))
    respond = spooled_json_response if body.verbose else json_response
    return await asyncio.to_thread(
        lambda: respond(show_model(model, choices, thinking, service.store.blobs, body.verbose))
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


@router.post("/api/create")
async def create(request: Request) -> Response:
    body = await read_body(request, CreateBody)
    messages = await offload_if_large(request, lambda: list(to_messages(body.messages)))
    creation = CreateRequest(
        body.model,
        base=body.base,
        files=body.files,
        adapters=body.adapters,
        draft=body.draft,
        draft_files=body.draft_files,
        quantize=body.quantize.strip(),
        draft_quantize=body.draft_quantize.strip(),
        template=body.template,
        system=body.system,
        licenses=body.license,
        parameters=body.parameters,
        messages=messages,
        config={"renderer": body.renderer, "parser": body.parser, "requires": body.requires},
    )
    service = service_of(request)
    progress = service.retention.reviewing_after(service.creator.create(creation))
    return StreamResponse(progress_lines(progress), stream=body.stream)


@router.post("/api/pull")
async def pull(request: Request) -> Response:
    body, service = await read_body(request, TransferBody), service_of(request)
    progress = service.puller.pull(body.model, insecure=body.insecure)
    progress = service.retention.reviewing_after(progress)
    return StreamResponse(progress_lines(progress), stream=body.stream)


@router.post("/api/me")
async def account(_: Request) -> Response:
    """`ollama push` stops if this fails. To clients, an empty name means "not signed in"."""
    return json_response({"name": "", "email": ""})


@router.post("/api/push")
async def push(request: Request) -> Response:
    body, service = await read_body(request, TransferBody), service_of(request)
    progress = push_model(service.store, service.settings, body.model, insecure=body.insecure)
    return StreamResponse(progress_lines(progress), stream=body.stream)
