"""What a model would get on this machine, from its measured needs and without a load."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from puna.messages.sizes import Footprint, Gpu, GpuShare, Growth, LayerSize, MemoryNeeds
from puna.pool.estimate import CELL_STEP, affordable_cells
from puna.pool.planner import PlacementOptions, Plan, Replanner, workspace_for

# Where some weights run on the CPU anyway, drafts may add this share to them, and still gain.
_DRAFT_COST = 0.15


@dataclass(frozen=True, slots=True)
class Forecast:
    """It holds with no other model loaded, as the pool unloads others to make room."""

    plan: Plan
    footprint: Footprint  # This has the first KV cache.
    spare_ram: int
    gpus: tuple[Gpu, ...]
    max_context: int = 0
    max_context_in_place: int = 0  # Beyond this many tokens, weights move to RAM.
    refusal: str = ""  # A load would fail with this error.
    warnings: tuple[str, ...] = ()

    def strengths(self, cells: int) -> tuple[bool, ...]:
        """Each is a way in which the model fits well, with a KV cache of this size."""
        plan = self.plan
        return (
            not self.refusal,
            plan.fits_in(self.spare_ram),
            not plan.layout.is_paged,
            not plan.is_overfull,
            self.max_context >= cells,
            not self.gpus or plan.layout.is_all_on_gpus(self.footprint.layers),
        )


def is_worth_its_room(drafting: Forecast, plain: Forecast, weights: int, cells: int) -> bool:
    """Whether a model that has this many bytes of weights fits as well with drafts as without."""
    pairs = zip(drafting.strengths(cells), plain.strengths(cells), strict=True)
    if plain.refusal or any(is_kept < had for is_kept, had in pairs):
        return False
    on_cpu = weights - plain.plan.gpu_weights
    return weights - drafting.plan.gpu_weights <= on_cpu * (1 + _DRAFT_COST)


def forecast_plan(
    needs: MemoryNeeds,
    plan: Plan,
    gpus: Sequence[Gpu],
    options: PlacementOptions,
    spare_ram: int,
    *,
    can_move: bool,
) -> Forecast:
    """Do the sums that `Memory.limit_context` does after a load, with the planned sizes."""
    needs = needs.with_batch_size(plan.batch_size)
    layout = plan.layout
    is_whole = layout.is_all_on_gpus(len(needs.layers)) or not layout.split
    workspace = workspace_for(needs, len(layout.split), is_whole=is_whole)
    # The plan keeps room on each GPU for the cache that num_ctx asks for, which comes only later.
    room = max(0, options.cells + CELL_STEP - needs.cells)
    shares, layers = [], list(needs.layers)
    for name, count in reversed(layout.split):
        growth = _growth([layers.pop() for _ in range(count)])
        cache = growth.at(needs.cells + room, workspace.window_cells)
        cache -= growth.at(needs.cells, workspace.window_cells)
        size = plan.vram[name] - cache - room * workspace.device_per_cell
        shares_ram = any(gpu.shares_ram for gpu in gpus if gpu.name == name)
        shares.append(GpuShare(name, size, growth, shares_ram))
    in_ram = _growth(layers)
    per_cell = workspace.host_per_cell if shares else workspace.device_per_cell
    on_cards = sum(share.size for share in shares if not share.shares_ram)
    footprint = Footprint(
        cells=needs.cells - CELL_STEP * can_move,
        total_bytes=plan.ram + on_cards,
        ram_growth=replace(in_ram, per_cell=in_ram.per_cell + per_cell),
        gpus=tuple(share for gpu in gpus for share in shares if share.name == gpu.name),
        window_cells=workspace.window_cells,
        layers=len(needs.layers),
        layout=layout,
    )
    spare_vram = {gpu.name: gpu.free - footprint.size_on(gpu.name) for gpu in gpus}
    affordable = affordable_cells(
        footprint, spare_ram - plan.ram, spare_vram, workspace.device_per_cell
    )
    in_place = longest = max(footprint.cells, affordable)
    if shares and can_move:
        longest = max(in_place, Replanner(needs, layout, gpus, spare_ram, options).max_cells())
    return Forecast(plan, footprint, spare_ram, tuple(gpus), longest, in_place)


def _growth(layers: Sequence[LayerSize]) -> Growth:
    return Growth(
        sum(layer.cache.per_cell for layer in layers),
        sum(layer.cache.per_window_cell for layer in layers),
    )
