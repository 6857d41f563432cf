"""/metrics: the counters, and gauges that are read from the pool at each scrape."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from fastapi import Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from puna.api.bodies import service_of
from puna.api.occupancy import occupancies
from puna.api.routing import new_router
from puna.errors import WorkerDiedError
from puna.metrics import REGISTRY
from puna.worker.handle import WorkerClient

_SCRAPE_TIMEOUT_SECONDS = 1
_GAUGES = {
    "puna_replicas": "Workers that have the model loaded: one, unless on a cluster.",
    "puna_requests_running": "Requests that have a slot.",
    "puna_requests_queued": "Requests that wait for a slot.",
    "puna_kv_used_tokens": "Tokens in the KV cache; a shared one counts once.",
    "puna_kv_capacity_tokens": "The KV cache's present size, which grows on demand.",
    "puna_model_memory_bytes": "Weights, KV cache and buffers, in RAM and on GPUs.",
}

router = new_router()


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    service = service_of(request)
    workers = [each.worker for each in service.pool.loaded_models if each.worker.is_loaded]
    readings = await asyncio.gather(
        *(_read_gauges(each, service.settings.slots) for each in workers)
    )
    by_model: dict[str, Counter[str]] = {}
    # A name has two workers for a while after it gets new weights.
    for worker, reading in zip(workers, readings, strict=True):
        by_model.setdefault(worker.name, Counter()).update(reading)
    # A hundred models are 8,000 lines, which replies should not wait for.
    counters = await asyncio.to_thread(generate_latest, REGISTRY)
    page = counters + generate_latest(_Gauges(by_model))
    return Response(page, media_type=CONTENT_TYPE_PLAIN_0_0_4)


async def _read_gauges(worker: WorkerClient, slots: int) -> dict[str, int]:
    running = sum(each.slots_processing for each in occupancies(worker, slots))
    reading = {
        "puna_replicas": len(worker.shares) if worker.is_ready else 0,
        "puna_requests_running": running,
        "puna_requests_queued": max(0, worker.generating - running),
        "puna_kv_capacity_tokens": worker.footprint.cells,
        "puna_model_memory_bytes": worker.footprint.total_bytes,
    }
    try:
        async with asyncio.timeout(_SCRAPE_TIMEOUT_SECONDS):
            return reading | {"puna_kv_used_tokens": await worker.used_cells()}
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
