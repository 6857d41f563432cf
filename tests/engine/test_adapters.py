import numpy as np
import pytest

from puna.messages.generate import Adapter
from tests.support.attachments import write_adapter
from tests.support.random_gguf import prompt

PLENTY = 2**30
TEXT = prompt(0, 300)


@pytest.fixture
def adapted(tmp_path):
    def request(seed, **edits):
        path = write_adapter(tmp_path / f"{seed}.gguf", seed=seed, **edits)
        return {"adapters": (Adapter(path, f"sha256:{seed}"),)}

    return request


def assert_same(outcome, expected):
    assert outcome.tokens == expected.tokens
    assert outcome.scores == pytest.approx(expected.scores, abs=0.01)


def test_an_adapter_changes_the_logits_and_the_base_beside_it_is_unchanged(new_engine, adapted):
    one, other = adapted(1), adapted(2)
    requests = [{}, one, other, {"adapters": one["adapters"] + other["adapters"]}]
    alone = [new_engine().run(TEXT, 20, request=request) for request in requests]
    firsts = [outcome.scores[0] for outcome in alone]
    assert np.diff(sorted(firsts)).min() > 0.01

    engine = new_engine(cells=512, ceiling=4096)  # so that it grows, into a new context
    together = [engine.submit(TEXT, 20, request=request) for request in requests]
    engine.drain()
    for outcome, expected in zip(together, alone, strict=True):
        assert outcome.finish.counts.cached == 0
        assert_same(outcome, expected)


@pytest.mark.parametrize("tier", ["a slot", "RAM", "disk"])
def test_what_another_adapter_computed_is_a_miss(new_engine, adapted, tier):
    setup = {"a slot": {}, "RAM": {"ram": PLENTY, "slots": 1}, "disk": {"disk": PLENTY}}[tier]
    engine, requests = new_engine(**setup), [adapted(1), {}, adapted(2)]
    firsts = []
    for is_again in (False, True):
        for index, request in enumerate(requests):
            outcome = engine.run(TEXT, request=request)
            assert outcome.finish.counts.cached == (len(TEXT) - 1) * is_again
            if is_again:
                assert outcome.finish.counts.cached_from == tier
                assert_same(outcome, firsts[index])
            firsts.append(outcome)
            if tier == "disk":
                engine.engine.cache.flush()
                engine.close()
                engine = new_engine(**setup)


@pytest.mark.parametrize("flash_attention", [None, False])
def test_a_bad_adapter_fails_alone(new_engine, adapted, assert_as_alone, flash_attention):
    engine = new_engine(flash_attention=flash_attention)
    plain = engine.submit(TEXT)
    poisoned = engine.submit(TEXT, request=adapted(10, scale=np.nan))
    foreign = engine.submit(TEXT, request=adapted(11, architecture="gemma2"))
    engine.drain()
    assert "NaN" in str(poisoned.error)
    assert "sha256:11 could not be loaded" in str(foreign.error)
    assert_as_alone(plain, TEXT)


def test_a_bad_adapter_in_the_first_cell_of_the_cache_fails_alone(
    new_engine, adapted, assert_as_alone
):
    engine = new_engine()
    poisoned = engine.submit(prompt(1, 1200), request=adapted(10, scale=np.nan))
    plain = engine.submit(TEXT)
    engine.drain()
    assert "NaN" in str(poisoned.error)
    assert_as_alone(plain, TEXT)


def test_adapters_that_nobody_uses_make_way(new_engine, adapted):
    engine, first = new_engine(), adapted(20)
    before = engine.run(TEXT[:9], request=first)
    for seed in range(21, 31):
        engine.run(TEXT[:9], 1, request=adapted(seed))
    assert len(engine.context.model.adapters.buffers) <= 6
    assert_same(engine.run(TEXT[:9], request=first | {"cache_use": "off"}), before)
