"""The routes that examine a model: its checks, and its perplexity."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import asdict
from typing import Annotated, Any

from fastapi import Request, Response
from pydantic import Field

from puna.api.http.json_encode import JsonObject
from puna.api.http.request_body import new_router, read_body, service_of
from puna.api.http.responses import StreamResponse, json_response
from puna.api.shared.fields import KeepAlive, NamedBody
from puna.api.shared.replies import placement_of
from puna.errors import BadRequestError
from puna.service.evaluate.check import check_model
from puna.service.evaluate.fit import check_fit
from puna.service.evaluate.long_context import LongReport, check_long
from puna.service.evaluate.perplexity import PerplexityRequest, measure_perplexity
from puna.service.evaluate.results import EvalProgress, PerplexityResult
from puna.util.validation import Integer

router = new_router()


class MeasureBody(NamedBody):
    options: dict[str, Any] = Field(default_factory=dict)
    stream: bool = True


class FitBody(NamedBody):
    options: dict[str, Any] = Field(default_factory=dict)
    insecure: bool = False


class PerplexityBody(MeasureBody):
    models: list[str] = Field(default_factory=list, max_length=64)
    text: str
    ctx: Integer = Field(512, ge=4, le=2**24)
    chunks: Annotated[Integer, Field(ge=1)] | None = None
    resume: bool = True
    keep_alive: KeepAlive = None


@router.post("/api/perplexity")
async def perplexity(request: Request) -> Response:
    body = await read_body(request, PerplexityBody)
    if bool(body.model) == bool(body.models):
        raise BadRequestError("either model or models is required")
    models = body.models or [body.model]
    job = PerplexityRequest(
        models, body.text, body.ctx, body.chunks, body.options, body.keep_alive, body.resume
    )
    events = measure_perplexity(service_of(request).evaluator, job)
    return StreamResponse(_lines(events), stream=body.stream)


@router.post("/api/check")
async def check(request: Request) -> Response:
    body = await read_body(request, MeasureBody)
    return json_response(asdict(await check_model(body.model, body.options, service_of(request))))


@router.post("/api/check/fit")
async def fit_check(request: Request) -> Response:
    body = await read_body(request, FitBody)
    fit = await check_fit(body.model, body.options, service_of(request), insecure=body.insecure)
    forecast = fit.forecast
    reply: JsonObject = {
        "model": fit.model.name,
        "pulled": fit.is_pulled,
        "size": fit.model.stored.size,
        "fits": not fit.refusal if forecast or fit.refusal else None,
        "trained_context": fit.model.header.context_length,
        "wanted_context": fit.wanted_context,
        "context_length": fit.context_length,
        "warnings": list(forecast.warnings if forecast else ()),
    }
    if fit.refusal:
        reply["reason"] = fit.refusal
    if forecast:
        reply |= {
            "context_in_place": min(fit.context_length, forecast.max_context_in_place),
            "placement": placement_of(forecast.footprint),
            "ram": forecast.plan.ram,
            "free_ram": forecast.spare_ram,
            "gpus": [{"name": gpu.name, "free": gpu.free} for gpu in forecast.gpus],
        }
    return json_response(reply)


@router.post("/api/check/long")
async def long_check(request: Request) -> Response:
    body = await read_body(request, MeasureBody)
    events = check_long(service_of(request).evaluator, body.model, body.options)
    return StreamResponse(_lines(events), stream=body.stream)


async def _lines(
    events: AsyncGenerator[EvalProgress | list[PerplexityResult] | LongReport],
) -> AsyncGenerator[JsonObject]:
    async with aclosing(events):
        async for event in events:
            if isinstance(event, list):
                yield {"results": list(map(asdict, event)), "done": True}
            else:
                yield asdict(event) | {"done": isinstance(event, LongReport)}
