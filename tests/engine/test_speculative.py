import random
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from puna.engine.costs import StepCosts, WidthCosts
from puna.engine.kv_slots import Rewind
from puna.engine.speculation.draft import MAX_DRAFT, Draft
from puna.engine.speculation.lookup import NgramProposer
from puna.engine.speculation.policy import Policy
from tests.support.random_gguf import ARCHITECTURES, WINDOW, prompt

DRAFTING = {"draft_limit": None}


def measured(seconds_of):
    costs = WidthCosts(1)
    for tokens in [1, 2, 1, 4, 1, 8, 1, 16, 1, 32] * 4:
        costs.record(1, tokens, seconds_of(tokens))
    return costs


@cache
def linear(token_cost):
    return measured(lambda tokens: 1 + token_cost * (tokens - 1) + 0.2 * (tokens > 1))


def length_for(*drafters, token_cost=0.3, costs=None, rewind=None):
    drafts = [drafter.propose(MAX_DRAFT) for drafter in drafters]
    return Policy(costs or linear(token_cost), rewind or Rewind()).choose(drafts, MAX_DRAFT).length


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


def test_the_cost_of_each_width_is_learned_through_noise_and_drift():
    dice, costs, truth = random.Random(0), WidthCosts(1), {1: 1, 4: 1.1, 8: 1.2, 16: 2.4}
    for step in range(600):
        tokens, hiccup = dice.choice(list(truth)), 20 if dice.random() < 0.05 else 1
        costs.record(1, tokens, truth[tokens] * 0.03 * (1 + step / 200) * hiccup)
    learned = {tokens: costs.of(tokens) / costs.of(1) for tokens in (*truth, 12)}
    assert learned == pytest.approx(truth | {12: 1.8}, rel=0.05)


def test_a_draft_is_as_long_as_the_widths_that_are_cheap():
    costs = measured(lambda tokens: 1 if tokens <= 8 else tokens / 4)
    assert length_for(copying(12), costs=costs) == 7


def widths_taken(truth, chances, steps):
    """Of a reply that has had two narrow steps, and now gets the same draft again and again."""
    costs, taken = WidthCosts(1), [1, 3] * 3
    for width in taken:
        costs.record(1, width, truth(width))
    policy, draft = Policy(costs, Rewind()), Draft([0] * 31, chances, 31)
    for _ in range(steps):
        taken.append(width := 1 + policy.choose([draft], 31).length)
        costs.record(1, width, truth(width))
    return taken[-steps:]


def test_narrow_steps_that_are_free_do_not_lead_to_a_wide_one_on_a_doubtful_draft():
    chances = [0.4] + [0.9] * 30

    def cost(width):
        return max(1, 0.6 + 0.12 * width)

    def speed(width):
        return (1 + sum(Draft(chances=chances[: width - 1]).survival)) / cost(width)

    assert min(map(speed, widths_taken(cost, chances, 5))) > 0.9 * max(map(speed, range(1, 33)))


def test_where_wide_steps_are_free_too_a_few_steps_find_that_out():
    assert widths_taken(lambda _: 1, [0.5] + [0.97] * 30, 4)[-1] > 24


@pytest.mark.parametrize("chance", [0.5, 0.6, 0.7])
def test_middling_drafts_widen_too_where_that_is_free(chance):
    longest_worth_trying = sum(chance**length >= 0.03 for length in range(1, 32))
    assert widths_taken(lambda _: 1, [chance] * 31, 40)[-1] == 1 + longest_worth_trying


def test_a_slow_prompt_says_nothing_of_what_drafts_cost():
    costs = StepCosts()
    costs.record(20, 9.0, is_prefill=True)
    for _ in range(3):
        costs.record(1, 0.03)
    assert length_for(copying(40), costs=costs.widths) > 0


def test_widths_that_once_were_slow_are_tried_again():
    costs = measured(lambda tokens: tokens * 3 - 2)
    assert length_for(copying(40), costs=costs) == 0
    for _ in range(1000):
        costs.record(1, 1, 1)
    assert length_for(copying(40), costs=costs) > 0


def test_a_model_that_must_start_over_after_a_wrong_guess_risks_less():
    careful = length_for(copying(12), token_cost=0.1, rewind=Rewind(recurrent=True))
    assert 0 < careful < length_for(copying(12), token_cost=0.1)


def test_proposers_that_agree_add_up_and_otherwise_the_likelier_wins():
    lookup = Draft([1, 2, 3], [0.4, 0.5, 0.6])
    assert lookup.merged(Draft([1], [0.9])) == Draft([1, 2, 3], [0.9, 0.5, 0.6])
    assert lookup.merged(Draft([7], [0.9])).tokens == [7]
    assert lookup.merged(Draft([7], [0.5])) == lookup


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
    monkeypatch.setattr(WidthCosts, "of", lambda _, tokens: 1 + 0.02 * tokens)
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
    if "seed" not in sampling:
        assert engine.steps < 4 * WINDOW
    follow_up = [*tokens, *outcome.tokens, 9]
    assert_as_alone(engine.run(follow_up), follow_up, architecture)
