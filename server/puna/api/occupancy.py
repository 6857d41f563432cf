"""How a worker's requests divide into those with a slot and those that wait for one."""

from dataclasses import dataclass

from puna.worker.handle import WorkerClient


@dataclass(frozen=True, slots=True)
class Occupancy:
    slots_idle: int
    slots_processing: int
    queued: int
    kv_capacity: int


def occupancies(worker: WorkerClient, slots: int) -> list[Occupancy]:
    """One for each of its `shares`, from the front's own counts."""
    slots = slots if worker.is_ready else 0
    takes_all_at_once = worker.load.engine and worker.load.engine.embedding
    found = []
    for share in worker.shares:
        busy = share.generating if takes_all_at_once else min(share.generating, slots)
        found.append(Occupancy(max(slots - busy, 0), busy, share.generating - busy, share.cells))
    return found
