"""Plots the per-chunk curves of a perplexity run. It needs the extra `puna[plot]`."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator

from puna.cli.client import JsonReply
from puna.errors import PunaError

_FORMATS = ("svg", "png", "pdf", "jpg", "jpeg", "webp", "eps")
_MAX_MARKERS = 64  # With more chunks than this, their dots would hide the line.
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))


def check_destination(path: Path) -> None:
    """Call this before the run, which may take hours."""
    if _format(path) not in _FORMATS:
        raise PunaError(f"--plot: {path} must end in one of .{', .'.join(_FORMATS)}")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise PunaError(f"--plot: {path} cannot be written")


def draw_curves(results: Sequence[JsonReply], path: Path) -> None:
    """Models differ far less than chunks do, so a second panel compares each with the first."""
    compared = [result for result in results[1:] if result["kl_divergence"] is not None]
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "puna"}):
        figure = Figure(figsize=(7, 5.5 if compared else 3.5), layout="constrained")
        panels = figure.subplots(2 if compared else 1, sharex=True, squeeze=False)[:, 0]
        first = _curve(results[0])
        for index, result in enumerate(results):
            curve = _curve(result)
            _draw(panels[0], result, curve, f"C{index}")
            if compared and (result in compared or not index):
                excess = [100 * (own / base - 1) for own, base in zip(curve, first, strict=True)]
                _draw(panels[1], result, excess, f"C{index}")
        panels[0].set_ylabel("Perplexity of the chunk")
        _use_log_scale_if_wide(panels[0], results)
        if compared:
            panels[1].set_ylabel("% above the first model")
        panels[-1].set_xlabel("Chunk")
        panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
        names = [result["model"] for result in results]
        figure.legend(panels[0].lines, names, frameon=False, loc="outside upper left")
        kind = _format(path)
        figure.savefig(path, format=kind, metadata=_NO_METADATA if kind == "svg" else None)


def _format(path: Path) -> str:
    return path.suffix.lower().removeprefix(".") or "png"


def _curve(result: JsonReply) -> list[float]:
    return [value or math.nan for value in result["chunk_perplexities"]]


def _draw(axes: Axes, result: JsonReply, values: list[float], colour: str) -> None:
    marker = "." if len(values) <= _MAX_MARKERS else ""
    chunks = range(1, len(values) + 1)
    axes.plot(chunks, values, color=colour, marker=marker, linewidth=1.2)
    if jumps := result["jumps"]:
        heights = [values[chunk - 1] for chunk in jumps]
        axes.scatter(jumps, heights, s=90, facecolors="none", edgecolors=colour)
    for chunk in result["not_finite"]:
        axes.axvspan(chunk - 0.5, chunk + 0.5, color=colour, alpha=0.2, linewidth=0)
    axes.spines[["top", "right"]].set_visible(False)


def _use_log_scale_if_wide(axes: Axes, results: Sequence[JsonReply]) -> None:
    values = [value for result in results for value in result["chunk_perplexities"] if value]
    if values and max(values) > 20 * min(values):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(LogFormatter())
        axes.yaxis.set_minor_formatter(LogFormatter())
