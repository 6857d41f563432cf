"""Computes chunks of a text side by side, and scores the model's predictions for perplexity."""

import math
import threading
import time
from bisect import bisect_right
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import pairwise
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from puna.llama.base_context import ComputeError
from puna.llama.context import Context, Logits
from puna.messages.score import PACKED_BYTES, Score, ScoredBatch, ScoringTask

# A prediction is kept as each logit's distance below the highest, in 16 bits over 32 nats. The
# rounding adds about 1e-8 to a divergence.
Packed = NDArray[np.uint16]
_MAX_STEPS = 2**16 - 1
_NATS_PER_STEP = np.float32(32 / _MAX_STEPS)
_LOWEST = np.float32(-1e4)  # A masked logit counts as this, so that a divergence stays finite.


class Prediction(NamedTuple):
    shifted: Logits  # The highest is shifted to 0.
    top: int
    log_total: float

    @classmethod
    def of(cls, logits: Logits) -> "Prediction | None":
        """None if the logits are not finite. Some may be minus infinity, which is only a ban."""
        top = int(logits.argmax())  # argmax finds a NaN, if there is one.
        if not math.isfinite(logits[top]):
            return None
        shifted = logits - logits[top]
        return cls(shifted, top, math.log(np.exp(shifted).sum()))

    def loss(self, token: int) -> float:
        return self.log_total - float(self.shifted[token])

    def packed(self) -> Packed:
        distances = -np.maximum(self.shifted, _LOWEST)
        steps: Packed = np.rint(distances / _NATS_PER_STEP).clip(1, _MAX_STEPS).astype(np.uint16)
        steps[self.top] = 0
        return steps

    def compared_with(self, reference: Packed) -> tuple[float, bool] | None:
        """KL(reference || this), and whether their top tokens agree. None for `nothing_packed`."""
        top = int(reference.argmin())
        if reference[top]:
            return None
        shifted = reference * -_NATS_PER_STEP
        weights = np.exp(shifted)
        total = float(weights.sum())
        gap = float((weights * (shifted - np.maximum(self.shifted, _LOWEST))).sum()) / total
        return gap - math.log(total) + self.log_total, top == self.top


def nothing_packed(size: int) -> Packed:
    """The placeholder for logits that were not finite."""
    return np.full(size, _MAX_STEPS, np.uint16)


@dataclass(frozen=True, slots=True)
class _Run:
    slot: int
    position: int
    tokens: list[int]
    outputs: int


class _Row(NamedTuple):
    slot: int
    position: int
    logits: Logits


class _RowScore(NamedTuple):
    loss: float
    comparison: tuple[float, bool] | None = None


class Scorer:
    """Needs a context of its own, with an output for each token of a batch.

    Batch shapes depend on the task alone, so an interrupted run gives the same figures as any
    other.
    """

    def __init__(self, context: Context, task: ScoringTask, threads: int) -> None:
        self.context = context
        self._task = task
        self._threads = threads
        context.use_threads([threads])
        self._pool = ThreadPoolExecutor(threads)  # numpy releases the GIL, so threads do help.
        self._left = task.chunks
        self._position = 0
        self._texts: list[list[int]] = []  # Each slot has one chunk, with its scores.
        self._scores: list[list[Score]] = []
        self._seconds = 0.0  # This time is not yet attributed to a score.
        # Dense attention is slower for several sequences, and lets one's NaN reach them all.
        self._sequences = context.slots if context.isolates_sequences else 1
        self.interruption = threading.Event()

    def step(self) -> ScoredBatch | None:
        """Compute one batch. Returns None if `interruption` stopped it, and it must be repeated."""
        if not self._position:
            self._begin_chunks()
        start, length = self._position, self._task.length
        end = min(start + self.context.batch_size // self._sequences, length)
        rows = self._compute(start, end)
        if rows is None:
            return None
        for row, row_score in zip(rows, self._score_all(rows), strict=True):
            self._record(row, row_score)
        completed = self._completed_between(start, end)
        tokens_done = self._left.start * length + len(self._texts) * end
        self._position = end % length
        if not self._position:
            self._left = self._left[len(self._texts) :]
        return ScoredBatch(completed, tokens_done)

    def close(self) -> None:
        self._pool.shutdown()

    def _begin_chunks(self) -> None:
        task, vocabulary = self._task, self.context.model.vocabulary
        chunks, length = self._left[: self._sequences], task.length
        offset = chunks.start * length * np.int32().itemsize
        tokens = np.fromfile(task.tokens, np.int32, len(chunks) * length, offset=offset)
        texts = tokens.reshape(len(chunks), length)
        if vocabulary.adds_bos:
            texts[:, 0] = vocabulary.bos  # BOS replaces the first token, as in llama-perplexity.
        self._texts = texts.tolist()
        self._scores = [[Score(chunk, edge) for edge in task.edges[:-1]] for chunk in chunks]
        self.context.wipe()

    def _compute(self, start: int, end: int) -> list[_Row] | None:
        context, edges = self.context, self._task.edges
        outputs = max(0, end - max(start, edges[0]))
        runs = [
            _Run(slot, start, text[start:end], outputs) for slot, text in enumerate(self._texts)
        ]
        started = time.perf_counter()
        try:
            # A recurrent state could not be put back after an abort.
            is_final = context.model.is_recurrent
            with nullcontext() if is_final else context.aborting(self.interruption.is_set):
                last_entries = context.compute(runs)
        except ComputeError:
            if not self.interruption.is_set():
                raise
            for run in runs:
                context.kv.trim(run.slot, start)
            return None
        self._seconds += time.perf_counter() - started
        return [
            _Row(slot, position, context.logits(last_entry - (end - 1 - position)))
            for slot, last_entry in enumerate(last_entries)
            for position in range(end - outputs, min(end, edges[-1]))
        ]

    def _score_all(self, rows: list[_Row]) -> list[_RowScore]:
        share = max(1, math.ceil(len(rows) / self._threads))
        shares = [rows[start : start + share] for start in range(0, len(rows), share)]
        return [
            row_score for part in self._pool.map(self._score_rows, shares) for row_score in part
        ]

    def _score_rows(self, rows: list[_Row]) -> list[_RowScore]:
        reference = self._task.reference
        with reference.path.open("r+b") if reference else nullcontext() as file:
            return [self._score_row(row, file) for row in rows]

    def _score_row(self, row: _Row, file: BinaryIO | None) -> _RowScore:
        prediction, size = Prediction.of(row.logits), len(row.logits)
        following = self._texts[row.slot][row.position + 1]
        loss = prediction.loss(following) if prediction else math.nan
        reference, edges = self._task.reference, self._task.edges
        if not (file and reference):
            return _RowScore(loss)
        # The file has every scored position of each chunk, in order.
        chunks_before = self._left.start + row.slot - reference.first_chunk
        place = chunks_before * (edges[-1] - edges[0]) + row.position - edges[0]
        file.seek(place * size * PACKED_BYTES)
        if reference.is_own:
            file.write((prediction.packed() if prediction else nothing_packed(size)).data)
        elif prediction:
            packed = np.frombuffer(file.read(size * PACKED_BYTES), np.uint16)
            return _RowScore(loss, prediction.compared_with(packed))
        return _RowScore(loss)

    def _record(self, row: _Row, row_score: _RowScore) -> None:
        score = self._scores[row.slot][bisect_right(self._task.edges, row.position) - 1]
        if not math.isfinite(row_score.loss):
            score.broken_at = row.position if score.broken_at is None else score.broken_at
            return
        score.count += 1
        score.loss += row_score.loss
        score.squared_loss += row_score.loss**2
        if row_score.comparison:
            divergence, is_agreed = row_score.comparison
            score.compared += 1
            score.divergence += divergence
            score.agreements += is_agreed

    def _completed_between(self, start: int, end: int) -> tuple[Score, ...]:
        # A span is complete with the token that its last position predicts.
        spans = pairwise(self._task.edges)
        ended = [index for index, (_, stop) in enumerate(spans) if start <= stop < end]
        completed = tuple(scores[index] for scores in self._scores for index in ended)
        if completed:
            for score in completed:
                score.seconds = self._seconds / len(completed)
            self._seconds = 0
        return completed
