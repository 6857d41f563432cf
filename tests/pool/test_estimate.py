"""Placement and cache sizes, on described devices."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from puna.messages.generate import KvDemand
from puna.messages.sizes import GIB, MIB, Footprint, Gpu, GpuShare, LayerSize, MemoryNeeds
from puna.pool.estimate import (
    GPU_MARGIN_BYTES,
    RESERVE_BYTES,
    LayerPlan,
    PlacementOptions,
    affordable_cells,
    after_failure,
    grant_cells,
    plan_layers,
    snapshot_headroom,
    with_weights,
)

# About Llama 3 8B at 4 bits: 4.6 GiB of weights, and 0.5 GiB for the first cache.
EIGHT_B = MemoryNeeds(
    (*[LayerSize(125 * MIB, 4096)] * 32, LayerSize(410 * MIB)),
    input_weights=280 * MIB,
    largest_tensor=46 * MIB,
    cells=4096,
    compute=100 * MIB,
    host_compute=20 * MIB,
)


def gpus(*gibs, shares_ram=False):
    return [Gpu(f"G{n}", "", shares_ram, int(gib * GIB), 99 * GIB) for n, gib in enumerate(gibs)]


@pytest.mark.parametrize(
    ("gibs", "placement", "split"),
    [
        ([], PlacementOptions(), {}),
        ([], PlacementOptions(layers=50), {}),
        ([8], PlacementOptions(), {"G0": 33}),
        ([4], PlacementOptions(), {"G0": 22}),
        ([0.9], PlacementOptions(), {}),
        ([8], PlacementOptions(cells=32768), {"G0": 26}),
        ([8], PlacementOptions(layers=0), {}),
        ([8], PlacementOptions(layers=10), {"G0": 10}),
        ([4], PlacementOptions(layers=999), {"G0": 33}),
        ([8, 24], PlacementOptions(), {"G1": 33}),
        ([8, 24], PlacementOptions(main_gpu=0), {"G0": 33}),
        ([2, 24], PlacementOptions(main_gpu=0), {"G1": 33}),
        ([8, 24], PlacementOptions(main_gpu=7), {"G1": 33}),
        ([8, 8], PlacementOptions(spread=True), {"G1": 17, "G0": 16}),
        ([4, 1, 4], PlacementOptions(), {"G2": 17, "G0": 16}),
        ([2, 2], PlacementOptions(), {"G1": 9, "G0": 7}),
    ],
)
def test_layers_go_where_they_fit_and_where_they_are_asked_to(gibs, placement, split):
    assert plan_layers(EIGHT_B, gpus(*gibs), placement).split == tuple(split.items())


def test_ram_holds_what_no_gpu_does_and_all_of_an_integrated_one():
    whole = (280 + 32 * (125 + 16) + 410 + 100) * MIB
    assert plan_layers(EIGHT_B, [], PlacementOptions()).ram == whole
    assert plan_layers(EIGHT_B, gpus(8), PlacementOptions()).ram == (280 + 20) * MIB
    assert (
        plan_layers(EIGHT_B, gpus(8, shares_ram=True), PlacementOptions()).ram == whole + 20 * MIB
    )


def test_tied_embeddings_count_once_in_ram():
    tied = replace(EIGHT_B, tied_weights=280 * MIB)
    assert (
        plan_layers(tied, [], PlacementOptions()).ram
        == plan_layers(EIGHT_B, [], PlacementOptions()).ram - 280 * MIB
    )
    assert plan_layers(tied, gpus(4), PlacementOptions()) == plan_layers(
        EIGHT_B, gpus(4), PlacementOptions()
    )


any_needs = st.builds(
    MemoryNeeds,
    layers=st.lists(
        st.builds(LayerSize, st.integers(0, GIB), st.integers(0, 8192)), min_size=1, max_size=40
    ).map(tuple),
    input_weights=st.integers(0, GIB),
    largest_tensor=st.integers(0, GIB // 4),
    cells=st.sampled_from([512, 4352]),
    compute=st.integers(0, GIB),
)
any_gpus = st.lists(st.floats(0, 16), max_size=4).map(lambda gibs: gpus(*gibs))
any_wish = st.builds(
    PlacementOptions,
    layers=st.none() | st.integers(0, 50),
    main_gpu=st.none() | st.integers(0, 4),
    spread=st.booleans(),
    cells=st.sampled_from([0, 32768]),
)


@given(any_needs, any_gpus, any_wish)
def test_no_gpu_gets_more_than_it_has_and_ram_gets_the_rest(needs, devices, placement):
    plan = plan_layers(needs, devices, placement)
    layers, free = list(needs.layers), {gpu.name: gpu.free for gpu in devices}
    for name, count in reversed(plan.split):
        own = [layers.pop() for _ in range(count)]
        size = sum(
            layer.fixed + layer.per_cell * max(placement.cells, needs.cells) for layer in own
        )
        assert own
        assert size + needs.compute + GPU_MARGIN_BYTES <= free.pop(name) or plan.is_overfull
    rest = sum(layer.fixed + layer.per_cell * needs.cells for layer in layers)
    assert plan.ram == needs.input_weights + rest + (needs.compute if layers else 0)
    if placement.layers is None:
        assert not plan.is_overfull
    elif devices:
        assert plan.gpu_layers == min(placement.layers, len(needs.layers))


@given(any_needs, st.floats(0, 16), st.floats(0, 16))
def test_more_memory_never_means_fewer_layers(needs, one, other):
    less, more = (plan_layers(needs, gpus(gib), PlacementOptions()) for gib in sorted((one, other)))
    assert less.gpu_layers <= more.gpu_layers


@given(any_needs, any_gpus, any_wish)
def test_each_failure_leaves_fewer_layers_and_the_fourth_none(needs, devices, placement):
    plan = plan_layers(needs, devices, placement)
    for failures in range(1, 5):
        if plan.split:
            placement = after_failure(placement, plan, failures)
            before, plan = plan, plan_layers(needs, devices, placement)
            assert plan.gpu_layers < before.gpu_layers
    assert not plan.split


def test_a_num_gpu_that_fails_gives_way_to_what_fits():
    placement = PlacementOptions(layers=99)
    failed = plan_layers(EIGHT_B, gpus(5.2), placement)
    assert plan_layers(EIGHT_B, gpus(5.2), after_failure(placement, failed, 1)).gpu_layers == 31
    assert after_failure(placement, LayerPlan(), 1).max_layers == 0


@pytest.mark.parametrize(
    ("tensors", "fixed"),
    [
        ({"blk.0.a": 60, "blk.0.b": 40, "blk.1.a": 80, "output.weight": 20}, [101, 81, 21]),
        ({"blk.0.a": 100, "blk.1.a": 100}, [101, 101, 51]),  # the output is the input's matrix
        ({"blk.0.a": 90, "output.weight": 20}, [91, 91, 21]),  # the rest is in another file
    ],
)
def test_each_layer_gets_its_own_weights(tensors, fixed):
    dry = replace(EIGHT_B, layers=(LayerSize(1),) * 3, input_weights=250)
    needs = with_weights(dry, {"token_embd.weight": 50, **tensors})
    assert ([layer.fixed for layer in needs.layers], needs.input_weights) == (fixed, 50)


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
    footprint = Footprint(4096, ram_growth_per_cell=MIB)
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
    footprint = Footprint(4096, gpus=tuple(GpuShare(name, 0, MIB, shares_ram) for name in "AB"))
    vram = {name: gib * GIB + RESERVE_BYTES for name, gib in zip("AB", vram_gibs, strict=True)}
    assert affordable_cells(footprint, ram_gib * GIB + RESERVE_BYTES, vram) == cells


def test_snapshots_share_half_of_what_is_left():
    assert snapshot_headroom(4 * GIB + RESERVE_BYTES, models=2) == GIB
    assert snapshot_headroom(RESERVE_BYTES // 2, models=2) == 0
