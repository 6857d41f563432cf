"""Is the server up, and what is it doing?"""

import asyncio
from dataclasses import asdict

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

from puna.api.bodies import service_of
from puna.api.responses import Line, json_response
from puna.config import OLLAMA_VERSION
from puna.errors import WorkerDiedError
from puna.pool import Resident
from puna.service.catalog import Model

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
    models: list[Line] = []
    for resident in service.pool.residents:
        worker = resident.worker
        slots = service.settings.slots if worker.is_loaded else 0
        if worker.load.engine and worker.load.engine.embedding:  # it takes every request at once
            slots = max(slots, worker.generating)
        processing = min(worker.generating, slots)
        models.append({
            "model": resident.model.name,
            "state": "ready" if worker.is_loaded else "loading",
            "slots_idle": slots - processing,
            "slots_processing": processing,
            "queued": worker.generating - processing,
            "kv_capacity": worker.footprint.cells,
        })  # fmt: skip
    totals = {
        key: sum(model[key] for model in models) for key in ("slots_idle", "slots_processing")
    }
    return json_response({"status": "ok", **totals, "models": models})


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
    return [
        {"model": name, **asdict(state), "is_processing": state.state != "idle"} for state in states
    ]
