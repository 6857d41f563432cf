"""Everything that was measured, and the JSON file that keeps it."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path

from bench.contestants import PUNA

LOAD = "load"  # A load's time is kept as if it were a workload's.
_VERSION = 1


@dataclass(slots=True)
class Results:
    rounds: int = 0  # how many were begun
    # By model, workload, server and turn.
    seconds: dict[str, dict[str, dict[str, dict[str, float]]]] = field(default_factory=dict)
    # By model and server: the most bytes in its own process, its largest, and all of them.
    memory: dict[str, dict[str, list[int]]] = field(default_factory=dict)
    bytes_per_token: dict[str, int] = field(default_factory=dict)
    bandwidths: list[float] = field(default_factory=list)  # in bytes a second
    failures: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> "Results":
        """Raises ValueError if the file is not one that `write` made."""
        stored = json.loads(path.read_bytes())
        if not isinstance(stored, dict) or stored.pop("puna_bench_version", None) != _VERSION:
            raise ValueError(f"it does not have results of version {_VERSION}")
        return cls(**stored)

    def write(self, path: Path) -> None:
        partial = path.with_name(f"{path.name}.partial")
        partial.write_text(json.dumps({"puna_bench_version": _VERSION, **asdict(self)}, indent=1))
        partial.replace(path)

    def record(self, model: str, workload: str, server: str, turn: str, seconds: float) -> None:
        servers = self.seconds.setdefault(model, {}).setdefault(workload, {})
        servers.setdefault(server, {})[turn] = seconds

    def record_memory(self, model: str, server: str, sizes: tuple[int, ...]) -> None:
        peaks = self.memory.setdefault(model, {})
        peaks[server] = list(map(max, peaks.get(server, sizes), sizes))

    def turns(self, model: str, workload: str) -> dict[str, dict[str, float]]:
        return self.seconds.get(model, {}).get(workload, {})

    def ratios(self, model: str, workload: str, peer: str = "") -> list[float]:
        """A peer's time over Puna's, in each turn that both had. By default, the closest peer's.

        A machine's speed drifts less within a turn than between turns.
        """
        turns = self.turns(model, workload)
        own = turns.get(PUNA, {})
        by_peer = (
            [times[turn] / seconds for turn, seconds in own.items() if turn in times]
            for name, times in turns.items()
            if name != PUNA and peer in ("", name)
        )
        return min(filter(None, by_peer), key=statistics.median, default=[])

    def medians(self, model: str, workload: str) -> dict[str, float]:
        turns = self.turns(model, workload)
        return {server: statistics.median(each.values()) for server, each in turns.items()}
