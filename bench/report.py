"""The results, as Markdown tables."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from bench.servers import PUNA
from bench.workloads import Workload


@dataclass(slots=True)
class Results:
    # By workload and then by server: seconds in each round.
    times: dict[str, dict[str, list[float]]] = field(default_factory=lambda: defaultdict(dict))
    # By server: the most bytes in its own process, its largest, and all of them.
    memory: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def record(self, workload: str, server: str, seconds: float, sizes: tuple[int, ...]) -> None:
        self.times[workload].setdefault(server, []).append(seconds)
        self.memory[server] = tuple(map(max, self.memory.get(server, sizes), sizes))

    def medians(self, workload: str) -> dict[str, float]:
        return {server: statistics.median(each) for server, each in self.times[workload].items()}


def format_report(results: Results, workloads: Sequence[Workload]) -> str:
    servers = sorted(results.memory, key=lambda server: (server != PUNA, server))
    speed = [["workload", *servers, "ratio to best", "by round", "target", "ratio to ollama"]]
    for workload in workloads:
        times, medians = results.times[workload.name], results.medians(workload.name)
        cells = [milliseconds(medians[name]) if name in medians else "" for name in servers]
        speed.append([f"`{workload.name}`", *cells, *_ratios(workload, times, medians)])
    memory = [["peak MB", "own process", "largest process", "all processes"]]
    for server in servers:
        memory.append([server, *(f"{size / 1e6:.0f}" for size in results.memory[server])])
    return f"Median milliseconds:\n\n{table(speed)}\n\n{table(memory)}"


def _ratios(
    workload: Workload, times: dict[str, list[float]], medians: dict[str, float]
) -> list[str]:
    peers = [server for server in medians if server != PUNA]
    if not peers:
        return ["no peer", "", "", ""]
    best = min(peers, key=medians.__getitem__)
    ratio = medians[best] / medians[PUNA]
    rounds = [theirs / ours for theirs, ours in zip(times[best], times[PUNA], strict=True)]
    return [
        f"**{ratio:.2f}**",
        f"{min(rounds):.2f} to {max(rounds):.2f}" if len(rounds) > 1 else "one round",
        f"{workload.target:.2f}, {'met' if ratio >= workload.target else 'MISSED'}",
        f"{medians['ollama'] / medians[PUNA]:.2f}" if "ollama" in medians else "",
    ]


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.{0 if seconds >= 1 else 1 if seconds >= 0.01 else 2}f}"


def table(rows: list[list[str]]) -> str:
    head, *body = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *body))
