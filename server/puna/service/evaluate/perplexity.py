"""Perplexity by llama.cpp's method: whole chunks of a text, and the second half of each scored. A
journal on disk lets a run go on after an interruption.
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
from importlib import metadata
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
from puna.store.modelfile import with_plain_newlines

log = logging.getLogger(__name__)

_FORMAT = "v1"
_KEPT_SECONDS = 30 * 86400

_MOST_REFERENCE_BYTES = 2 * 2**30
_ROUND_STEP = 4  # chunks of the usual length that share a batch

_LEAST_CHUNKS = 2  # that a text must have, as in llama.cpp
_VOCABULARY = "tokenizer.ggml.tokens"


# The scores of a run so far, on disk, so that it can go on after an interruption. `v1/<key>.jsonl`
# has one `Score` to a line. It is removed when its run is complete.
class Journal:
    """Every method may block on the disk."""

    def __init__(self, folder: Path, identity: object) -> None:
        """`identity` is all that the scores depend on."""
        key = hashlib.sha256(ascii(identity).encode()).hexdigest()
        self._path = folder / _FORMAT / f"{key}.jsonl"

    def read(self) -> list[Score]:
        """Those of the first chunks, up to one that is missing or was torn by a crash."""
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
        """A short run must not cost a longer, interrupted one what that has done."""
        if len(self.read()) <= chunks:
            self.remove()

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)


def remove_stale_journals(folder: Path) -> None:
    for path in (folder / _FORMAT).glob("*.jsonl"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _KEPT_SECONDS:
                path.unlink()


# In which order several models score a text. A divergence needs all of the first model's logits,
# which are gigabytes for a whole text. So models that are compared take turns at a few chunks, and
# only those chunks' logits are kept, on disk. The models never have to fit in memory together.
@dataclass(frozen=True, slots=True)
class Turn:
    model: int  # its index
    chunks: range
    reference: ReferenceLogits | None = None


def round_length(logits_per_chunk: int, free_disk: int) -> int:
    """How many chunks' logits to keep at once."""
    room = min(_MOST_REFERENCE_BYTES, free_disk // 2)
    chunks = max(1, room // max(1, logits_per_chunk * PACKED_BYTES))
    return chunks // _ROUND_STEP * _ROUND_STEP or chunks


def plan_turns(
    left: Sequence[range], compared: Sequence[int], path: Path, round_chunks: int
) -> Iterator[Turn]:
    """`left` is each model's unscored chunks, and `compared` lists those with a divergence."""
    in_rounds = (0, *compared) if compared else ()
    if in_rounds:
        # After an interruption, the first model reads again what the others still need.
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
    length: int  # of a chunk
    most_chunks: int | None = None
    options: dict[str, Any] = field(default_factory=dict)
    keep_alive: float | None = None
    may_resume: bool = True

    @property
    def edges(self) -> tuple[int, int]:
        """The last position has no token to predict."""
        return self.length // 2, self.length - 1


@dataclass(eq=False, slots=True)
class _Run:
    """One model's part in a study."""

    subject: EvaluatedModel
    tokens: Path
    written: Written
    chunks: int
    identity: object  # all that its scores depend on
    journal: Journal
    scores: list[Score]
    is_compared: bool  # with the first
    resumed: int = field(init=False)
    estimate: Estimate = field(init=False)

    def __post_init__(self) -> None:
        self.resumed, self.estimate = len(self.scores), Estimate.of(self.scores)


async def measure_perplexity(
    evaluator: Evaluator, study: PerplexityRequest
) -> AsyncGenerator[EvalProgress | list[PerplexityResult]]:
    """The results come last. Every fault of the request is raised before the first
    `EvalProgress`.
    """
    # llama-perplexity drops one newline from the end of a file.
    text = with_plain_newlines(study.text.removeprefix("\ufeff")).removesuffix("\n")
    study = replace(study, text=text)
    subjects = [await _subject(evaluator, study, name) for name in study.models]
    await asyncio.to_thread(remove_stale_journals, evaluator.folder)
    await evaluator.load(subjects[0])  # or its vocabulary would take a process of its own
    with evaluator.scratch() as scratch:
        runs: list[_Run] = []
        for index, subject in enumerate(subjects):
            tokens = scratch / f"{index}.tokens"
            runs.append(
                await _prepare(evaluator, study, subject, tokens, runs[0] if runs else None)
            )
        turns = await asyncio.to_thread(_plan, study, runs, scratch / "reference")
        async with aclosing(_take_turns(evaluator, study, runs, turns)) as standings:
            async for standing in standings:
                yield standing
    results = []
    for run in runs:
        first = runs[0].scores if run.is_compared else []
        results.append(summarize(run.subject, run.scores, first, study.length, run.resumed))
        for warning in results[-1].warnings:
            log.warning("%s: %s", run.subject.model.name, warning)
        await asyncio.to_thread(run.journal.finish, run.chunks)
    yield results


async def _subject(evaluator: Evaluator, study: PerplexityRequest, name: str) -> EvaluatedModel:
    options = study.options | {"num_ctx": study.length}
    subject = await evaluator.subject(name, options, study.keep_alive)
    model, setup = subject.model, subject.load_request.engine
    subject.warn(*ineffective_rope_options(model.header, subject.options))
    longest = longest_context(model.header, subject.options)
    if longest and study.length > longest:
        excess = f"A context of {study.length} is more than {ceiling_of(model, longest)}"
        if model.header.tensor("position_embd.weight"):
            raise BadRequestError(f"{model.name}: {excess}, and it has no positions beyond them")
        subject.warn(f"{excess}; rope_frequency_scale would stretch it.")
    if setup and setup.cache_type != "f16":
        subject.warn(
            f"OLLAMA_KV_CACHE_TYPE is {setup.cache_type}, and most published figures are for f16."
        )
    return subject


async def _prepare(
    evaluator: Evaluator,
    study: PerplexityRequest,
    subject: EvaluatedModel,
    tokens: Path,
    first: _Run | None,
) -> _Run:
    length, model = study.length, subject.model
    most = study.most_chunks and max(study.most_chunks, _LEAST_CHUNKS) * length
    written = await evaluator.write_tokens(subject, WriteTokens(study.text, tokens, most))
    if written.count < _LEAST_CHUNKS * length:
        raise BadRequestError(
            f"the text has {written.count} tokens for {model.name}, and needs at least "
            f"{_LEAST_CHUNKS * length} for a context of {length}; "
            "use a longer text or a shorter context"
        )
    whole_chunks = written.count // length
    chunks = min(study.most_chunks or whole_chunks, whole_chunks)
    if chunks < (study.most_chunks or 0):
        subject.warn(f"The text has only {chunks} of the {study.most_chunks} chunks asked for.")
    is_compared = first is not None and await _is_comparable(subject, written, first)
    identity = await asyncio.to_thread(_identity, study, subject)
    journal = Journal(evaluator.folder, (identity, first.identity if first and is_compared else ()))
    if not study.may_resume:
        await asyncio.to_thread(journal.remove)
    scores = (await asyncio.to_thread(journal.read))[:chunks]
    return _Run(subject, tokens, written, chunks, identity, journal, scores, is_compared)


async def _is_comparable(subject: EvaluatedModel, written: Written, first: _Run) -> bool:
    headers = subject.model.header, first.subject.model.header
    if written == first.written and await asyncio.to_thread(_share_a_vocabulary, *headers):
        return True
    subject.warn(
        f"Its tokens are not those of {first.subject.model.name}, so there is no KL divergence or "
        "top-token agreement, and the two perplexities are not on one scale."
    )
    return False


def _share_a_vocabulary(one: Header, other: Header) -> bool:
    if one.length(_VOCABULARY) != other.length(_VOCABULARY):
        return False
    pairs = zip(one.each_item(_VOCABULARY), other.each_item(_VOCABULARY), strict=True)
    return all(own == others for own, others in pairs)


def _identity(study: PerplexityRequest, subject: EvaluatedModel) -> object:
    model, setup = subject.model, subject.load_request.engine
    assert setup
    return (
        (model.weights.identity, model.weights.overrides),
        [adapter.digest for adapter in model.adapters],
        (setup.cache_type, setup.flash_attention, metadata.version("llama-cpp-python")),
        (hashlib.sha256(study.text.encode(errors="replace")).hexdigest(), study.length),
    )


def _plan(study: PerplexityRequest, runs: list[_Run], path: Path) -> list[Turn]:
    path.touch()
    start, stop = study.edges
    logits = (stop - start) * runs[0].subject.model.header.length(_VOCABULARY)
    left = [range(len(run.scores), run.chunks) for run in runs]
    compared = [index for index, run in enumerate(runs) if run.is_compared]
    round_chunks = round_length(logits, shutil.disk_usage(path).free)
    return list(plan_turns(left, compared, path, round_chunks))


async def _take_turns(
    evaluator: Evaluator, study: PerplexityRequest, runs: list[_Run], turns: list[Turn]
) -> AsyncGenerator[EvalProgress]:
    length = study.length
    total = sum(run.chunks for run in runs) * length
    completed = total - sum(len(turn.chunks) for turn in turns) * length
    pace = Eta(completed, total)

    def standing(run: _Run, tokens: int) -> EvalProgress:
        figures = run.estimate.perplexity, run.estimate.standard_error
        return EvalProgress(
            run.subject.model.name, tokens, total, pace.seconds_left(tokens), *figures
        )

    yield standing(runs[0], completed)
    for turn in turns:
        run = runs[turn.model]
        assignment = ScoringTask(run.tokens, length, turn.chunks, study.edges, turn.reference)
        async with aclosing(evaluator.score(run.subject, assignment)) as batches:
            async for batch in batches:
                if news := [score for score in batch.scores if score.chunk >= len(run.scores)]:
                    await asyncio.to_thread(run.journal.append, news)
                for score in news:
                    run.scores.append(score)
                    run.estimate.add(score)
                yield standing(run, completed + batch.tokens_read - turn.chunks.start * length)
        completed += len(turn.chunks) * length
