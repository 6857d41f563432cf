import math
import random
import statistics
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from puna.messages.score import Score
from puna.service.evaluate.long_context import find_breakdown
from puna.service.evaluate.perplexity import Journal, plan_turns, round_length
from puna.service.evaluate.results import Estimate, find_jumps


def score_of(losses, chunk=0, start=0, **fields):
    squares = sum(loss**2 for loss in losses)
    return Score(chunk, start, len(losses), sum(losses), squares, **fields)


def jumps_in(perplexities):
    return find_jumps(dict(enumerate(map(math.log, perplexities))))[0]


def bands(*perplexities):
    return [
        score_of([math.log(value)] * 100, start=100 * index)
        for index, value in enumerate(perplexities)
    ]


def test_the_error_is_that_of_the_mean_loss_and_broken_chunks_are_left_out():
    losses = [1.0, 2.5, 0.25, 4.0, 3.0]
    scores = [score_of(losses[:2]), score_of([9.0], broken_at=3), score_of(losses[2:])]
    estimate, perplexity = Estimate.of(scores), math.exp(statistics.mean(losses))
    assert estimate.perplexity == pytest.approx(perplexity)
    assert estimate.standard_error == pytest.approx(perplexity * statistics.stdev(losses) / 5**0.5)


def test_a_perplexity_beyond_any_float_is_not_finite():
    assert Estimate.of([score_of([800.0])]).perplexity is None


@pytest.mark.parametrize(
    ("perplexities", "jumps"),
    [
        ([8.1, 8.5, 9.2, 16.8, 7.7, 8.5], [3]),
        ([8.5, 16.8], [1]),
        ([8, 9, 900, 8, 7000, 9], [4, 2]),
        ([8.5, 8.5, 8.5, 10], []),
        ([5, 14, 8, 22, 11, 6, 17], []),
        ([8.5], []),
        ([], []),
    ],
)
def test_a_jump_is_far_above_both_the_usual_chunk_and_their_spread(perplexities, jumps):
    assert jumps_in(perplexities) == jumps


def test_few_chunks_of_an_uneven_text_are_called_jumps():
    dice = random.Random(0)
    assert len(jumps_in([dice.lognormvariate(2, 0.35) for _ in range(600)])) <= 3


def test_a_breakdown_is_the_first_rise_or_the_first_broken_position():
    assert find_breakdown(bands(9, 3, 2.5, 2.7, 3)) == (None, [])
    position, [rise] = find_breakdown(bands(9, 3, 2.5, 2.7, 400, 900))
    assert (position, rise.is_fault) == (400, True)
    position, [finding] = find_breakdown([*bands(3, 3), score_of([1.0], start=200, broken_at=201)])
    assert position == 201
    assert "not finite at position 201" in finding.text


def test_a_journal_keeps_what_came_before_and_after_a_torn_line(tmp_path):
    scores = [score_of([0.1 * chunk + 1], chunk, seconds=0.5) for chunk in range(4)]
    journal = Journal(tmp_path, "run")
    journal.append(scores[:3])
    [path] = tmp_path.glob("v1/*.jsonl")
    path.write_bytes(path.read_bytes()[:-9] + b"\xff")
    assert journal.read() == scores[:2]
    journal.append(scores[2:])
    assert journal.read() == scores
    assert Journal(tmp_path, "another run").read() == []


def test_a_journal_outlasts_a_shorter_run(tmp_path):
    journal = Journal(tmp_path, "run")
    journal.append([score_of([1.0], chunk) for chunk in range(4)])
    journal.finish(2)
    assert len(journal.read()) == 4
    journal.finish(4)
    assert journal.read() == []


def test_a_journal_of_the_first_format_opens(tmp_path):
    journal = Journal(tmp_path, "run")
    journal.append([])
    [path] = tmp_path.glob("v1/*.jsonl")
    path.write_text(
        '\n{"chunk": 0, "start": 2, "count": 1, "loss": 2.0, "squared_loss": 4.0, "broken_at": null'
        ', "compared": 1, "divergence": 0.25, "agreements": 1, "seconds": 0.5}'
    )
    assert journal.read() == [Score(0, 2, 1, 2, 4, None, 1, 0.25, 1, 0.5)]


@given(st.lists(st.tuples(st.integers(0, 20), st.booleans()), min_size=1), st.integers(1, 9))
def test_turns_score_every_chunk_once_and_while_its_reference_is_there(models, round_chunks):
    compared = [index for index, (_, is_compared) in enumerate(models) if index and is_compared]
    left = [range(done, 20) for done, _ in models]
    scored, kept = [[] for _ in models], range(0)
    for turn in plan_turns(left, compared, Path(), round_chunks):
        scored[turn.model] += [chunk for chunk in turn.chunks if turn.model or chunk in left[0]]
        if turn.reference and turn.reference.is_own:
            kept = turn.chunks
        if turn.model in compared:
            assert set(turn.chunks) <= set(kept)
            assert turn.reference.first_chunk == kept.start
        assert len(kept) <= round_chunks
    assert scored == list(map(list, left))


def test_a_round_is_bounded_and_leaves_half_of_the_disk():
    assert round_length(255 * 49152, free_disk=2**40) == 84
    assert round_length(255 * 49152, free_disk=110 * 10**6) == 2
    assert round_length(2**40, free_disk=2**40) == 1
