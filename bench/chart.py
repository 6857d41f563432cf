"""The ratios of one run, as a picture."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import matplotlib
from matplotlib.figure import Figure

from bench.contestants import OLLAMA, PUNA
from bench.results import Results
from bench.stages import Stage

_BAR = 0.38
_TICKS = (1, 2, 5, 10, 20, 50, 100)


def draw_chart(results: Results, stages: Sequence[Stage], path: Path) -> None:
    cases = [
        (stage.model, workload.name)
        for stage in stages
        for workload in stage.workloads
        if PUNA in results.turns(stage.model, workload.name)
    ]
    figure = Figure(figsize=(7, 1.2 + 0.42 * len(cases)), layout="constrained")
    axes = figure.subplots()
    rivals = {
        "the fastest peer": ("", "#1f6f8b", -_BAR / 2),
        "Ollama": (OLLAMA, "#b8c4cc", _BAR / 2),
    }
    for label, (name, colour, offset) in rivals.items():
        ratios = [median(results.ratios(*case, name) or [math.nan]) for case in cases]
        rows = [row + offset for row in range(len(ratios))]
        bars = axes.barh(rows, [r - 1 for r in ratios], _BAR, left=1, color=colour, label=label)
        axes.bar_label(bars, [f"{ratio:.{2 if ratio < 10 else 0}f}" for ratio in ratios], padding=3)
    axes.set_xscale("log")
    least, most = min(0.5, axes.dataLim.minposx / 1.3), axes.get_xlim()[1] * 1.3
    axes.set_xticks(_TICKS, list(map(str, _TICKS)))
    axes.set_xlim(least, most)
    axes.minorticks_off()
    axes.set_yticks(range(len(cases)), [" ".join(case) for case in cases])
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("The peer's time divided by Puna's; above 1, Puna is faster")
    axes.legend(frameon=False, loc="upper right")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": PUNA}):
        figure.savefig(path, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
