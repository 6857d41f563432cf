"""How large a KV cache may be, and how much RAM is left for snapshots."""

from collections.abc import Mapping

from puna.sizes import GIB, MIB, Footprint
from puna.types import KvDemand

INITIAL_CELLS = 4096
CELL_STEP = 256  # llama.cpp rounds a cache up to this
RESERVE_BYTES = 256 * MIB  # left for everything else on the machine, and on each GPU
_MOST_CELLS = 2**31 - CELL_STEP
_MOST_SNAPSHOT_BYTES = 4 * GIB


def snapshot_bytes(free_bytes: int) -> int:
    """The RAM for each model's snapshots, where no setting gives it."""
    return min(max(0, free_bytes) // 8, _MOST_SNAPSHOT_BYTES)


def snapshot_headroom(spare_ram: int, models: int) -> int:
    """What each model's snapshots may still take. Half is kept for KV caches, which matter more."""
    return max(0, spare_ram - RESERVE_BYTES) // (2 * max(1, models))


def affordable_cells(footprint: Footprint, spare_ram: int, spare_vram: Mapping[str, int]) -> int:
    """The largest cache that can be moved to, on every device that has a part of it.

    The old cache is freed first, but its contents wait in RAM until the new one has them. So a
    move costs a GPU only the difference, and RAM up to the whole size of the new cache.
    """
    limits = [_MOST_CELLS]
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
