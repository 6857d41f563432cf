"""Placement on described devices."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from puna.messages.sizes import GIB, MIB, Experts, Gpu, Growth, LayerSize, MemoryNeeds, Workspace
from puna.pool.estimate import CELL_STEP
from puna.pool.planner import (
    GPU_MARGIN_BYTES,
    PlacementOptions,
    Plan,
    after_failure,
    plan_layers,
    plan_model,
)

# About Llama 3 8B at 4 bits: 4.6 GiB of weights, and 0.5 GiB for the first cache.
EIGHT_B = MemoryNeeds(
    (*[LayerSize(125 * MIB, Growth(4096))] * 32, LayerSize(410 * MIB)),
    input_weights=280 * MIB,
    cells=4096,
    whole=Workspace(512, 100 * MIB, 20 * MIB),
    partial=(Workspace(512, 146 * MIB, 20 * MIB),),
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
        ([8], PlacementOptions(cells=32768), {"G0": 29}),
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
    assert plan_layers(EIGHT_B, gpus(*gibs), placement).layout.split == tuple(split.items())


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


@st.composite
def any_needs(draw):
    sizes = st.integers(1, GIB // 2)
    kinds = draw(st.sampled_from([(), ("up", "down")]))
    growths = st.builds(Growth, st.integers(0, 8192), st.integers(0, 8192))
    layers = tuple(
        LayerSize(draw(sizes), draw(growths), 0, tuple(Experts(n, k, draw(sizes)) for k in kinds))
        for n in range(draw(st.integers(1, 20)))
    )
    whole = Workspace(512, draw(sizes), draw(sizes), draw(st.integers(0, 2048)), 0, 9728)
    cells, projector = draw(st.sampled_from([512, 4352])), draw(st.sampled_from([0, GIB]))
    return MemoryNeeds(layers, draw(sizes), cells, whole, partial=(whole,), projector=projector)


any_gpus = st.lists(st.floats(0, 16), max_size=4).map(lambda gibs: gpus(*gibs))
any_wish = st.builds(
    PlacementOptions,
    layers=st.none() | st.integers(0, 50),
    main_gpu=st.none() | st.integers(0, 4),
    spread=st.booleans(),
    cells=st.sampled_from([0, 32768]),
)


@given(any_needs(), any_gpus, any_wish)
def test_no_gpu_gets_more_than_it_has_and_ram_gets_the_rest(needs, devices, placement):
    plan = plan_layers(needs, devices, placement)
    layout, workspace = plan.layout, needs.whole
    cells = max(placement.cells + CELL_STEP, needs.cells)
    layers, free = list(needs.layers), {gpu.name: gpu.free for gpu in devices}

    def size_of(layer, cells):
        experts = sum(each.size for each in layer.experts if each not in layout.ram_experts)
        return layer.weights + experts + layer.cache.at(cells, workspace.window_cells)

    for name, count in reversed(layout.split):
        own = [layers.pop() for _ in range(count)]
        size = sum(size_of(layer, cells) for layer in own) + workspace.on_device(cells)
        size += needs.projector if name == layout.projector_gpu else 0
        assert own
        assert size == plan.vram[name]
        unused = free.pop(name) - size - GPU_MARGIN_BYTES
        assert unused >= 0 or plan.is_overfull
        left_out = [each for layer in own for each in layer.experts if each in layout.ram_experts]
        assert all(each.size > unused for each in left_out)
    rest = sum(size_of(layer, needs.cells) for layer in layers) + layout.ram_expert_bytes
    rest += workspace.on_host(needs.cells) if layout.split else workspace.on_device(needs.cells)
    assert plan.ram == needs.input_weights + rest + (0 if layout.projector_gpu else needs.projector)
    if placement.layers is None:
        assert not plan.is_overfull
    elif devices:
        assert plan.layout.gpu_layers == min(placement.layers, len(needs.layers))


@given(any_needs(), st.floats(0, 16), st.floats(0, 16))
def test_more_memory_never_means_fewer_layers(needs, one, other):
    needs = replace(needs, projector=0)
    less, more = (plan_layers(needs, gpus(gib), PlacementOptions()) for gib in sorted((one, other)))
    assert less.layout.gpu_layers <= more.layout.gpu_layers


@given(any_needs(), any_gpus, any_wish)
def test_each_failure_leaves_fewer_weights_and_the_fourth_none(needs, devices, placement):
    plan = plan_layers(needs, devices, placement)
    for failures in range(1, 5):
        if plan.layout.split:
            placement = after_failure(placement, plan, failures)
            before, plan = plan, plan_layers(needs, devices, placement)
            assert plan.gpu_weights < before.gpu_weights
    assert not plan.layout.split


def test_a_num_gpu_that_fails_gives_way_to_what_fits():
    placement = PlacementOptions(layers=99)
    failed = plan_layers(EIGHT_B, gpus(5.2), placement)
    assert (
        plan_layers(EIGHT_B, gpus(5.2), after_failure(placement, failed, 1)).layout.gpu_layers == 31
    )
    assert after_failure(placement, Plan(), 1).max_gpu_weights == 0


def test_only_experts_are_paged_and_only_from_a_mapped_file():
    layers = [LayerSize(MIB, experts=(Experts(n, "up", GIB),)) for n in range(16)]
    sparse = replace(EIGHT_B, layers=(*layers, LayerSize(MIB)), active_experts=1 / 8)
    paged = plan_model(sparse, [], PlacementOptions(), 4 * GIB)
    assert (paged.layout.paged_bytes, paged.fits_in(4 * GIB)) == (16 * GIB, True)
    assert not plan_model(sparse, [], PlacementOptions(), 20 * GIB).layout.is_paged
    assert not plan_model(sparse, [], PlacementOptions(), 2 * GIB).fits_in(2 * GIB)
    assert not plan_model(sparse, [], PlacementOptions(may_page=False), 4 * GIB).fits_in(4 * GIB)
    assert not plan_model(EIGHT_B, [], PlacementOptions(), 4 * GIB).fits_in(4 * GIB)
