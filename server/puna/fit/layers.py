"""Which layers go to which GPU, and what that leaves for RAM."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from puna.fit.cells import RESERVE_BYTES
from puna.sizes import MIB, Gpu, MemoryNeeds, Split, count_layers

# Backends allocate kernels and workspaces as they run, which no dry load sees.
GPU_MARGIN_BYTES = 512 * MIB
_SHARE_STEPS = 1000


@dataclass(frozen=True, slots=True)
class PlacementOptions:
    """What the request and the settings say."""

    layers: int | None = None  # exactly this many on GPUs, fitting or not; None for those that fit
    most_layers: int | None = None
    main_gpu: int | None = None
    spread: bool = False
    cells: int = 0  # the KV cache that GPUs keep room for, if it is larger than the first


@dataclass(frozen=True, slots=True)
class LayerPlan:
    split: Split = ()
    ram: int = 0
    is_overfull: bool = False  # a GPU has more than is thought to fit

    @property
    def gpu_layers(self) -> int:
        return count_layers(self.split)

    def fits_in(self, spare_ram: int) -> bool:
        return self.ram + RESERVE_BYTES <= spare_ram


def plan_layers(needs: MemoryNeeds, gpus: Sequence[Gpu], placement: PlacementOptions) -> LayerPlan:
    """As many layers as fit, on as few GPUs as hold them: each hop between two costs time."""
    cells = max(placement.cells, needs.cells)
    costs = [layer.fixed + layer.per_cell * cells for layer in reversed(needs.layers)]
    wanted = min(n for n in (len(costs), placement.layers, placement.most_layers) if n is not None)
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
    most = steps[failures - 1] if failures <= len(steps) else 0
    return replace(placement, layers=None, most_layers=most)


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
