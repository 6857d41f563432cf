"""A dry load against a real one."""

from contextlib import closing

import pytest

from puna.gguf.header import read_header
from puna.llama.context import Context
from puna.llama.footprint import dry_needs, footprint
from puna.llama.log import start_backend
from puna.llama.model import LlamaModel
from puna.pool.estimate import (
    SLACK_BYTES,
    PlacementOptions,
    generous_bound,
    plan_layers,
    with_weights,
)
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

    tensors = {tensor.name: tensor.size for tensor in read_header(path).tensors}
    needs = with_weights(measured(dry_needs, True), tensors)
    real = measured(footprint, False).total_bytes
    assert plan_layers(needs, [], PlacementOptions()).ram == pytest.approx(real, rel=0.02)
    has_cache = {"mamba": [False] * 3, "jamba": [False, True, False]}
    assert [bool(layer.per_cell) for layer in needs.layers] == has_cache.get(
        architecture, [True, True, False]
    )
    bound = generous_bound(
        weights=sum(tensors.values()),
        blocks=LAYERS,
        width=WIDTH,
        cells=SETUP["cells"],
        batch_size=SETUP["batch_size"],
        recurrent_states=SETUP["slots"] if architecture in ("mamba", "jamba") else 0,
        has_dense_attention=not flash_attention,
    )
    assert real < bound - SLACK_BYTES
