"""Each sampling option, judged by the model's own log-probabilities of what was picked."""

import math

import numpy as np
import pytest

from puna.errors import BadRequestError
from tests.support.scripted_gguf import EOS

PROMPT = [1, 50, 60, 70]
HOT = {"temperature": 1.0, "seed": 1}


@pytest.fixture
def sample(new_engine):
    return lambda length=60, **sampling: new_engine().run(PROMPT, length, **sampling)


def likelier(entry):
    """The probabilities of the rivals that were ahead of the pick."""
    return [math.exp(logprob) for _, logprob in entry.top if logprob > entry.logprob]


def worst_rank(outcome):
    return max(len(likelier(entry)) for entry in outcome.logprobs)


def repeats(tokens, length=1):
    runs = [tuple(tokens[start : start + length]) for start in range(len(tokens) - length + 1)]
    return len(runs) - len(set(runs))


def test_no_temperature_picks_the_likeliest_and_a_high_one_does_not(sample):
    assert worst_rank(sample()) == 0
    assert worst_rank(sample(**HOT)) == 20


@pytest.mark.parametrize("mirostat", [0, 1, 2])
def test_a_seed_repeats_a_reply_and_no_seed_does_not(sample, mirostat):
    def tokens(seed):
        return sample(temperature=1.0, seed=seed, mirostat=mirostat).tokens

    for seed in (0, 7, 2**32 - 1, 2**40, -5):
        assert tokens(seed) == tokens(seed) != tokens(8)
    assert tokens(-1) != tokens(-1)


def test_a_seeded_reply_is_the_same_beside_other_requests(sample, new_engine):
    engine = new_engine()
    outcomes = [engine.submit(PROMPT, 20, temperature=1.0, seed=seed) for seed in (2, 1, 3)]
    engine.drain()
    assert outcomes[1].tokens == sample(20, **HOT).tokens


def test_top_k_keeps_the_k_likeliest(sample):
    assert worst_rank(sample(**HOT, top_k=3)) == 2


def test_top_p_keeps_the_likeliest_up_to_that_mass(sample):
    masses = [sum(likelier(entry)) for entry in sample(**HOT, top_p=0.3).logprobs]
    assert 0.15 < max(masses) < 0.3


def test_min_p_keeps_those_near_the_likeliest(sample):
    entries = sample(**HOT, min_p=0.5).logprobs
    assert 0.5 <= min(math.exp(entry.logprob - entry.top[0][1]) for entry in entries) < 0.9


@pytest.fixture
def first_picks(new_engine):
    """The first token's probabilities, and the tokens that 300 seeds pick from them."""
    engine = new_engine()

    def picks(**sampling):
        runs = [engine.run(PROMPT, 1, temperature=1, seed=seed, **sampling) for seed in range(300)]
        weights = np.exp(engine.context.logits(0).astype(float))
        weights[EOS] = 1e-300  # it is banned in these tests
        return weights / weights.sum(), {run.tokens[0] for run in runs}

    return picks


def test_typical_p_keeps_the_tokens_whose_surprise_is_nearest_the_entropy(first_picks):
    chances, picked = first_picks(typical_p=0.15)
    surprise = -np.log(chances)
    nearest = np.argsort(abs(surprise - chances @ surprise))
    count = np.searchsorted(np.cumsum(chances[nearest]), 0.15) + 1
    assert picked == set(nearest[:count])


def test_xtc_removes_all_but_the_least_of_the_likely(first_picks):
    chances, picked = first_picks(xtc_probability=1, xtc_threshold=0.03)
    *removed, least = sorted(np.flatnonzero(chances >= 0.03), key=lambda token: -chances[token])
    assert removed
    assert picked.isdisjoint(removed)
    assert least in picked


@pytest.mark.parametrize("mirostat", [1, 2])
def test_mirostat_steers_surprise_toward_tau(sample, mirostat):
    calm, wild = (sum(sample(**HOT, mirostat=mirostat, mirostat_tau=tau).scores) for tau in (1, 9))
    assert calm > wild + 30


@pytest.mark.parametrize(
    "penalty", [{"repeat_penalty": 100}, {"presence_penalty": 50}, {"frequency_penalty": 50}]
)
def test_a_heavy_penalty_stops_repeats_of_reply_and_prompt_within_its_window(sample, penalty):
    assert repeats(sample(repeat_last_n=0, **penalty).tokens) > 0
    assert repeats(PROMPT + sample(repeat_last_n=64, **penalty).tokens) == 0


def test_penalties_come_before_top_k(sample):
    penalty = {"repeat_penalty": 1.5, "repeat_last_n": 16}
    assert sample(top_k=1, **penalty).tokens == sample(**penalty).tokens


def test_a_negative_penalty_lifts_a_token_from_outside_the_top_k(sample):
    assert set(sample(top_k=1, presence_penalty=-99, repeat_last_n=4).tokens) <= set(PROMPT)


def test_dry_stops_repeated_runs(sample):
    few = {"logit_bias": tuple((token, 15.0) for token in range(100, 108))}
    dry = {"dry_multiplier": 9, "dry_allowed_length": 2, "dry_penalty_last_n": 99}
    assert repeats(sample(**few).tokens, 3) > 0
    assert repeats(sample(**few, **dry).tokens, 3) == 0


def test_logit_bias_forces_or_bans_a_token_and_leaves_the_logprobs_the_models_own(sample):
    forced = sample(5, logit_bias=((77, 100.0),))
    assert forced.tokens == [77] * 5
    assert max(forced.scores) < -1
    favourite = sample(1).tokens[0]
    assert favourite not in sample(logit_bias=((favourite, -100.0),)).tokens


def test_a_bias_for_a_token_that_does_not_exist_is_refused(sample):
    with pytest.raises(BadRequestError, match="logit_bias: token id 9999"):
        sample(logit_bias=((9999, 1.0),))
