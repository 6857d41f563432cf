"""/api/activity, which `puna top` polls: the models, their requests, and the latest misses.

Like /slots, it has lengths and times but no text. Where a prompt parted from an earlier one is
told only to clients that share its cache.
"""

import asyncio
import time
from collections.abc import Iterator

from fastapi import Request, Response

from puna.api.cache_owners import client_owner
from puna.api.http.access_log import keep_out_of_log
from puna.api.http.json_encode import JsonObject
from puna.api.http.request_body import new_router, service_of
from puna.api.http.responses import json_response
from puna.api.routes.status import occupancies, slot_states
from puna.messages.generate import SlotState
from puna.pool.loaded_models import LoadedModel
from puna.service.inference.activity import Miss, Tracked

_PHASES = {"reading": "prefill", "generating": "decode"}

router = new_router()


@router.get("/api/activity")
async def activity(http: Request) -> Response:
    service = service_of(http)
    models, slots = service.pool.loaded_models, service.settings.slots
    states = dict(zip(models, await asyncio.gather(*map(slot_states, models)), strict=True))
    current = service.generator.activity
    held = {state.ticket: state for each in states.values() for state in each}
    requests = [
        _request(tracked, held.get(tracked.ticket), states)
        for tracked in current.requests.values()
        if not tracked.is_computed
    ]
    requests += [row for each in models for row in _other_jobs(each, states[each])]
    owner = client_owner(http)
    keep_out_of_log(http.scope)
    return json_response(
        {
            "models": [_model(each, states[each], slots) for each in models],
            "requests": requests,
            "misses": [_miss(each, owner) for each in current.misses],
        }
    )


def _is_silent(states: list[SlotState]) -> bool:
    return any(state.state == "unresponsive" for state in states)


def _model(loaded: LoadedModel, states: list[SlotState], slots: int) -> JsonObject:
    worker, loads = loaded.worker, occupancies(loaded.worker, slots)
    state = "ready" if worker.is_ready else "loading"
    return {
        "model": loaded.model.name,
        "state": "unresponsive" if _is_silent(states) else state,
        "size": worker.footprint.total_bytes,
        "size_vram": worker.footprint.gpu_bytes,
        "kv_capacity": sum(each.kv_capacity for each in loads),
        "slots_processing": sum(each.slots_processing for each in loads),
        "slots_idle": sum(each.slots_idle for each in loads),
        "queued": sum(each.queued for each in loads),
    }


def _request(
    tracked: Tracked, slot: SlotState | None, states: dict[LoadedModel, list[SlotState]]
) -> JsonObject:
    row = {
        "id": tracked.ticket,
        "model": tracked.model.name,
        "seconds": time.monotonic() - tracked.started_at,
    }
    if slot and slot.state in _PHASES:  # A slot that is just being taken is still idle.
        return row | _progress(slot)
    if not tracked.worker:
        weights = (each.model.weights.identity for each in states if each.worker.is_ready)
        return row | {
            "phase": "preparing" if tracked.model.weights.identity in weights else "loading"
        }
    is_unknown = any(_is_silent(states[each]) for each in states if each.worker is tracked.worker)
    phase = "unknown" if is_unknown else "queued"
    return row | {"phase": phase, "prompt_tokens": tracked.prompt_tokens}


def _other_jobs(loaded: LoadedModel, states: list[SlotState]) -> Iterator[JsonObject]:
    """Embeddings and warm-ups are no replies, so they are known only from their slots."""
    phase = "warming" if loaded.worker.has_slots else "embedding"
    for state in states:
        if state.state in _PHASES and not state.ticket:
            yield {"model": loaded.model.name, **_progress(state), "phase": phase}


def _progress(slot: SlotState) -> JsonObject:
    prompt_done = min(slot.kv_tokens, slot.prompt_tokens)
    # The first token of a reply is the prefill's work.
    in_phase = (
        slot.generated_tokens - 1 if slot.generated_tokens else prompt_done - slot.cached_tokens
    )
    return {
        "phase": _PHASES[slot.state],
        "prompt_tokens": slot.prompt_tokens,
        "prompt_tokens_done": prompt_done,
        "cached_tokens": slot.cached_tokens,
        "generated_tokens": slot.generated_tokens,
        "tokens_per_second": max(0, in_phase) * 1e9 / slot.phase_ns if slot.phase_ns else 0,
    }


def _miss(miss: Miss, owner: str) -> JsonObject:
    return {
        "model": miss.model,
        "seconds_ago": time.time() - miss.at,
        "prompt_tokens": miss.counts.prompt,
        "computed_tokens": miss.counts.prefilled,
        **({"cause": miss.cause.summary} if miss.owner == owner else {}),
    }
