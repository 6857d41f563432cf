"""The pieces of a reply that several APIs write alike."""

import json
import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import asdict, replace
from datetime import datetime

from puna.api.http.json_encode import JsonObject
from puna.messages.conversation import ToolCall
from puna.messages.generate import Delta, Logprob
from puna.messages.progress import Progress
from puna.messages.sizes import Footprint
from puna.service.inference.request import Done, Started

ReplyEvent = Started | Delta | Done


def timestamp(seconds: float | None = None) -> str:
    moment = datetime.now() if seconds is None else datetime.fromtimestamp(seconds)
    return moment.astimezone().isoformat(timespec="microseconds")


def without_empty(fields: JsonObject) -> JsonObject:
    return {key: value for key, value in fields.items() if value}


def merge_deltas(deltas: list[Delta]) -> Delta:
    return Delta(
        "".join(delta.text for delta in deltas),
        tuple(entry for delta in deltas for entry in delta.logprobs),
        "".join(delta.thinking for delta in deltas),
        tuple(call for delta in deltas for call in delta.tool_calls),
    )


async def progress_lines(progress: AsyncGenerator[Progress]) -> AsyncGenerator[JsonObject]:
    async with aclosing(progress):
        async for line in progress:
            yield {key: value for key, value in asdict(line).items() if value is not None}


def placement_of(footprint: Footprint) -> JsonObject:
    layout, layers_on = footprint.layout, dict(footprint.layout.split)
    return {
        "layers": footprint.layers,
        "gpu_layers": layout.gpu_layers,
        "gpus": [
            {"name": share.name, "layers": layers_on.get(share.name, 0), "size": share.size}
            for share in footprint.gpus
        ],
        "cpu_experts_size": layout.ram_expert_bytes,
        "paged": layout.is_paged,
    }


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def arguments_text(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False, separators=(",", ":"))


async def without_reply(events: AsyncGenerator[ReplyEvent]) -> AsyncGenerator[ReplyEvent]:
    """Drop the reply, for a limit of 0 tokens. The engine is asked for 1, which is its minimum."""
    async with aclosing(events):
        async for event in events:
            if isinstance(event, Done):
                yield replace(event, reason="length", counts=replace(event.counts, generated=0))
            elif not isinstance(event, Delta):
                yield event


def logprob_entry(entry: Logprob) -> JsonObject:
    alternatives = [_fields(*alternative) for alternative in entry.top]
    return _fields(entry.piece, entry.logprob) | {"top_logprobs": alternatives}


def _fields(piece: bytes, logprob: float) -> JsonObject:
    return {"token": piece.decode(errors="replace"), "logprob": logprob, "bytes": list(piece)}
