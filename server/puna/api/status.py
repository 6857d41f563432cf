"""Is the server up, and what is it doing?"""

import asyncio
from dataclasses import asdict

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

from puna.api.bodies import service_of
from puna.api.guards import lacks_key
from puna.api.responses import Line, json_response
from puna.config import OLLAMA_VERSION
from puna.errors import WorkerDiedError
from puna.pool import Resident
from puna.service.catalog import Model
from puna.types import SlotState
from puna.worker.handle import Worker
from puna.worker.link import Share

_SLOTS_PATIENCE_SECONDS = 1

router = APIRouter()


@router.api_route("/", methods=["GET", "HEAD"])
async def root() -> Response:
    return PlainTextResponse("Ollama is running")


@router.api_route("/api/version", methods=["GET", "HEAD"])
async def version() -> Response:
    return json_response({"version": OLLAMA_VERSION})


@router.api_route("/health", methods=["GET", "HEAD"])
async def health(request: Request) -> Response:
    """From the front's own counts, so it never waits for a worker."""
    service = service_of(request)
    models = [_health_of(each, service.settings.slots) for each in service.pool.residents]
    totals = {
        key: sum(model[key] for model in models) for key in ("slots_idle", "slots_processing")
    }
    named = {} if lacks_key(request.scope) else {"models": models}
    return json_response({"status": "ok", **totals, **named})


def _health_of(resident: Resident[Model], slots: int) -> Line:
    worker = resident.worker
    each = [_occupancy(worker, share, slots) for share in worker.shares]
    replicas = [
        {"node": share.node, **counts}
        for share, counts in zip(worker.shares, each, strict=True)
        if share.node
    ]
    return {
        "model": resident.model.name,
        "state": "ready" if worker.is_ready else "loading",
        **{key: sum(counts[key] for counts in each) for key in each[0]},
        **({"replicas": replicas} if replicas else {}),
    }


def _occupancy(worker: Worker, share: Share, slots: int) -> dict[str, int]:
    slots = slots if worker.is_ready else 0
    if worker.load.engine and worker.load.engine.embedding:  # it takes every request at once
        slots = max(slots, share.generating)
    processing = min(share.generating, slots)
    return {
        "slots_idle": slots - processing,
        "slots_processing": processing,
        "queued": share.generating - processing,
        "kv_capacity": share.cells,
    }


@router.get("/slots")
async def slots(request: Request) -> Response:
    residents = [each for each in service_of(request).pool.residents if each.worker.is_loaded]
    per_model = await asyncio.gather(*map(_slots_of, residents))
    return json_response([slot for model_slots in per_model for slot in model_slots])


async def _slots_of(resident: Resident[Model]) -> list[Line]:
    name = resident.model.name
    try:
        async with asyncio.timeout(_SLOTS_PATIENCE_SECONDS):
            states = await resident.worker.slots()
    except WorkerDiedError:
        return []
    except TimeoutError:
        return [{"model": name, "state": "unresponsive"}]
    return [{"model": name, **_slot(state)} for state in states]


def _slot(state: SlotState) -> Line:
    if state.state == "unresponsive":
        return {"state": state.state, "node": state.node}
    line = asdict(state) | {"is_processing": state.state != "idle"}
    if not state.node:
        del line["node"]
    return line
