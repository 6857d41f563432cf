"""How large a KV cache may be: arithmetic on sizes that a worker has measured."""

from puna.types import Demand

INITIAL_CELLS = 4096
CELL_STEP = 256  # llama.cpp rounds a cache up to this
RESERVE_BYTES = 256 * 2**20  # left for everything else on the machine
_MOST_SNAPSHOT_BYTES = 4 * 2**30


def snapshot_bytes(free_bytes: int) -> int:
    """The RAM for each model's snapshots, where no setting gives it."""
    return min(max(0, free_bytes) // 8, _MOST_SNAPSHOT_BYTES)


def affordable_cells(bytes_per_cell: int, spare_bytes: int) -> int:
    """The largest cache that can be moved to.

    The old cache is freed first, but its contents are held until the new one has them, so a move
    costs up to the whole size of the new cache.
    """
    cells = max(0, spare_bytes - RESERVE_BYTES) // max(1, bytes_per_cell)
    return cells // CELL_STEP * CELL_STEP


def grant_cells(demand: Demand, bytes_per_cell: int, spare_bytes: int) -> int:
    """The size that a full cache should have next, which may be the one it has."""
    affordable = affordable_cells(bytes_per_cell, spare_bytes)
    # Doubling keeps the time spent moving in proportion to the final size.
    doubled = max(2 * demand.capacity, -(-demand.wanted // CELL_STEP) * CELL_STEP)
    if demand.essential > demand.capacity:
        return max(demand.capacity, min(doubled, affordable))
    # Idle sequences only save time, so they never get memory that is getting scarce.
    return doubled if doubled <= affordable // 2 else demand.capacity
