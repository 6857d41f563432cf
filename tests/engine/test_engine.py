"""The engine on real llama.cpp. Whatever it does to save work, a reply is that of a cold run."""

import random

import pytest
from llama_cpp import llama_cpp

from puna.llama.base_context import has_beaten
from puna.llama.thread_budget import ThreadBudget
from puna.messages.generate import ContextLimit, Shift
from tests.support.random_gguf import ARCHITECTURES, POISON, WINDOW, prompt

NO_POISON = {"logit_bias": ((POISON, -1e9),)}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_one_early_token_changes_the_logits_by_more_than_these_tests_allow(
    new_engine, architecture
):
    rest = prompt(0, 8)
    first, second = (new_engine(architecture).run([start, *rest]) for start in (10, 11))
    assert first.scores != pytest.approx(second.scores, abs=0.01)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_six_prompts_together_get_what_each_gets_alone(new_engine, assert_as_alone, architecture):
    engine = new_engine(architecture)
    prompts = [prompt(seed, length) for seed, length in enumerate((1, 5, 5, 40, 130, 600))]
    outcomes = [engine.submit(tokens) for tokens in prompts]
    engine.drain()
    assert engine.steps < 2 * 12, "they should have shared their steps"
    for outcome, tokens in zip(outcomes, prompts, strict=True):
        assert_as_alone(outcome, tokens, architecture)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_reuse_of_a_prefix_never_changes_a_reply(new_engine, assert_as_alone, architecture):
    engine = new_engine(architecture, cells=512)
    document = prompt(1, 6 * WINDOW)
    first = engine.run(document)
    follow_up = [*document, *first.tokens, 7, 8]
    cached = []
    for tokens in (follow_up, document, [*document[:50], 9], prompt(2, 400), document[:99]):
        outcome = engine.run(tokens)
        assert_as_alone(outcome, tokens, architecture)
        cached.append(outcome.finish.counts.cached)
    assert cached[0] == len(document) + 11
    assert cached[1:3] == ([0, 0] if "amba" in architecture else [len(document) - 1, 32])


def test_a_window_that_has_been_recycled_is_not_resumed_from(new_engine, assert_as_alone):
    engine, dice = new_engine("gemma2", cells=512, slots=3), random.Random(0)
    documents = [prompt(seed, 220) for seed in range(3)]
    was_recycled = False
    for _ in range(40):
        tokens = dice.choice(documents)[: dice.randint(10, 220)]
        assert_as_alone(engine.run(tokens, 4), tokens, "gemma2")
        was_recycled |= any(engine.context.kv.oldest_position(slot) > 0 for slot in range(3))
    assert was_recycled


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_replies_go_on_unchanged_while_the_cache_grows(new_engine, assert_as_alone, architecture):
    engine = new_engine(architecture, cells=256, ceiling=4096)
    prompts = [prompt(1, 200) + prompt(seed, 10) for seed in range(4)]
    outcomes = [engine.submit(tokens, 40) for tokens in prompts]
    engine.drain()
    # Four copies of the prefix would need 1,024 cells, so each kind of model has shared it.
    assert engine.context.capacity == 512
    for outcome, tokens in zip(outcomes, prompts, strict=True):
        assert_as_alone(outcome, tokens, architecture)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_requests_take_turns_in_a_cache_too_small_for_all(
    new_engine, assert_as_alone, architecture
):
    engine = new_engine(architecture, cells=256)
    prompts = [prompt(seed, 60) for seed in range(4)]
    outcomes = [engine.submit(tokens, 40) for tokens in prompts]
    engine.drain()
    for outcome, tokens in zip(outcomes, prompts, strict=True):
        assert (outcome.finish.reason, outcome.finish.counts.generated) == ("length", 40)
        assert_as_alone(outcome, tokens, architecture)


def test_a_long_reply_that_was_put_aside_catches_up_in_wide_batches(new_engine):
    engine = new_engine(cells=256)
    outcomes = [engine.submit([first, 9], 130) for first in (7, 8)]
    engine.drain()
    assert [outcome.finish.counts.generated for outcome in outcomes] == [130, 130]
    assert engine.steps < 150


def test_what_cannot_fit_even_alone_is_told_so(new_engine):
    engine = new_engine(cells=256)
    cut, refused = engine.run(prompt(0, 250), 99), engine.run(prompt(1, 300))
    assert (cut.finish.reason, cut.finish.counts.generated) == ("memory", 7)
    assert "300 tokens, but there is memory for only 256" in str(refused.error)


@pytest.mark.parametrize("flash_attention", [True, False])
def test_nan_logits_end_only_their_own_request(new_engine, assert_as_alone, flash_attention):
    engine = new_engine(poisoned=True, flash_attention=flash_attention)
    bad_prompt = [*prompt(0, 20), POISON, *prompt(1, 80)]
    before = engine.submit(prompt(2, 10), **NO_POISON)
    engine.engine.step()
    bad, beside = engine.submit(bad_prompt), engine.submit(prompt(3, 70), **NO_POISON)
    engine.drain()
    after = engine.run(bad_prompt[:20], **NO_POISON)
    assert "NaN or infinite logits at position 100" in str(bad.error)
    assert after.finish.counts.cached == 0
    for outcome, tokens in (
        (before, prompt(2, 10)),
        (beside, prompt(3, 70)),
        (after, bad_prompt[:20]),
    ):
        assert_as_alone(outcome, tokens, poisoned=True, **NO_POISON)


def test_a_cancelled_request_gives_its_slot_to_the_next_in_one_step(new_engine):
    engine = new_engine(slots=1)
    engine.submit(prompt(0, 5), 999)
    waiting = engine.submit(prompt(1, 5), 1)
    engine.engine.step()
    engine.engine.cancel(0)
    engine.engine.step()
    assert waiting.finish.counts.generated == 1


def test_num_thread_holds_only_while_every_running_request_sets_it(new_engine, monkeypatch):
    engine, used = new_engine(threads=4), []
    monkeypatch.setattr(ThreadBudget, "threads_at", lambda *_: 3)
    monkeypatch.setattr(llama_cpp, "llama_set_n_threads", lambda _, count, __: used.append(count))
    engine.submit(prompt(0, 5), 2)
    engine.submit(prompt(1, 5), 3, request={"threads": 2})
    engine.submit(prompt(2, 5), 4, request={"threads": 1})
    engine.drain()
    assert used == [3, 3, 2, 1]


def test_a_batch_shows_other_threads_that_it_advances(new_engine):
    engine = new_engine(cells=256, ceiling=512)
    for length in (5, 300):  # the second is in a new context
        has_beaten()
        assert not has_beaten()
        engine.run(prompt(length, length), 1)
        assert has_beaten()


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_reply_keeps_its_turn_across_a_context_shift(new_engine, is_cancelled):
    engine = new_engine(slots=1)
    limit = ContextLimit(42, "key")
    first = engine.submit(prompt(1, 40), 6, request={"context_limit": limit})
    second = engine.submit(prompt(2, 10), 2)
    engine.drain()
    assert (first.finish, second.finish) == (None, None)
    if is_cancelled:
        engine.engine.cancel(0)
    else:
        engine.engine.shift(Shift("key", prompt(3, 10)))
        while not first.finish:
            engine.engine.step()
        assert (first.finish.counts.generated, second.finish) == (6, None)
    engine.drain()
    assert second.finish.counts.generated == 2
