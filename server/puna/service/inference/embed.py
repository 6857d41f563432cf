"""Embed and rerank: resolve the model, lease its worker, and collect a vector for each input."""

import asyncio
import logging
import struct
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal, TypeVar

from puna.catalog.catalog import Catalog
from puna.catalog.model import Model, find_pooling, missing_head
from puna.errors import BadRequestError
from puna.messages.embed import Embed, Embedded, EmbeddingSetup, Vectors
from puna.metrics import count_embedded
from puna.options import Options, merge_options, unknown_options
from puna.pool.loaded_models import Lease, LoadRequest
from puna.pool.pool import Pool
from puna.service.inference.load_request import LoadPlanner

log = logging.getLogger(__name__)

Value = TypeVar("Value")

MAX_INPUTS = 2**16
_MAX_FLOATS = 2**26  # A reply with this many takes 800 MB as JSON.
_INITIAL_CELLS = 512  # The worker asks for more when an input needs them.
_INDICES_NAMED = 8


@dataclass(frozen=True, slots=True)
class EmbedRequest:
    model: str
    inputs: list[str] | list[list[int]]  # With none, the request only loads or unloads the model.
    query: str | None = None  # If there is one, the inputs are ranked against it.
    truncate: bool = True
    normalise: bool = True
    dimensions: int = 0
    document_limit: int | None = None  # Only this many tokens of each document are ranked.
    options: dict[str, Any] = field(default_factory=dict)
    keep_alive: float | None = None
    field_name: Literal["input", "documents", "texts", "prompt"] = "input"  # Errors name them so.

    @property
    def input_name(self) -> str:
        return "prompt" if self.field_name == "prompt" else f"{self.field_name}[{{}}]"


@dataclass(frozen=True, slots=True)
class EmbedResult(Generic[Value]):
    values: list[Value]  # There is one for each input.
    tokens: int = 0
    warnings: list[str] = field(default_factory=list)
    total_duration: int = 0
    load_duration: int = 0


@dataclass(frozen=True, slots=True)
class Embedder:
    _load_planner: LoadPlanner
    _catalog: Catalog
    _pool: Pool

    async def rank(self, request: EmbedRequest) -> EmbedResult[float]:
        return await self.embed(request, lambda score: float(struct.unpack("<f", score)[0]))

    async def embed(
        self, request: EmbedRequest, convert: Callable[[bytes], Value]
    ) -> EmbedResult[Value]:
        """`convert` receives each vector as it arrives, as little-endian float32."""
        started = time.perf_counter_ns()
        model = await self._catalog.describe(request.model)
        if not request.inputs and request.keep_alive == 0:
            await self._pool.unload(model.weights)
            return EmbedResult([])
        _require_support(model, request)
        options = merge_options(model.recipe.parameters, request.options)
        setup, pooling_warnings = find_pooling(model.header)
        load_request = self._load_planner.load_request(model, options, request.keep_alive)
        load_request = embedding_request(load_request, setup)
        await self._catalog.prepare(model)

        async def with_worker(lease: Lease) -> EmbedResult[Value]:
            waited = time.perf_counter_ns() - started
            limit, warnings = self._load_planner.context_length(model, options, lease.loaded_model)
            lease.loaded_model.num_ctx = limit
            warnings += unknown_options(request.options) + _dimension_warnings(model, request)
            work = _work(request, model, options, limit)
            values, end = await _collect(lease, work, convert)
            count_embedded(model.name, end.tokens)
            warnings += _cut_warnings(end.cut, request, limit)
            for warning in warnings:
                log.warning("%s: %s", model.name, warning)
            logged = model.repairs + pooling_warnings
            logged += lease.loaded_model.warnings_for(load_request)
            elapsed = time.perf_counter_ns() - started
            return EmbedResult(values, end.tokens, logged + warnings, elapsed, waited)

        lease, outcome = await self._pool.lease(load_request, with_worker)
        lease.release()
        return outcome


def embedding_request(request: LoadRequest, setup: EmbeddingSetup) -> LoadRequest:
    header = request.header
    cells = min(_INITIAL_CELLS, header.context_length or _INITIAL_CELLS)
    return replace(
        request,
        weights=replace(request.weights, is_embedding_apart=not header.is_embedder),
        engine=replace(
            request.engine, cells=cells, batch_size=cells, runner=setup, speculates=False
        ),
    )


def _width(model: Model) -> int:
    header = model.header
    inner = header.integer(f"{header.architecture}.embedding_length", 1)
    return max(1, header.integer(f"{header.architecture}.embedding_length_out", inner))


def _require_support(model: Model, request: EmbedRequest) -> None:
    header, is_ranking = model.header, request.query is not None
    refusal = f"{model.name} does not support {'reranking' if is_ranking else 'embeddings'}"
    if is_ranking and not header.is_reranker:
        raise BadRequestError(f"{refusal}: that takes a reranker, such as a cross-encoder")
    if is_ranking and (lack := missing_head(header)):
        raise BadRequestError(f"{refusal}: {lack}")
    if header.is_reranker and not is_ranking and request.inputs:
        raise BadRequestError(f"{refusal}: it is a reranker, so use /api/rerank")
    if not header.tensors:
        raise BadRequestError(f"{refusal}: its GGUF has no tensors")
    limit = MAX_INPUTS if is_ranking else min(MAX_INPUTS, _MAX_FLOATS // _width(model))
    if len(request.inputs) > limit:
        raise BadRequestError(
            f"{request.field_name}: {len(request.inputs)} texts are over the limit of {limit} "
            "in one request to this model"
        )


def _work(request: EmbedRequest, model: Model, options: Options, limit: int) -> Embed:
    header = model.header
    is_own_last_step = header.metadata.get(f"{header.architecture}.normalize_embeddings") is True
    return Embed(
        request.inputs,
        request.query,
        limit,
        request.truncate,
        request.input_name,
        normalise=request.query is None and (request.normalise or is_own_last_step),
        dimensions=request.dimensions or None,
        threads=options.threads,
        adapters=model.adapters,
        document_limit=request.document_limit,
    )


async def _collect(
    lease: Lease, work: Embed, convert: Callable[[bytes], Value]
) -> tuple[list[Value], Embedded]:
    if not work.inputs:
        return [], Embedded(0, [])
    values: dict[int, Value] = {}
    with lease.worker.submit(work, lambda: None) as answers:
        while isinstance(answer := await answers.next(), Vectors):
            values.update((index, convert(vector)) for index, vector in answer.by_index)
            if len(values) < len(work.inputs):
                await asyncio.sleep(0)  # `next` does not yield to the loop if an answer is waiting.
    return [values[index] for index in range(len(values))], answer


def _dimension_warnings(model: Model, request: EmbedRequest) -> list[str]:
    if request.dimensions <= (width := _width(model)):
        return []
    return [f"dimensions is {request.dimensions}, but this model's vectors have only {width}."]


def _cut_warnings(cut: list[int], request: EmbedRequest, limit: int) -> list[str]:
    if not cut:
        return []
    names = ", ".join(map(request.input_name.format, cut[:_INDICES_NAMED]))
    more = f" and {len(cut) - _INDICES_NAMED} more" if len(cut) > _INDICES_NAMED else ""
    verb = "was" if len(cut) == 1 else "were"
    with_query = "" if request.query is None else ", with the query,"
    return [f"{names}{more}{with_query} {verb} truncated to the context length of {limit} tokens."]
