"""The scorer on real llama.cpp, against the same sums taken one token at a time."""

from contextlib import closing
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

from puna.errors import PunaError
from puna.llama.context import Context
from puna.llama.footprint import footprint
from puna.llama.log import start_backend
from puna.llama.model import LlamaModel
from puna.llama.scorer import Scorer
from puna.messages.score import (
    EndScoring,
    ReferenceLogits,
    ScoreBatch,
    ScoringTask,
    StartScoring,
    WriteTokens,
)
from puna.messages.worker import EngineSetup, KvGrant, LoadModel
from puna.worker.score_runner import ScoreRunner, write_tokens
from tests.support.random_gguf import ARCHITECTURES, POISON, prompt, write_random_model
from tests.support.scripted_gguf import BOS

LENGTH, CHUNKS = 50, 3
TOKENS = prompt(1, LENGTH * CHUNKS)
SCORED = range(LENGTH // 2, LENGTH - 1)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    start_backend()

    @cache
    def load(architecture="llama", poisoned=False):
        path = tmp_path_factory.mktemp("model") / "model.gguf"
        return LlamaModel(write_random_model(path, architecture, poisoned=poisoned))

    return load


@pytest.fixture
def assignment(tmp_path):
    np.array(TOKENS, np.int32).tofile(tmp_path / "tokens")
    return ScoringTask(tmp_path / "tokens", LENGTH, range(CHUNKS), (SCORED.start, SCORED.stop))


def scores_of(model, assignment, *, is_interrupted=False, **setup):
    context = Context(model, cells=256, slots=2, batch_size=40, outputs=40, threads=1, **setup)
    scores = []
    with closing(context), closing(Scorer(context, assignment, threads=2)) as scorer:
        while len(scores) < len(assignment.chunks):
            if is_interrupted:
                scorer.interruption.set()
                assert scorer.step() is None
                scorer.interruption.clear()
            scores += scorer.step().scores
    return [replace(score, seconds=0) for score in scores]


def log_probabilities(model, chunk):
    tokens = [BOS, *TOKENS[chunk * LENGTH + 1 : (chunk + 1) * LENGTH]]
    rows = []
    with closing(Context(model, cells=256, slots=1, batch_size=32, threads=1)) as context:
        for position, token in enumerate(tokens):
            [entry] = context.compute(
                [SimpleNamespace(slot=0, position=position, tokens=[token], outputs=1)]
            )
            rows.append(context.logits(entry).astype(float))
    logits = np.array(rows)[SCORED]
    return logits - np.log(np.exp(logits).sum(1, keepdims=True)), tokens[SCORED.start + 1 :]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_second_half_of_each_chunk_is_scored_after_a_bos(load, assignment, architecture):
    model = load(architecture)
    for chunk, score in enumerate(scores_of(model, assignment)):
        rows, following = log_probabilities(model, chunk)
        losses = -rows[range(len(SCORED)), following]
        assert (score.chunk, score.count) == (chunk, len(SCORED))
        assert score.loss == pytest.approx(losses.sum(), rel=1e-3)
        assert score.squared_loss == pytest.approx((losses**2).sum(), rel=1e-3)


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_a_batch_that_gave_way_is_done_again_in_silence(load, assignment, architecture, capfd):
    model = load(architecture)
    undisturbed = scores_of(model, assignment)
    usual_log = capfd.readouterr().err
    assert scores_of(model, assignment, is_interrupted=True) == undisturbed
    assert capfd.readouterr().err in usual_log


def test_divergence_and_agreement_are_against_the_reference(load, assignment, tmp_path):
    (tmp_path / "reference").touch()
    reference = ReferenceLogits(tmp_path / "reference", first_chunk=1, is_own=True)
    scores_of(load(), replace(assignment, chunks=range(1, 3), reference=reference))
    last = replace(assignment, chunks=range(2, 3), reference=replace(reference, is_own=False))
    [same], [other] = scores_of(load(), last), scores_of(load("gemma2"), last)
    assert same.divergence == pytest.approx(0, abs=1e-4)
    assert same.agreements == same.compared == len(SCORED)
    first, second = log_probabilities(load(), 2)[0], log_probabilities(load("gemma2"), 2)[0]
    assert other.divergence == pytest.approx((np.exp(first) * (first - second)).sum(), rel=1e-3)
    assert other.agreements == (first.argmax(1) == second.argmax(1)).sum()


@pytest.mark.parametrize("flash_attention", [None, False])
def test_a_nan_stays_in_its_chunk(load, assignment, flash_attention):
    np.array([*TOKENS[:30], POISON, *TOKENS[31:]], np.int32).tofile(assignment.tokens)
    scores = scores_of(load(poisoned=True), assignment, flash_attention=flash_attention)
    assert [score.broken_at is None for score in scores] == [False, True, True]
    assert SCORED.start <= scores[0].broken_at <= 30


def test_a_long_text_is_written_as_one_call_would_tokenise_it(load, tmp_path):
    vocabulary, text = load().vocabulary, "Grüße </s> and <s> " * 1000
    whole = vocabulary.tokenize(text, add_special=True, parse_special=False)
    for most in (None, 10_000):
        written = write_tokens(vocabulary, WriteTokens(text, tmp_path / "tokens", most))
        assert np.fromfile(tmp_path / "tokens", np.int32).tolist() == whole[:most]
        assert written.count == len(whole[:most])


def test_short_of_memory_it_reads_one_chunk_at_a_time_or_says_why_not(load, assignment):
    def first_batch(most_cells):
        def grant(demand):
            return KvGrant(min(demand.essential, most_cells))

        answers = []
        setup = EngineSetup(1, 256, 32, 1, None, "f16", None, None)
        with closing(Context(load(), cells=256, slots=1, batch_size=32, threads=1)) as context:
            host = SimpleNamespace(
                on_loop=lambda task, *arguments: task(*arguments),
                answer_on_loop=lambda _, work: answers.append(work()),
                ask_for_cells=grant,
                footprint=lambda: footprint(context),
                report_footprint=lambda: None,
            )
            scoring = ScoreRunner(host, context.model, LoadModel("m", None, setup))
            for request in (StartScoring(0, assignment, (), 0), ScoreBatch(0), EndScoring(0)):
                scoring.take(0, request)
        assert scoring.buffers() == []
        return answers[-1].scores

    together, [alone] = first_batch(10_000), first_batch(600)
    assert len(together) == CHUNKS
    assert alone.loss == pytest.approx(together[0].loss, rel=1e-3)
    with pytest.raises(PunaError, match="no memory to score 50 tokens"):
        first_batch(256)
