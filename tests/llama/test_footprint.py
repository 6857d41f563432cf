"""A dry load against a real one."""

from contextlib import closing

import pytest

from puna.gguf.header import read_header
from puna.llama.context import Context
from puna.llama.footprint import dry_needs, footprint
from puna.llama.log import start_backend
from puna.llama.model import LlamaModel
from puna.messages.sizes import Growth
from puna.pool.estimate import SLACK_BYTES, generous_bound, with_weights
from puna.pool.planner import PlacementOptions, plan_layers
from tests.support.random_gguf import ARCHITECTURES, LAYERS, WIDTH, write_random_model

SETUP = {"cells": 4096, "slots": 64, "batch_size": 512}


@pytest.mark.parametrize("flash_attention", [True, False])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_dry_load_foretells_what_a_real_one_takes(tmp_path, architecture, flash_attention):
    start_backend()
    path = write_random_model(tmp_path / "m.gguf", architecture)

    def measured(measure, is_dry):
        with (
            closing(LlamaModel(path, is_dry=is_dry)) as model,
            closing(Context(model, threads=1, flash_attention=flash_attention, **SETUP)) as context,
        ):
            return measure(context)

    header = read_header(path)
    needs = with_weights(measured(dry_needs, True), header)
    real = measured(footprint, False).total_bytes
    assert plan_layers(needs, [], PlacementOptions()).ram == pytest.approx(real, rel=0.02)
    has_cache = {"mamba": [False] * 3, "jamba": [False, True, False]}
    assert [layer.cache != Growth() for layer in needs.layers] == has_cache.get(
        architecture, [True, True, False]
    )
    bound = generous_bound(
        weights=sum(tensor.size for tensor in header.tensors),
        blocks=LAYERS,
        width=WIDTH,
        cells=SETUP["cells"],
        batch_size=SETUP["batch_size"],
        recurrent_states=SETUP["slots"] if architecture in ("mamba", "jamba") else 0,
        has_dense_attention=not flash_attention,
    )
    assert real < bound - SLACK_BYTES


@pytest.mark.parametrize("flash_attention", [True, False])
@pytest.mark.parametrize("architecture", ["llama", "gemma2", "jamba"])
def test_a_footprint_foretells_a_larger_cache(tmp_path, architecture, flash_attention):
    start_backend()
    path = write_random_model(tmp_path / "m.gguf", architecture)
    with (
        closing(LlamaModel(path)) as model,
        closing(Context(model, threads=1, flash_attention=flash_attention, **SETUP)) as context,
    ):
        before = footprint(context)
        context.grow(16384)
        growth = footprint(context).total_bytes - before.total_bytes
    assert 0.99 * growth <= before.growth_to(16384, before.ram_growth) <= 2.5 * growth
