import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from puna.engine.costs import StepCosts
from puna.engine.speculative import MAX_DRAFT, NgramProposer, best_draft_length
from tests.support.random_gguf import ARCHITECTURES, WINDOW, prompt

DRAFTING = {"draft_limit": None}


def length_for(*drafters, token_cost=0.3):
    drafts = [drafter.propose(MAX_DRAFT) for drafter in drafters]
    return best_draft_length(drafts, token_cost, MAX_DRAFT)


def copying(length):
    text = list(range(200))
    return NgramProposer([*text, 999, *text[:length]])


@given(st.lists(st.sampled_from([0, 1, 0xD800, 262_143]), min_size=1, max_size=30))
def test_a_draft_goes_on_from_the_latest_of_the_longest_matches(tokens):
    size = len(tokens)
    matches = [
        (length, end)
        for end in range(size)
        for length in range(2, end + 1)
        if tokens[end - length : end] == tokens[size - length :]
    ]
    expected = [tokens[max(matches)[1]]] if matches else []
    assert NgramProposer(tokens).propose(1).tokens == expected


def test_a_loop_is_drafted_past_the_present():
    assert NgramProposer([1, 2, 3, 1, 2, 3, 1]).propose(7).tokens == [2, 3, 1, 2, 3, 1, 2]


def test_drafts_lengthen_while_they_are_right():
    drafter, lengths = copying(1), []
    for token in range(1, 150):
        drafter.observe(token)
        lengths.append(length_for(drafter))
    assert lengths == sorted(lengths)
    assert (lengths[0], lengths[-1]) == (0, MAX_DRAFT)


def test_drafts_stop_where_matches_do_not_go_on():
    dice = random.Random(0)
    drafter, drafted = NgramProposer(dice.choices(range(6), k=3000)), []
    for token in dice.choices(range(6), k=400):
        drafter.observe(token)
        drafted.append(length_for(drafter))
    assert any(drafted[:100])
    assert sum(drafted[100:]) < 15


def test_the_cost_of_a_token_is_learned_and_ignores_noise():
    costs = StepCosts()
    for tokens, seconds in [(101, 2.0), (1, 0.03), (1, 0.9), (1, 0.03), (1, 0.03)]:
        costs.record(tokens, seconds)
    assert costs.token_cost == pytest.approx(0.66, abs=0.01)
    for _ in range(20):
        costs.record(1, 0.033)
    assert costs.token_cost == pytest.approx(0.66, abs=0.01)


def test_one_slow_prompt_does_not_end_drafts_for_good():
    costs = StepCosts()
    for tokens, seconds in [(20, 9.0), (1, 0.03), (1, 0.03), (1, 0.03)]:
        costs.record(tokens, seconds)
    assert length_for(copying(40), token_cost=costs.token_cost) > 0


def test_drafts_are_shorter_where_a_token_costs_more():
    lengths = [length_for(copying(12), token_cost=cost) for cost in (0.02, 0.3, 0.9)]
    assert lengths[0] > lengths[1] > lengths[2] == 0


def test_one_job_does_not_draft_at_the_cost_of_the_others():
    stories = [NgramProposer([seed]) for seed in range(3)]
    assert length_for(copying(40)) > 3
    assert length_for(copying(40), *stories) == 0
    assert 0 < length_for(*(copying(40) for _ in range(4))) < length_for(copying(40))


@pytest.mark.parametrize("cap", [0, 2])
def test_one_requests_cap_on_drafts_binds_no_other(new_engine, monkeypatch, cap):
    monkeypatch.setattr(StepCosts, "record", lambda *_, **__: None)
    engine, loop = new_engine(), {"logit_bias": ((10, 99.0),)}
    engine.engine._costs.token_cost = 0.02
    free = engine.submit([10] * 40, 100, request=DRAFTING, **loop)
    capped = engine.submit([10] * 41, 300, request={"draft_limit": cap}, **loop)
    while not free.finish:
        engine.engine.step()
        engine.steps += 1
    assert engine.steps < 20
    engine.drain()
    assert capped.tokens == [10] * 300
    assert capped.finish.counts.drafted == capped.finish.counts.accepted <= 100 * cap


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("sampling", [{}, {"temperature": 1, "seed": 3, "top_k": 40}])
def test_drafts_change_no_token_whether_they_are_right_or_wrong(
    new_engine, assert_as_alone, monkeypatch, architecture, sampling
):
    monkeypatch.setattr(StepCosts, "record", lambda *_, **__: None)  # so that no clock has a say
    # With so few tokens to choose from, the reply keeps meeting its own past.
    sampling = {"logit_bias": ((10, 30.0), (11, 27.0)), **sampling}
    engine, tokens = new_engine(architecture, cells=256), prompt(0, 20)
    outcome = engine.run(tokens, 6 * WINDOW, request=DRAFTING, **sampling)
    assert outcome.finish.counts.generated == 6 * WINDOW
    assert_as_alone(outcome, tokens, architecture, **sampling)
    if "amba" in architecture:
        assert engine.steps == 6 * WINDOW
    elif "seed" not in sampling:
        assert engine.steps < 4 * WINDOW
    follow_up = [*tokens, *outcome.tokens, 9]
    assert_as_alone(engine.run(follow_up), follow_up, architecture)
