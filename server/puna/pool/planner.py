"""Decides which weights go to which GPU, by arithmetic on measured sizes. It does no I/O.

A model goes to as few GPUs as hold all of it. If none do, its experts leave first: every token
reads all the other weights, but only a few of the experts. Whole layers leave after that.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

from puna.messages.sizes import MIB, Experts, Gpu, LayerSize, Layout, MemoryNeeds, Workspace
from puna.pool.estimate import CELL_STEP, MAX_CELLS, RESERVE_BYTES

# Backends allocate kernels and workspaces as they run, which no dry load sees.
GPU_MARGIN_BYTES = 512 * MIB
# Each batch of a prompt uploads the weights that are in RAM, so a wider batch is much faster. Its
# work space may add this share to those weights, which slows each token by about as much.
_WIDE_BATCH_COST = 0.15
_SHARE_STEPS = 1000


@dataclass(frozen=True, slots=True)
class PlacementOptions:
    """What the request and the settings say about where a model should go."""

    layers: int | None = None  # This many go on GPUs even if they do not fit. None is automatic.
    max_gpu_weights: int | None = None  # It is in bytes.
    main_gpu: int | None = None
    spread: bool = False
    cells: int = 0  # GPUs keep room for a KV cache this large, if it exceeds the first one.
    may_page: bool = True


@dataclass(frozen=True, slots=True)
class Plan:
    layout: Layout = field(default_factory=Layout)
    ram: int = 0  # This is for the first KV cache.
    vram: dict[str, int] = field(default_factory=dict)  # This is for the largest one planned.
    batch_size: int = 0
    gpu_weights: int = 0
    is_overfull: bool = False  # A GPU has more layers than are thought to fit.

    def fits_in(self, spare_ram: int) -> bool:
        return self.ram + RESERVE_BYTES <= spare_ram


def plan_model(
    needs: MemoryNeeds, gpus: Sequence[Gpu], options: PlacementOptions, spare_ram: int
) -> Plan:
    """Plan for these GPUs, and page the experts if only that makes the rest fit in RAM."""
    plan = plan_layers(needs, gpus, options)
    if plan.fits_in(spare_ram) or not options.may_page:
        return plan
    unused = int(plan.layout.ram_expert_bytes * (1 - needs.active_experts))
    paged = replace(plan, layout=replace(plan.layout, is_paged=True), ram=plan.ram - unused)
    return paged if unused else plan


def plan_layers(needs: MemoryNeeds, gpus: Sequence[Gpu], options: PlacementOptions) -> Plan:
    # A context has one step of cells beyond its capacity.
    cells = max(needs.cells, options.cells + CELL_STEP)
    total = sum(layer.all_weights for layer in needs.layers)
    max_weights = total if options.max_gpu_weights is None else options.max_gpu_weights
    count = len(needs.layers) if options.layers is None else min(options.layers, len(needs.layers))
    on_cpu = _Packer(needs, [], needs.whole, cells).plan([])
    if not (gpus and count and options.max_gpu_weights != 0):
        return on_cpu
    main = next((gpu for index, gpu in enumerate(gpus) if index == options.main_gpu), None)
    ranked = sorted(gpus, key=lambda gpu: (gpu is not main, -gpu.free))
    for group in _groups(ranked, spread=options.spread) if max_weights >= total else ():
        workspace = workspace_for(needs, len(group), is_whole=count == len(needs.layers))
        packer = _Packer(needs, group, workspace, cells)
        if plan := packer.whole_layers(count):
            return plan
    if options.layers is not None:
        return _Packer(needs, ranked, needs.whole, cells).overfull(count)
    best, *wider = (
        _Packer(needs, ranked, workspace, cells).partial(min(max_weights, total - 1))
        for workspace in needs.partial or [needs.whole]
    )
    for plan in wider if options.max_gpu_weights is None else ():  # A GPU that failed gets none.
        is_cheap = total - plan.gpu_weights <= (total - best.gpu_weights) * (1 + _WIDE_BATCH_COST)
        # Attention on the CPU would cost a mixture of experts more than its bytes suggest.
        loses_attention = (
            plan.layout.ram_experts and plan.layout.gpu_layers < best.layout.gpu_layers
        )
        if plan.layout.split and is_cheap and not loses_attention:
            best = plan
    return best if best.layout.split else on_cpu


def workspace_for(needs: MemoryNeeds, gpus: int, *, is_whole: bool) -> Workspace:
    if not is_whole and needs.partial:
        return needs.partial[0]
    return needs.pipelined if needs.pipelined and gpus > 1 else needs.whole


def weights_on_gpus(needs: MemoryNeeds, layout: Layout) -> int:
    in_ram = set(layout.ram_experts)
    return sum(
        layer.all_weights - sum(each.size for each in layer.experts if each in in_ram)
        for layer in needs.layers[::-1][: layout.gpu_layers]
    )


def after_failure(options: PlacementOptions, failed: Plan, failures: int) -> PlacementOptions:
    """What to try when a plan's load has failed. The fourth failure leaves only the CPU."""
    weights = failed.gpu_weights
    steps = [
        weights - 1 if failed.is_overfull else weights * 3 // 4,
        weights * 2 // 3,
        weights // 2,
    ]
    max_weights = steps[failures - 1] if failures <= len(steps) else 0
    return replace(options, layers=None, max_gpu_weights=max_weights)


@dataclass(frozen=True, slots=True)
class Replanner:
    """Plans a loaded model again, for a KV cache that is too large for its present layout."""

    needs: MemoryNeeds
    layout: Layout
    gpus: Sequence[Gpu]  # Here and in `spare_ram`, what the model would give up counts as free.
    spare_ram: int
    options: PlacementOptions

    def plan(self, cells: int, held_cells: int, failures: int = 0) -> Plan | None:
        """The contents of the old cache, of `held_cells`, wait in RAM during the move."""
        # The projector stays where it is.
        needs = replace(self.needs, cells=cells + CELL_STEP, projector=0)
        max_weights = weights_on_gpus(needs, self.layout) * max(0, 4 - failures) // 4
        options = replace(self.options, layers=None, cells=0, max_gpu_weights=max_weights)
        window = workspace_for(needs, 1, is_whole=False).window_cells
        held = sum(layer.state + layer.cache.at(held_cells, window) for layer in needs.layers)
        plan = plan_model(needs, self.gpus, options, self.spare_ram - held)
        if not plan.fits_in(self.spare_ram - held):
            return None
        layout = replace(plan.layout, projector_gpu=self.layout.projector_gpu)
        return replace(plan, layout=layout, ram=plan.ram + held)

    def max_cells(self) -> int:
        """The largest cache that some layout allows."""
        sizes = range(0, MAX_CELLS, CELL_STEP)
        return sizes[max(0, bisect_left(sizes, True, key=lambda n: not self.plan(n, n)) - 1)]


class _Packer:
    """Fills a group of GPUs. They get a model's last layers, so lists start with the output."""

    def __init__(
        self, needs: MemoryNeeds, gpus: Sequence[Gpu], workspace: Workspace, cells: int
    ) -> None:
        self._needs, self._gpus, self._workspace, self._cells = needs, gpus, workspace, cells
        self._layers = needs.layers[::-1]
        self._bare = [self._without_experts(layer, cells) for layer in self._layers]
        self._full = [
            bare + layer.all_weights - layer.weights
            for bare, layer in zip(self._bare, self._layers, strict=True)
        ]
        self._rooms = [max(0, g.free - GPU_MARGIN_BYTES - workspace.on_device(cells)) for g in gpus]
        self._has_projector = bool(gpus) and self._rooms[0] > needs.projector + self._bare[0]
        if self._has_projector:
            self._rooms[0] -= needs.projector

    def whole_layers(self, count: int) -> Plan | None:
        costs = self._full[:count]
        is_projector_left = self._needs.projector and not self._has_projector
        if is_projector_left or sum(_fill(costs, self._rooms)) < count:
            return None
        return self.plan(_balance(costs, self._rooms))

    def overfull(self, count: int) -> Plan:
        shares = [max(1, gpu.free) for gpu in self._gpus]
        ample = [share * sum(self._full) // max(shares) for share in shares]
        self._has_projector = True
        return replace(self.plan(_balance(self._full[:count], ample)), is_overfull=True)

    def partial(self, max_weights: int) -> Plan:
        """Place as many layers as fit without their experts, and then as many experts as fit."""
        sums = list(accumulate(layer.weights for layer in self._layers))
        bare = self._bare[: bisect_right(sums, max_weights)]
        total = sum(_fill(bare, self._rooms))
        weights_left = max_weights - sum(layer.weights for layer in self._layers[:total])
        counts: list[int] = []
        left_out: list[Experts] = []
        for index, room in enumerate(self._rooms):
            start, later = sum(counts), self._rooms[index + 1 :]
            # A GPU takes enough layers to fill it with experts, and all that the later ones cannot.
            most = _fill(bare[start:total], [room])[0]
            count = min(most, _fill(self._full[start:total], [room])[0] + 1)
            while count < most and start + count + sum(_fill(bare[start + count :], later)) < total:
                count += 1
            counts.append(count)
            left = room - sum(bare[start : start + count])
            for experts in _experts_of(self._layers[start : start + count]):
                if experts.size <= min(left, weights_left):
                    left, weights_left = left - experts.size, weights_left - experts.size
                else:
                    left_out.append(experts)
        return self.plan(counts, left_out)

    def plan(self, counts: list[int], left_out: Sequence[Experts] = ()) -> Plan:
        needs, workspace, first = self._needs, self._workspace, self._needs.cells
        taken, in_ram = 0, set(left_out)
        projector_gpu = self._gpus[0].name if self._has_projector and counts[0] else None
        ram = needs.input_weights + (0 if projector_gpu else needs.projector)
        vram = {}
        for gpu, count in zip(self._gpus, counts, strict=True):
            layers = self._layers[taken : taken + count]
            fixed = sum(each.size for each in _experts_of(layers) if each not in in_ram)
            fixed += needs.projector if gpu.name == projector_gpu else 0
            if count:
                vram[gpu.name] = fixed + self._size(layers, self._cells)
                ram += fixed + self._size(layers, first) if gpu.shares_ram else 0
            taken += count
        rest = self._layers[taken:]
        ram_experts = tuple(sorted([*left_out, *_experts_of(rest)]))
        ram += sum(self._without_experts(layer, first) for layer in rest)
        ram += sum(each.size for each in ram_experts)
        ram += (
            workspace.on_host(first) if taken else workspace.on_device(first) - needs.tied_weights
        )
        split = [(gpu.name, n) for gpu, n in zip(self._gpus, counts, strict=True) if n]
        layout = Layout(tuple(split[::-1]), ram_experts, projector_gpu)
        return Plan(layout, ram, vram, workspace.batch_size, weights_on_gpus(needs, layout))

    def _size(self, layers: Sequence[LayerSize], cells: int) -> int:
        sizes = (self._without_experts(layer, cells) for layer in layers)
        return sum(sizes) + self._workspace.on_device(cells)

    def _without_experts(self, layer: LayerSize, cells: int) -> int:
        return layer.weights + layer.state + layer.cache.at(cells, self._workspace.window_cells)


def _experts_of(layers: Sequence[LayerSize]) -> list[Experts]:
    return [experts for layer in layers for experts in layer.experts]


def _groups(ranked: list[Gpu], *, spread: bool) -> Iterator[list[Gpu]]:
    """Smaller groups come first, since each hop between two GPUs costs time."""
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
