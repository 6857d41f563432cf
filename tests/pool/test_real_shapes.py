"""Popular models on popular machines. A worker measures each shape by a dry load on described
GPUs, and the pool's planner places it. No real GPU or Mac has confirmed these plans.
"""

import asyncio
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from puna.config import load_settings
from puna.gguf.header import read_header
from puna.messages.sizes import GIB, MIB, Gpu
from puna.messages.worker import CacheSetup, DryLoad, EngineSetup, LoadModel, ProjectorFile, Weights
from puna.pool.estimate import CELL_STEP, INITIAL_CELLS, experts_in, with_weights
from puna.pool.planner import GPU_MARGIN_BYTES, PlacementOptions, Replanner, plan_model
from puna.pool.processes import Processes
from tests.e2e.machines import describe
from tests.support.shaped_gguf import SHAPES, write_shaped_model

SETUP = EngineSetup(8, INITIAL_CELLS, 512, 1, None, "f16", None, CacheSetup(Path(), 0, 0))


@dataclass(frozen=True)
class Machine:
    gpus: list[Gpu]
    ram: int
    swap: int = 0


def with_cards(*gibs, ram_gib=28):
    """A desktop and a driver take 400 MiB of each card."""
    sizes = enumerate(gib * GIB for gib in gibs)
    cards = [Gpu(f"GPU{index}", free=size - 400 * MIB, total=size) for index, size in sizes]
    return Machine(cards, ram_gib * GIB)


METAL = Gpu("MTL0", shares_ram=True, free=16 * GIB * 2 // 3, total=16 * GIB * 2 // 3)
MACHINES = {
    "8": with_cards(8),
    "12": with_cards(12),
    "16": with_cards(16),
    "24": with_cards(24, ram_gib=60),
    "12+12": with_cards(12, 12),
    "Mac 16": Machine([METAL], 14 * GIB, swap=16 * GIB),
    "8, with little RAM": with_cards(8, ram_gib=6),
}
# With the first KV cache: all is on the GPUs, or layers are in RAM, or experts are, or experts are
# paged from the file, or RAM is too small. The columns are the machines above.
OUTCOMES = {
    "4B": ("all", "all", "all", "all", "all", "all", "all"),
    "12B": ("layers", "all", "all", "all", "all", "all", "layers"),
    "27B": ("layers", "layers", "layers", "all", "all", "swaps", "refused"),
    "32B": ("layers", "layers", "layers", "all", "all", "swaps", "refused"),
    "30B-A3B": ("experts", "experts", "experts", "all", "all", "paged", "paged"),
    "120B": ("paged", "paged", "paged", "experts", "paged", "paged", "paged"),
}


async def measure_shapes(folder):
    processes, measured = Processes(load_settings()), {}
    try:
        child = (await processes.take()).child
        for name, shape in SHAPES.items():
            header = read_header(write_shaped_model(folder / f"{name}.gguf", shape))
            projector = ProjectorFile(Path(), "", shape.projector_bytes)
            load = LoadModel(name, Weights(header.path, name, projector=projector), SETUP)
            dry = await child.call(DryLoad(load, ("GPU0", "GPU1"), experts_in(header)))
            measured[name] = with_weights(dry, header)
            header.path.unlink()
        child.stop("it has measured the shapes")
    finally:
        processes.close()
        await processes.ended(5)
    return measured


@pytest.fixture(scope="module")
def needs_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in describe(folder, gpus=[{"size": 24 * GIB}] * 2).items():
            patch.setenv(name, value)
        return asyncio.run(measure_shapes(folder))


def plan_for(needs, machine, cells=0):
    return plan_model(needs, machine.gpus, PlacementOptions(cells=cells), machine.ram)


def outcome(needs, plan, machine):
    if not plan.fits_in(machine.ram):
        return "swaps" if plan.fits_in(machine.ram + machine.swap) else "refused"
    if plan.layout.is_paged:
        return "paged"
    if plan.layout.gpu_layers < len(needs.layers):
        return "layers"
    return "experts" if plan.layout.ram_experts else "all"


def check_gpus_are_full_but_not_overfull(needs, plan, machine, cells):
    layout = plan.layout
    is_whole = layout.is_all_on_gpus(len(needs.layers))
    if is_whole:
        workspace = needs.pipelined if len(layout.split) > 1 else needs.whole
    else:
        workspace = needs.with_batch_size(plan.batch_size).partial[0]

    def size_of(layer):
        experts = sum(each.size for each in layer.experts if each not in layout.ram_experts)
        return layer.weights + experts + layer.state + layer.cache.at(cells, workspace.window_cells)

    rest, gpus = list(needs.layers), {gpu.name: gpu for gpu in machine.gpus}
    for name, count in reversed(layout.split):
        own = [rest.pop() for _ in range(count)]
        used = sum(map(size_of, own)) + workspace.on_device(cells)
        used += needs.projector if name == layout.projector_gpu else 0
        unused = gpus.pop(name).free - used
        assert unused >= GPU_MARGIN_BYTES
        # Experts go only to their layer's GPU, and a GPU can take only the layer before its own.
        movable = [
            each.size for layer in own for each in layer.experts if each in layout.ram_experts
        ]
        if layout.gpu_layers < len(needs.layers):
            movable.append(size_of(rest[-1]))
        assert is_whole or unused < GPU_MARGIN_BYTES + min(movable)
    assert is_whole or not gpus


@pytest.mark.parametrize("shape", SHAPES)
def test_each_model_fits_or_says_that_it_pages_or_cannot_run(needs_of, shape):
    needs = needs_of[shape]
    outcomes = (outcome(needs, plan_for(needs, each), each) for each in MACHINES.values())
    assert tuple(outcomes) == OUTCOMES[shape]


@pytest.mark.parametrize("cells", [INITIAL_CELLS, 32768])
@pytest.mark.parametrize("shape", SHAPES)
def test_while_weights_are_in_ram_no_gpu_has_room_for_more(needs_of, shape, cells):
    needs = needs_of[shape]
    for machine in MACHINES.values():
        plan = plan_for(needs, machine, cells)
        check_gpus_are_full_but_not_overfull(needs, plan, machine, cells + CELL_STEP)


def test_a_12b_model_with_a_projector_and_32k_of_context_is_all_on_a_16_gb_card(needs_of):
    needs = needs_of["12B"]
    layout = plan_for(needs, MACHINES["16"], 32768).layout
    assert (layout.split, layout.projector_gpu) == ((("GPU0", 49),), "GPU0")
    assert needs.whole.on_device(32768) + needs.projector < 2 * GIB


def test_a_sliding_window_costs_only_its_window(needs_of):
    needs = needs_of["27B"]
    cache = sum(layer.cache.at(32768, needs.whole.window_cells) for layer in needs.layers)
    assert cache == pytest.approx(6.4 * GIB, rel=0.02)


@pytest.mark.parametrize("shape", ["30B-A3B", "120B"])
def test_on_8_gb_experts_leave_attention_on_the_gpu_and_get_a_wide_batch(needs_of, shape):
    plan = plan_for(needs_of[shape], MACHINES["8"])
    assert (plan.layout.gpu_layers, plan.batch_size) == (SHAPES[shape].layers + 1, 2048)


def test_a_model_that_nearly_fits_gives_up_no_more_layers_for_a_wide_batch(needs_of):
    assert plan_for(needs_of["27B"], MACHINES["16"]).batch_size == 512


@pytest.mark.parametrize(("shape", "card"), [("32B", "16"), ("32B", "24"), ("30B-A3B", "8")])
def test_a_model_that_fills_its_gpu_can_still_take_a_prompt_of_40k(needs_of, shape, card):
    machine = MACHINES[card]
    first = plan_for(needs_of[shape], machine)
    needs = needs_of[shape].with_batch_size(first.batch_size)
    replanner = Replanner(needs, first.layout, machine.gpus, machine.ram, PlacementOptions())
    assert replanner.max_cells() >= 40960
    second = replanner.plan(40960, INITIAL_CELLS)
    assert 0 < second.gpu_weights < first.gpu_weights
    check_gpus_are_full_but_not_overfull(needs, second, machine, 40960 + CELL_STEP)
    assert replace(replanner, spare_ram=GIB).plan(40960, INITIAL_CELLS) is None
