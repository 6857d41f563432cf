"""Whether the server is up, and what it is doing: /health, /slots and /metrics."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from fastapi import Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from puna.api.http.guards import lacks_key
from puna.api.http.json_encode import JsonObject
from puna.api.http.request_body import new_router, service_of
from puna.api.http.responses import json_response
from puna.config import OLLAMA_VERSION
from puna.errors import WorkerDiedError
from puna.messages.generate import SlotState
from puna.messages.worker import CountCells, ListSlots
from puna.metrics import REGISTRY
from puna.pool.loaded_models import LoadedModel
from puna.pool.worker_client import WorkerClient

router = new_router()

_WORKER_TIMEOUT_SECONDS = 1  # A worker that takes longer to answer is reported without its slots.
_GAUGES = {
    "puna_replicas": "Workers that have the model loaded: one, unless on a cluster.",
    "puna_requests_running": "Requests that have a slot.",
    "puna_requests_queued": "Requests that wait for a slot.",
    "puna_kv_used_tokens": "Tokens in the KV cache; a shared one counts once.",
    "puna_kv_capacity_tokens": "The KV cache's present size, which grows on demand.",
    "puna_model_memory_bytes": "Weights, KV cache and buffers, in RAM and on GPUs.",
}


@dataclass(frozen=True, slots=True)
class Occupancy:
    slots_idle: int
    slots_processing: int
    queued: int
    kv_capacity: int


def occupancies(worker: WorkerClient, slots: int) -> list[Occupancy]:
    """Return the load of each of the worker's replicas, from the front's own counts."""
    slots = slots if worker.is_ready else 0
    found = []
    for share in worker.replica_loads:
        busy = min(share.active_requests, slots) if worker.has_slots else share.active_requests
        found.append(
            Occupancy(max(slots - busy, 0), busy, share.active_requests - busy, share.cells)
        )
    return found


@router.api_route("/", methods=["GET", "HEAD"])
async def root(_: Request) -> Response:
    return PlainTextResponse("Ollama is running")


@router.api_route("/api/version", methods=["GET", "HEAD"])
async def version(_: Request) -> Response:
    return json_response({"version": OLLAMA_VERSION})


@router.api_route("/health", methods=["GET", "HEAD"])
async def health(request: Request) -> Response:
    """This uses the front's own counts, so it never waits for a worker."""
    service = service_of(request)
    models = [_health_of(each, service.settings.slots) for each in service.pool.loaded_models]
    totals = {
        key: sum(model[key] for model in models) for key in ("slots_idle", "slots_processing")
    }
    named = {} if lacks_key(request.scope) else {"models": models}
    return json_response({"status": "ok", **totals, **named})


def _health_of(loaded_model: LoadedModel, slots: int) -> JsonObject:
    worker = loaded_model.worker
    each = [asdict(occupancy) for occupancy in occupancies(worker, slots)]
    replicas = [
        {"node": share.node, **counts}
        for share, counts in zip(worker.replica_loads, each, strict=True)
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
    loaded_models = service_of(request).pool.loaded_models
    per_model = await asyncio.gather(*map(slot_states, loaded_models))
    pairs = zip(loaded_models, per_model, strict=True)
    return json_response(
        [{"model": each.model.name, **_slot(state)} for each, states in pairs for state in states]
    )


async def slot_states(loaded_model: LoadedModel) -> list[SlotState]:
    if not loaded_model.worker.is_loaded:
        return []
    try:
        async with asyncio.timeout(_WORKER_TIMEOUT_SECONDS):
            return await loaded_model.worker.call(ListSlots())
    except WorkerDiedError:
        return []
    except TimeoutError:
        return [SlotState(0, "unresponsive", 0)]


def _slot(state: SlotState) -> JsonObject:
    if state.state == "unresponsive":
        return {"state": state.state} | ({"node": state.node} if state.node else {})
    line = asdict(state) | {"is_processing": state.state != "idle"}
    del line["ticket"], line["phase_ns"]
    if not state.node:
        del line["node"]
    return line


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    service = service_of(request)
    workers = [each.worker for each in service.pool.loaded_models if each.worker.is_loaded]
    slot_count = service.settings.slots
    readings = await asyncio.gather(*(_read_gauges(worker, slot_count) for worker in workers))
    by_model: dict[str, Counter[str]] = {}
    # A name has two workers for a while after it gets new weights.
    for worker, reading in zip(workers, readings, strict=True):
        by_model.setdefault(worker.name, Counter()).update(reading)
    # A hundred models make 8,000 lines, and replies should not wait while those are written.
    counters = await asyncio.to_thread(generate_latest, REGISTRY)
    page = counters + generate_latest(_Gauges(by_model))
    return Response(page, media_type=CONTENT_TYPE_PLAIN_0_0_4)


async def _read_gauges(worker: WorkerClient, slots: int) -> dict[str, int]:
    running = sum(each.slots_processing for each in occupancies(worker, slots))
    reading = {
        "puna_replicas": len(worker.replica_loads) if worker.is_ready else 0,
        "puna_requests_running": running,
        "puna_requests_queued": max(0, worker.active_requests - running),
        "puna_kv_capacity_tokens": worker.footprint.cells,
        "puna_model_memory_bytes": worker.footprint.total_bytes,
    }
    try:
        async with asyncio.timeout(_WORKER_TIMEOUT_SECONDS):
            return reading | {"puna_kv_used_tokens": await worker.call(CountCells())}
    except (WorkerDiedError, TimeoutError):
        return reading


@dataclass(frozen=True)
class _Gauges(Collector):
    by_model: dict[str, Counter[str]]

    def collect(self) -> Iterator[GaugeMetricFamily]:
        for name, meaning in _GAUGES.items():
            gauge = GaugeMetricFamily(name, meaning, labels=["model"])
            for model, reading in self.by_model.items():
                if name in reading:
                    gauge.add_metric([model], reading[name])
            yield gauge
