"""The ratios of one run, as a picture."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from bench.report import Results
from bench.servers import PUNA
from bench.workloads import Workload

_BAR = 0.38
_TICKS = (1, 2, 5, 10, 20, 50, 100)


def draw_chart(results: Results, workloads: Sequence[Workload], path: Path) -> None:
    figure = Figure(figsize=(7, 1.2 + 0.42 * len(workloads)), layout="constrained")
    axes = figure.subplots()
    medians = [results.medians(workload.name) for workload in workloads]
    rivals = {
        "the fastest peer": ("", "#1f6f8b", -_BAR / 2),
        "Ollama": ("ollama", "#b8c4cc", _BAR / 2),
    }
    for label, (name, colour, offset) in rivals.items():
        ratios = [_ratio(times, name) for times in medians]
        rows = [row + offset for row in range(len(ratios))]
        bars = axes.barh(rows, [r - 1 for r in ratios], _BAR, left=1, color=colour, label=label)
        axes.bar_label(bars, [f"{ratio:.{2 if ratio < 10 else 0}f}" for ratio in ratios], padding=3)
    axes.set_xscale("log")
    axes.set_xticks(_TICKS, list(map(str, _TICKS)))
    axes.set_xlim(0.5, axes.get_xlim()[1] * 1.3)
    axes.minorticks_off()
    axes.set_yticks(range(len(workloads)), [workload.name for workload in workloads])
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("The peer's time divided by Puna's; above 1, Puna is faster")
    axes.legend(frameon=False, loc="upper right")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": PUNA}):
        figure.savefig(path, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))


def _ratio(times: dict[str, float], peer: str) -> float:
    """Against one peer, or with no name the fastest. Not a number if that did not run."""
    peers = [time for name, time in times.items() if name != PUNA and peer in ("", name)]
    return min(peers, default=float("nan")) / times[PUNA]
