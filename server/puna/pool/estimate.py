"""Arithmetic on measured sizes: how large a KV cache may be, and which layers go to which GPU."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from puna.messages.generate import KvDemand
from puna.messages.sizes import (
    GIB,
    MIB,
    Footprint,
    Gpu,
    LayerSize,
    MemoryNeeds,
    Split,
    count_layers,
)

SLACK_BYTES = 512 * MIB
_BLOCK = re.compile(r"blk\.(\d{1,6})\.")

INITIAL_CELLS = 4096
CELL_STEP = 256  # llama.cpp rounds a cache up to a multiple of this.
RESERVE_BYTES = 256 * MIB  # This is left for other programs, in RAM and on each GPU.
_MAX_CELLS = 2**31 - CELL_STEP
_MAX_SNAPSHOT_BYTES = 4 * GIB

# Backends allocate kernels and workspaces as they run, which no dry load sees.
GPU_MARGIN_BYTES = 512 * MIB
_SHARE_STEPS = 1000


def with_weights(dry: MemoryNeeds, tensors: Mapping[str, int]) -> MemoryNeeds:
    """Divide the weights among the layers. A dry load has only their sum, in `input_weights`."""
    output = len(dry.layers) - 1
    sizes: Counter[int] = Counter()
    inputs = 0
    for name, size in tensors.items():
        if block := _BLOCK.match(name):
            sizes[int(block[1])] += size
        elif name.startswith("output"):
            sizes[output] += size
        elif "token_embd" in name:
            inputs += size
    # What no name above accounts for goes to the blocks that seem to lack it.
    unlisted = max(0, dry.input_weights - inputs - sizes.total())
    tied = 0 if "output.weight" in tensors else tensors.get("token_embd.weight", 0)
    sizes[output] += tied
    largest_block = max((sizes[index] for index in range(output)), default=0)
    lacking = [largest_block - sizes[index] for index in range(output)] + [0]
    if not any(lacking):
        lacking = [1] * len(lacking)
    layers = tuple(
        LayerSize(layer.fixed + sizes[index] + unlisted * lack // sum(lacking), layer.per_cell)
        for index, (layer, lack) in enumerate(zip(dry.layers, lacking, strict=True))
    )
    largest = max((size for name, size in tensors.items() if _BLOCK.match(name)), default=0)
    return replace(
        dry, layers=layers, input_weights=inputs, largest_tensor=largest, tied_weights=tied
    )


def generous_bound(
    *,
    weights: int,
    blocks: int,
    width: int,
    cells: int,
    batch_size: int,
    recurrent_states: int,
    has_dense_attention: bool,
) -> int:
    """Well above what any such model takes. With this much RAM free, no dry load is needed."""
    cache = cells * blocks * width * 6  # This assumes 16-bit K and V, and wide, ungrouped heads.
    states = recurrent_states * blocks * width * 2048
    compute = batch_size * width * (256 + (cells // 8 if has_dense_attention else 0))
    masks = batch_size * cells * 8  # A model with a sliding window has two.
    return 2 * weights + cache + states + compute + masks + SLACK_BYTES


def snapshot_bytes(free_bytes: int) -> int:
    """The RAM for each model's snapshots, where no setting gives it."""
    return min(max(0, free_bytes) // 8, _MAX_SNAPSHOT_BYTES)


def snapshot_headroom(spare_ram: int, models: int) -> int:
    """What each model's snapshots may still take. Half is kept for KV caches, which matter more."""
    return max(0, spare_ram - RESERVE_BYTES) // (2 * max(1, models))


def affordable_cells(footprint: Footprint, spare_ram: int, spare_vram: Mapping[str, int]) -> int:
    """The largest cache that can be moved to, on every device that has a part of it.

    The old cache is freed first, but its contents wait in RAM until the new one has them. So a
    move costs a GPU only the difference, and RAM up to the whole size of the new cache.
    """
    limits = [_MAX_CELLS]
    ram, ram_per_cell = spare_ram - RESERVE_BYTES, footprint.ram_growth_per_cell
    for share in footprint.gpus:
        if share.growth_per_cell:
            room = spare_vram.get(share.name, 0) - RESERVE_BYTES
            limits.append(footprint.cells + room // share.growth_per_cell)
        if share.shares_ram:
            ram_per_cell += share.growth_per_cell
        else:
            ram -= share.growth_per_cell * footprint.cells
    if ram < 0:
        return 0
    if ram_per_cell:
        limits.append(ram // ram_per_cell)
    return max(0, min(limits)) // CELL_STEP * CELL_STEP


def grant_cells(demand: KvDemand, affordable: int) -> int:
    """The size that a full cache should have next, which may be the one it has."""
    # Doubling keeps the time spent moving in proportion to the final size.
    doubled = max(2 * demand.capacity, -(-demand.wanted // CELL_STEP) * CELL_STEP)
    if demand.essential > demand.capacity:
        return max(demand.capacity, min(doubled, affordable))
    # Idle sequences only save time, so they never get memory that is getting scarce.
    return doubled if doubled <= affordable // 2 else demand.capacity


@dataclass(frozen=True, slots=True)
class PlacementOptions:
    """What the request and the settings say about where a model should go."""

    layers: int | None = None  # This many go on GPUs even if they do not fit. None is automatic.
    max_layers: int | None = None
    main_gpu: int | None = None
    spread: bool = False
    cells: int = 0  # GPUs keep room for a KV cache this large, if it exceeds the first one.


@dataclass(frozen=True, slots=True)
class LayerPlan:
    split: Split = ()
    ram: int = 0
    is_overfull: bool = False  # A GPU has more layers than are thought to fit.

    @property
    def gpu_layers(self) -> int:
        return count_layers(self.split)

    def fits_in(self, spare_ram: int) -> bool:
        return self.ram + RESERVE_BYTES <= spare_ram


def plan_layers(needs: MemoryNeeds, gpus: Sequence[Gpu], placement: PlacementOptions) -> LayerPlan:
    """Put as many layers as fit on as few GPUs as hold them, since each hop costs time."""
    cells = max(placement.cells, needs.cells)
    costs = [layer.fixed + layer.per_cell * cells for layer in reversed(needs.layers)]
    wanted = min(n for n in (len(costs), placement.layers, placement.max_layers) if n is not None)
    # The compute buffer grows with the cache by an unknown part of itself: at most in proportion,
    # and in practice by no more than the cache does.
    growth = (cells - needs.cells) * sum(layer.per_cell for layer in needs.layers)
    compute = min(needs.compute * cells // needs.cells, needs.compute + growth)
    main = next((gpu for index, gpu in enumerate(gpus) if index == placement.main_gpu), None)
    ranked = sorted(gpus, key=lambda gpu: (gpu is not main, -gpu.free))

    def rooms(group: Sequence[Gpu], layers: int) -> list[int]:
        # A prompt is computed on the GPU even for layers in RAM, a copied tensor at a time.
        copied = needs.largest_tensor if layers < len(costs) else 0
        return [max(0, gpu.free - GPU_MARGIN_BYTES - compute - copied) for gpu in group]

    if not (wanted and gpus):
        return _plan(needs, [], [])
    for group in _groups(ranked, spread=placement.spread):
        if sum(_fill(costs[:wanted], rooms(group, wanted))) == wanted:
            return _plan(needs, group, _balance(costs[:wanted], rooms(group, wanted)))
    if placement.layers is None:
        return _plan(needs, ranked, _fill(costs[: min(wanted, len(costs) - 1)], rooms(ranked, 0)))
    shares = [max(1, gpu.free) for gpu in ranked]
    ample = [share * sum(costs) // max(shares) for share in shares]
    return replace(_plan(needs, ranked, _balance(costs[:wanted], ample)), is_overfull=True)


def after_failure(
    placement: PlacementOptions, failed: LayerPlan, failures: int
) -> PlacementOptions:
    """What to try when a plan's load has failed. The fourth failure leaves only the CPU."""
    layers = failed.gpu_layers
    steps = [layers - 1 if failed.is_overfull else layers * 3 // 4, layers * 2 // 3, layers // 2]
    max_layers = steps[failures - 1] if failures <= len(steps) else 0
    return replace(placement, layers=None, max_layers=max_layers)


def _groups(ranked: list[Gpu], *, spread: bool) -> Iterator[list[Gpu]]:
    if not spread:
        yield from ([gpu] for gpu in ranked)
        yield from (ranked[:count] for count in range(2, len(ranked)))
    yield ranked


def _fill(costs: list[int], rooms: list[int]) -> list[int]:
    """How many layers each room takes, when each is filled in turn."""
    counts, taken = [], 0
    for room in rooms:
        start = taken
        while room and taken < len(costs) and costs[taken] <= room:
            room -= costs[taken]
            taken += 1
        counts.append(taken - start)
    return counts


def _balance(costs: list[int], rooms: list[int]) -> list[int]:
    """Fill each room to the same least share, so that the KV cache can grow in all of them."""

    def counts(share: int) -> list[int]:
        return _fill(costs, [room * share // _SHARE_STEPS for room in rooms])

    least = bisect_left(range(_SHARE_STEPS), True, key=lambda n: sum(counts(n)) == len(costs))
    return counts(least)


def _plan(needs: MemoryNeeds, gpus: Sequence[Gpu], counts: list[int]) -> LayerPlan:
    costs = [layer.fixed + layer.per_cell * needs.cells for layer in reversed(needs.layers)]
    used = [(gpu, count) for gpu, count in zip(gpus, counts, strict=True) if count]
    ram, taken = needs.input_weights + (needs.host_compute if used else 0), 0
    for gpu, count in used:
        if gpu.shares_ram:
            ram += sum(costs[taken : taken + count]) + needs.compute
        taken += count
    if taken < len(costs):
        ram += sum(costs[taken:]) + needs.compute - (0 if taken else needs.tied_weights)
    return LayerPlan(tuple((gpu.name, count) for gpu, count in reversed(used)), ram)
