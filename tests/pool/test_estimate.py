"""The weights of layers, and the sizes of caches."""

import pytest

from puna.gguf.header import HeaderContents, Tensor
from puna.messages.generate import KvDemand
from puna.messages.sizes import (
    GIB,
    MIB,
    Experts,
    Footprint,
    GpuShare,
    Growth,
    LayerSize,
    MemoryNeeds,
    Workspace,
)
from puna.pool.estimate import (
    RESERVE_BYTES,
    affordable_cells,
    grant_cells,
    snapshot_headroom,
    with_weights,
)

INT8 = 24  # This is ggml's number for a type of one byte.


def weighed(tensors):
    dry = MemoryNeeds((LayerSize(0),) * 3, 250, 4096, Workspace(512, 0))
    sizes = {"token_embd.weight": 50, **tensors}.items()
    return with_weights(dry, HeaderContents({}, [Tensor(name, (n,), INT8, 0) for name, n in sizes]))


@pytest.mark.parametrize(
    ("tensors", "weights"),
    [
        ({"blk.0.a": 60, "blk.0.b": 40, "blk.1.a": 80, "output.weight": 20}, [100, 80, 20]),
        ({"blk.0.a": 100, "blk.1.a": 100}, [100, 100, 50]),  # the output is the input's matrix
        ({"blk.0.a": 90, "output.weight": 20}, [90, 90, 20]),  # the rest is in another file
    ],
)
def test_each_layer_gets_its_own_weights(tensors, weights):
    needs = weighed(tensors)
    assert ([layer.weights for layer in needs.layers], needs.input_weights) == (weights, 50)


def test_experts_go_with_their_bias_and_a_shared_expert_stays_with_its_layer():
    names = {"ffn_up_exps.weight": 150, "ffn_up_exps.bias": 10, "ffn_up_shexp.weight": 40}
    layer = weighed({f"blk.1.{name}": size for name, size in names.items()}).layers[1]
    assert (layer.weights, layer.experts) == (40, (Experts(1, "ffn_up_exps", 160),))


@pytest.mark.parametrize(
    ("essential", "wanted", "spare_gib", "cells"),
    [
        (4097, 4097, 99, 8192),
        (20_000, 20_000, 99, 20_224),
        (4097, 4097, 6.25, 6144),
        (4097, 4097, 0, 4096),
        (100, 4097, 99, 8192),
        (100, 4097, 10, 4096),
    ],
)
def test_a_cache_doubles_as_far_as_memory_allows_and_idle_work_gets_only_plenty(
    essential, wanted, spare_gib, cells
):
    footprint = Footprint(4096, ram_growth=Growth(MIB))
    affordable = affordable_cells(footprint, int(spare_gib * GIB), {})
    assert grant_cells(KvDemand(4096, essential, wanted), affordable) == cells


@pytest.mark.parametrize(
    ("ram_gib", "vram_gibs", "shares_ram", "cells"),
    [
        (99, (2, 9), False, 4096 + 2048),
        (99, (9, 1), False, 4096 + 1024),
        (7, (9, 9), False, 0),  # the contents could not wait in RAM
        (10, (9, 9), True, 5120),
    ],
)
def test_a_cache_grows_only_as_far_as_its_tightest_device(ram_gib, vram_gibs, shares_ram, cells):
    footprint = Footprint(
        4096, gpus=tuple(GpuShare(name, 0, Growth(MIB), shares_ram) for name in "AB")
    )
    vram = {name: gib * GIB + RESERVE_BYTES for name, gib in zip("AB", vram_gibs, strict=True)}
    assert affordable_cells(footprint, ram_gib * GIB + RESERVE_BYTES, vram) == cells


def test_a_full_window_adds_nothing_to_a_larger_cache_and_the_work_space_does():
    share = GpuShare("A", 0, Growth(MIB // 2, per_window_cell=MIB))
    footprint = Footprint(4096, gpus=(share,), window_cells=5120)
    vram = {"A": 5 * GIB + RESERVE_BYTES}
    assert affordable_cells(footprint, 99 * GIB, vram) == 4096 + 8192
    assert affordable_cells(footprint, 99 * GIB, vram, workspace_per_cell=MIB // 2) == 4096 + 4096


def test_snapshots_share_half_of_what_is_left():
    assert snapshot_headroom(4 * GIB + RESERVE_BYTES, models=2) == GIB
    assert snapshot_headroom(RESERVE_BYTES // 2, models=2) == 0
