"""The sampler's shortlist, against llama.cpp's chain on the whole of a large vocabulary."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from puna.llama import sampler
from puna.llama.context import Context
from puna.llama.log import start_backend
from puna.llama.model import LlamaModel
from puna.llama.sampler import Sampler
from puna.messages.generate import Sampling
from tests.support.scripted_gguf import write_model

USUAL = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "seed": 5}
OPTIONS = [
    {},
    {"temperature": 0},
    {"top_k": 1},
    {"top_k": 200, "top_p": 1, "temperature": 5},
    {"repeat_penalty": 3, "repeat_last_n": 64, "presence_penalty": 1, "top_k": 2},
    {"repeat_penalty": 0.2, "repeat_last_n": 64},
    {"dry_multiplier": 2, "dry_allowed_length": 1, "dry_penalty_last_n": 32, "top_k": 3},
    {"typical_p": 0.7, "min_p": 0.05, "xtc_probability": 0.5, "xtc_threshold": 0.02},
    {"top_k": 3, "logit_bias": ((300, -math.inf), (301, -9.0), (302, -9.0), (4000, 4.0))},
]


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    start_backend()
    path = tmp_path_factory.mktemp("model") / "model.gguf"
    write_model(path, ("a",), added_tokens=[f"word{number}" for number in range(4500)])
    context = Context(LlamaModel(path), cells=256, slots=1, batch_size=32, threads=1)
    context.compute([SimpleNamespace(slot=0, position=0, tokens=[1], outputs=1)])
    yield context
    context.close()


def picks(context, options):
    """The logits are plain, tied or masked by turns. Some tokens are always among the likeliest."""
    chain = Sampler(Sampling(**USUAL | options), context.model.vocabulary, [7, 8, 9])
    dice, logits = np.random.default_rng(0), context.logits(0)
    for step in range(80):
        logits[:] = dice.normal(size=len(logits))
        logits[[300, 301, 302, -1]] += 4
        if step % 4 == 2:
            logits[:] = logits.round(1)
        if step % 4 == 3:
            logits[dice.random(len(logits)) > dice.choice((0.002, 0.1))] = -math.inf
        yield chain.sample(context, 0)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_seeded_reply_is_the_one_that_the_whole_vocabulary_gives(context, options, monkeypatch):
    quick = list(picks(context, options))
    monkeypatch.setattr(sampler, "_MAX_SHORTLIST", 0)
    assert quick == list(picks(context, options))


def test_the_usual_options_do_not_sort_the_whole_vocabulary(context, monkeypatch):
    monkeypatch.delattr(sampler.lib, "llama_sampler_sample")
    assert next(picks(context, {"top_k": 1})) == context.logits(0).argmax()
