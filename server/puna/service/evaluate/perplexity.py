"""Perplexity by llama.cpp's method: a text is cut into chunks, and each second half is scored.

A KL divergence needs all of the first model's logits, which are gigabytes for a whole text. So the
models that are compared take turns at a few chunks, and only those chunks' logits are kept, on
disk. The models never have to fit in memory together.
"""

import asyncio
import hashlib
import json
import logging
import shutil
import time
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import aclosing, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from puna.errors import BadRequestError
from puna.gguf.header import Header
from puna.messages.score import (
    PACKED_BYTES,
    ReferenceLogits,
    Score,
    ScoringTask,
    WriteTokens,
    Written,
)
from puna.service.evaluate.evaluator import EvaluatedModel, Evaluator
from puna.service.evaluate.results import Estimate, Eta, EvalProgress, PerplexityResult, summarize
from puna.service.inference.load_request import ceiling_of
from puna.service.inference.rope_scaling import ineffective_rope_options, longest_context
from puna.util.bundle import bindings_version
from puna.util.text import with_plain_newlines

log = logging.getLogger(__name__)

_FORMAT = "v1"
_KEPT_SECONDS = 30 * 86400

_MAX_REFERENCE_BYTES = 2 * 2**30
_ROUND_STEP = 4  # This many chunks of the usual length share a batch.

_MIN_CHUNKS = 2  # llama.cpp refuses a shorter text too.
_VOCABULARY = "tokenizer.ggml.tokens"


class Journal:
    """A run's scores so far, so that it can resume after an interruption. Every method blocks.

    `v1/<key>.jsonl` has one `Score` to a line, and is removed when the run is complete.
    """

    def __init__(self, folder: Path, identity: object) -> None:
        """`identity` is all that the scores depend on."""
        key = hashlib.sha256(ascii(identity).encode()).hexdigest()
        self._path = folder / _FORMAT / f"{key}.jsonl"

    def read(self) -> list[Score]:
        """Return the first chunks' scores, up to one that is missing or was torn by a crash."""
        found, reader = {}, TypeAdapter(Score)
        with suppress(FileNotFoundError), self._path.open("rb") as lines:
            for line in lines:
                with suppress(ValidationError):
                    score = reader.validate_json(line)
                    found[score.chunk] = score
        scores: list[Score] = []
        while len(scores) in found:
            scores.append(found[len(scores)])
        return scores

    def append(self, scores: Iterable[Score]) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a") as file:
            # The newline comes first, so that a torn line does not spoil the next.
            file.write("".join(f"\n{json.dumps(asdict(score))}" for score in scores))

    def finish(self, chunks: int) -> None:
        """Remove the journal, unless it holds the further scores of a longer, interrupted run."""
        if len(self.read()) <= chunks:
            self.remove()

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)


def remove_stale_journals(folder: Path) -> None:
    for path in (folder / _FORMAT).glob("*.jsonl"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _KEPT_SECONDS:
                path.unlink()


@dataclass(frozen=True, slots=True)
class Turn:
    """The chunks that one model scores before the next model is loaded."""

    model: int  # This is an index into the request's models.
    chunks: range
    reference: ReferenceLogits | None = None


def round_length(logits_per_chunk: int, free_disk: int) -> int:
    """Return how many chunks' logits to keep at once."""
    room = min(_MAX_REFERENCE_BYTES, free_disk // 2)
    chunks = max(1, room // max(1, logits_per_chunk * PACKED_BYTES))
    return chunks // _ROUND_STEP * _ROUND_STEP or chunks


def plan_turns(
    left: Sequence[range], compared: Sequence[int], path: Path, round_chunks: int
) -> Iterator[Turn]:
    """`left` is each model's unscored chunks, and `compared` lists those with a divergence."""
    in_rounds = (0, *compared) if compared else ()
    if in_rounds:
        # After an interruption, the first model computes again the logits that the others need.
        resume_at, end = min(left[model].start for model in in_rounds), left[0].stop
        for start in range(resume_at, end, round_chunks):
            stop = min(start + round_chunks, end)
            yield Turn(0, range(start, stop), ReferenceLogits(path, start, is_own=True))
            for model in compared:
                chunks = range(max(start, left[model].start), stop)
                yield Turn(model, chunks, ReferenceLogits(path, start, is_own=False))
    yield from (Turn(model, own) for model, own in enumerate(left) if model not in in_rounds)


@dataclass(frozen=True, slots=True)
class PerplexityRequest:
    models: list[str]
    text: str
    length: int  # A chunk has this many tokens.
    max_chunks: int | None = None
    options: dict[str, Any] = field(default_factory=dict)
    keep_alive: float | None = None
    may_resume: bool = True

    @property
    def edges(self) -> tuple[int, int]:
        """The last position has no token to predict."""
        return self.length // 2, self.length - 1


@dataclass(eq=False, slots=True)
class _Run:
    """One model's part in a request."""

    target: EvaluatedModel
    tokens: Path
    written: Written
    chunks: int
    identity: object  # This holds everything that the scores depend on.
    journal: Journal
    scores: list[Score]
    is_compared: bool  # Its logits are compared with the first model's.
    resumed: int = field(init=False)
    estimate: Estimate = field(init=False)

    def __post_init__(self) -> None:
        self.resumed, self.estimate = len(self.scores), Estimate.of(self.scores)


async def measure_perplexity(
    evaluator: Evaluator, request: PerplexityRequest
) -> AsyncGenerator[EvalProgress | list[PerplexityResult]]:
    """Yield progress, and then the results. A bad request raises before the first yield."""
    # llama-perplexity drops one newline from the end of a file.
    text = with_plain_newlines(request.text.removeprefix("\ufeff")).removesuffix("\n")
    request = replace(request, text=text)
    targets = [await _resolve(evaluator, request, name) for name in request.models]
    await asyncio.to_thread(remove_stale_journals, evaluator.folder)
    await evaluator.load(targets[0])  # Otherwise its vocabulary would start a process of its own.
    with evaluator.scratch() as scratch:
        runs: list[_Run] = []
        for index, target in enumerate(targets):
            tokens, baseline = scratch / f"{index}.tokens", runs[0] if runs else None
            runs.append(await _prepare(evaluator, request, target, tokens, baseline))
        turns = await asyncio.to_thread(_plan, request, runs, scratch / "reference")
        async with aclosing(_take_turns(evaluator, request, runs, turns)) as updates:
            async for progress in updates:
                yield progress
    results = []
    for run in runs:
        first = runs[0].scores if run.is_compared else []
        results.append(summarize(run.target, run.scores, first, request.length, run.resumed))
        for warning in results[-1].warnings:
            log.warning("%s: %s", run.target.model.name, warning)
        await asyncio.to_thread(run.journal.finish, run.chunks)
    yield results


async def _resolve(evaluator: Evaluator, request: PerplexityRequest, name: str) -> EvaluatedModel:
    options = request.options | {"num_ctx": request.length}
    target = await evaluator.resolve(name, options, request.keep_alive)
    model, setup = target.model, target.load_request.engine
    target.warn(*ineffective_rope_options(model.header, target.options))
    longest = longest_context(model.header, target.options)
    if longest and request.length > longest:
        excess = f"A context of {request.length} is more than {ceiling_of(model, longest)}"
        if model.header.tensor("position_embd.weight"):
            raise BadRequestError(f"{model.name}: {excess}, and it has no positions beyond them")
        target.warn(f"{excess}; rope_frequency_scale would stretch it.")
    if setup and setup.cache_type != "f16":
        target.warn(
            f"OLLAMA_KV_CACHE_TYPE is {setup.cache_type}, and most published figures are for f16."
        )
    return target


async def _prepare(
    evaluator: Evaluator,
    request: PerplexityRequest,
    target: EvaluatedModel,
    tokens: Path,
    first: _Run | None,
) -> _Run:
    length, model = request.length, target.model
    most = request.max_chunks and max(request.max_chunks, _MIN_CHUNKS) * length
    written = await evaluator.write_tokens(target, WriteTokens(request.text, tokens, most))
    if written.count < _MIN_CHUNKS * length:
        raise BadRequestError(
            f"the text has {written.count} tokens for {model.name}, and needs at least "
            f"{_MIN_CHUNKS * length} for a context of {length}; "
            "use a longer text or a shorter context"
        )
    whole_chunks = written.count // length
    chunks = min(request.max_chunks or whole_chunks, whole_chunks)
    if chunks < (request.max_chunks or 0):
        target.warn(f"The text has only {chunks} of the {request.max_chunks} chunks asked for.")
    is_compared = first is not None and await _is_comparable(target, written, first)
    identity = await asyncio.to_thread(_identity, request, target)
    journal = Journal(evaluator.folder, (identity, first.identity if first and is_compared else ()))
    if not request.may_resume:
        await asyncio.to_thread(journal.remove)
    scores = (await asyncio.to_thread(journal.read))[:chunks]
    return _Run(target, tokens, written, chunks, identity, journal, scores, is_compared)


async def _is_comparable(target: EvaluatedModel, written: Written, first: _Run) -> bool:
    headers = target.model.header, first.target.model.header
    if written == first.written and await asyncio.to_thread(_share_a_vocabulary, *headers):
        return True
    target.warn(
        f"Its tokens are not those of {first.target.model.name}, so there is no KL divergence or "
        "top-token agreement, and the two perplexities are not on one scale."
    )
    return False


def _share_a_vocabulary(one: Header, other: Header) -> bool:
    if one.length(_VOCABULARY) != other.length(_VOCABULARY):
        return False
    pairs = zip(one.each_item(_VOCABULARY), other.each_item(_VOCABULARY), strict=True)
    return all(own == others for own, others in pairs)


def _identity(request: PerplexityRequest, target: EvaluatedModel) -> object:
    model, setup = target.model, target.load_request.engine
    return (
        (model.weights.identity, model.weights.overrides),
        [adapter.digest for adapter in model.adapters],
        (setup.cache_type, setup.flash_attention, bindings_version()),
        (hashlib.sha256(request.text.encode(errors="replace")).hexdigest(), request.length),
    )


def _plan(request: PerplexityRequest, runs: list[_Run], path: Path) -> list[Turn]:
    path.touch()
    start, stop = request.edges
    logits = (stop - start) * runs[0].target.model.header.length(_VOCABULARY)
    left = [range(len(run.scores), run.chunks) for run in runs]
    compared = [index for index, run in enumerate(runs) if run.is_compared]
    round_chunks = round_length(logits, shutil.disk_usage(path).free)
    return list(plan_turns(left, compared, path, round_chunks))


async def _take_turns(
    evaluator: Evaluator, request: PerplexityRequest, runs: list[_Run], turns: list[Turn]
) -> AsyncGenerator[EvalProgress]:
    length = request.length
    total = sum(run.chunks for run in runs) * length
    completed = total - sum(len(turn.chunks) for turn in turns) * length
    eta = Eta(completed, total)

    def progress(run: _Run, tokens: int) -> EvalProgress:
        name, figures = run.target.model.name, run.estimate
        left = eta.seconds_left(tokens)
        return EvalProgress(name, tokens, total, left, figures.perplexity, figures.standard_error)

    yield progress(runs[0], completed)
    for turn in turns:
        run = runs[turn.model]
        task = ScoringTask(run.tokens, length, turn.chunks, request.edges, turn.reference)
        async with aclosing(evaluator.score(run.target, task)) as batches:
            async for batch in batches:
                if fresh := [score for score in batch.scores if score.chunk >= len(run.scores)]:
                    await asyncio.to_thread(run.journal.append, fresh)
                for score in fresh:
                    run.scores.append(score)
                    run.estimate.add(score)
                yield progress(run, completed + batch.tokens_read - turn.chunks.start * length)
        completed += len(turn.chunks) * length
