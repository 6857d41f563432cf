"""OLLAMA_KV_CACHE_TYPE, on real llama.cpp."""

from contextlib import closing
from unittest.mock import patch

import pytest

from puna.llama.footprint import dry_needs
from puna.llama.log import start_backend
from puna.messages.worker import CacheSetup, EngineSetup, Weights
from puna.worker.startup import open_context, open_model
from tests.support import random_gguf
from tests.support.random_gguf import prompt

DOCUMENT = prompt(1, 700)


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "jamba"])
def test_a_snapshot_serves_its_own_cache_type_and_no_other(new_engine, architecture):
    def once(cache_type):
        engine = new_engine(architecture, disk=2**30, flash_attention=True, cache_type=cache_type)
        outcome = engine.run(DOCUMENT, 4, temperature=0)
        engine.engine.cache.flush()
        engine.close()
        return outcome

    cold, *others, warm = map(once, ["q8_0", "f16", "q4_0", "q8_0"])
    assert [outcome.finish.counts.cached for outcome in (cold, *others)] == [0, 0, 0]
    assert (warm.finish.counts.cached, warm.finish.counts.cached_from) == (699, "disk")
    assert warm.tokens == cold.tokens
    assert warm.scores == pytest.approx(cold.scores, abs=0.01)


def test_a_quantised_cache_keeps_its_contents_as_it_grows(new_engine):
    def second_reply(**sizes):
        engine = new_engine(cache_type="q8_0", **sizes)
        engine.run(DOCUMENT[:200], 1)
        return engine.run(DOCUMENT, 4, temperature=0)

    grown, roomy = second_reply(cells=256, ceiling=1024), second_reply()
    assert (grown.finish.counts.cached, grown.tokens) == (200, roomy.tokens)
    assert grown.scores == pytest.approx(roomy.scores, abs=0.01)


@pytest.mark.parametrize(
    ("head_size", "flash_attention", "reason"),
    [(64, None, None), (64, False, "OLLAMA_FLASH_ATTENTION"), (48, None, "does not divide")],
)
def test_a_cache_that_cannot_be_quantised_is_f16_with_a_warning(
    tmp_path, head_size, flash_attention, reason
):
    start_backend()
    shapes = dict.fromkeys(random_gguf._ATTENTION, (head_size, head_size))
    with patch.multiple(random_gguf, WIDTH=head_size, _ATTENTION=shapes):
        weights = Weights(random_gguf.write_random_model(tmp_path / "m.gguf"), "")

    def opened(cache_type):
        cache = CacheSetup(tmp_path, 0, 0)
        setup = EngineSetup(1, 4096, 512, 1, flash_attention, cache_type, None, cache)
        with closing(open_model(weights, setup)) as model:
            context, warnings = open_context(model, setup)
            with closing(context):
                return dry_needs(context).layers[0].cache.per_cell, warnings

    (size, warnings), (full_size, _) = opened("q8_0"), opened("f16")
    if reason:
        assert size == full_size
        assert [reason in warning and "f16, not q8_0" in warning for warning in warnings] == [True]
    else:
        assert (size / full_size, warnings) == (pytest.approx(34 / 64, abs=0.01), ())
