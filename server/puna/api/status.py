"""Is the server up, and what is it doing?"""

import asyncio
from dataclasses import asdict

from fastapi import Request, Response
from fastapi.responses import PlainTextResponse

from puna.api.bodies import service_of
from puna.api.encoding import JsonObject
from puna.api.guards import lacks_key
from puna.api.occupancy import occupancies
from puna.api.responses import json_response
from puna.api.routing import new_router
from puna.config import OLLAMA_VERSION
from puna.errors import WorkerDiedError
from puna.pool.residents import LoadedModel
from puna.service.catalog import Model
from puna.types import SlotState

_SLOTS_TIMEOUT_SECONDS = 1

router = new_router()


@router.api_route("/", methods=["GET", "HEAD"])
async def root(_: Request) -> Response:
    return PlainTextResponse("Ollama is running")


@router.api_route("/api/version", methods=["GET", "HEAD"])
async def version(_: Request) -> Response:
    return json_response({"version": OLLAMA_VERSION})


@router.api_route("/health", methods=["GET", "HEAD"])
async def health(request: Request) -> Response:
    """From the front's own counts, so it never waits for a worker."""
    service = service_of(request)
    models = [_health_of(each, service.settings.slots) for each in service.pool.loaded_models]
    totals = {
        key: sum(model[key] for model in models) for key in ("slots_idle", "slots_processing")
    }
    named = {} if lacks_key(request.scope) else {"models": models}
    return json_response({"status": "ok", **totals, **named})


def _health_of(loaded_model: LoadedModel[Model], slots: int) -> JsonObject:
    worker = loaded_model.worker
    each = [asdict(occupancy) for occupancy in occupancies(worker, slots)]
    replicas = [
        {"node": share.node, **counts}
        for share, counts in zip(worker.shares, each, strict=True)
        if share.node
    ]
    return {
        "model": loaded_model.model.name,
        "state": "ready" if worker.is_ready else "loading",
        **{key: sum(counts[key] for counts in each) for key in each[0]},
        **({"replicas": replicas} if replicas else {}),
    }


@router.get("/slots")
async def slots(request: Request) -> Response:
    loaded_models = [
        each for each in service_of(request).pool.loaded_models if each.worker.is_loaded
    ]
    per_model = await asyncio.gather(*map(_slots_of, loaded_models))
    return json_response([slot for model_slots in per_model for slot in model_slots])


async def _slots_of(loaded_model: LoadedModel[Model]) -> list[JsonObject]:
    name = loaded_model.model.name
    try:
        async with asyncio.timeout(_SLOTS_TIMEOUT_SECONDS):
            states = await loaded_model.worker.slots()
    except WorkerDiedError:
        return []
    except TimeoutError:
        return [{"model": name, "state": "unresponsive"}]
    return [{"model": name, **_slot(state)} for state in states]


def _slot(state: SlotState) -> JsonObject:
    if state.state == "unresponsive":
        return {"state": state.state, "node": state.node}
    line = asdict(state) | {"is_processing": state.state != "idle"}
    if not state.node:
        del line["node"]
    return line
