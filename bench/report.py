"""The results, as Markdown tables."""

from collections.abc import Iterable, Sequence
from statistics import median

from bench.contestants import OLLAMA, PUNA
from bench.results import LOAD, Results
from bench.stages import Stage
from bench.workloads import Workload

_RATIOS = ("ratio to best", "by turn", "target", "ratio to ollama")


def format_report(results: Results, stages: Sequence[Stage]) -> str:
    rows = [
        (stage.model, workload)
        for stage in stages
        for workload in stage.workloads
        if results.turns(stage.model, workload.name)
    ]
    parts = [f"Median milliseconds:\n\n{_speeds(results, rows)}"]
    if singles := [model for model, workload in rows if workload.name == "single"]:
        parts.append(_floors(results, singles))
    if results.memory:
        parts.append(_footprints(results))
    parts += [f"FAILED: {failure}" for failure in results.failures]
    return "\n\n".join(parts)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.{0 if seconds >= 1 else 1 if seconds >= 0.01 else 2}f}"


def table(rows: list[list[str]]) -> str:
    head, *body = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *body))


def _speeds(results: Results, rows: list[tuple[str, Workload]]) -> str:
    servers = _in_order(name for model, each in rows for name in results.turns(model, each.name))
    lines = [["model", "workload", *servers, *_RATIOS]]
    for model, workload in rows:
        medians = results.medians(model, workload.name)
        cells = [milliseconds(medians[name]) if name in medians else "" for name in servers]
        ratios = _ratios(results, model, workload)
        lines.append([f"`{model}`", f"`{workload.name}`", *cells, *ratios])
    return table(lines)


def _ratios(results: Results, model: str, workload: Workload) -> list[str]:
    if not (by_turn := results.ratios(model, workload.name)):
        has_run = PUNA in results.turns(model, workload.name)
        return ["no peer" if has_run else "Puna failed", "", "", ""]
    ratio, to_ollama = median(by_turn), results.ratios(model, workload.name, OLLAMA)
    return [
        f"**{ratio:.2f}**",
        f"{min(by_turn):.2f} to {max(by_turn):.2f}" if len(by_turn) > 1 else "one turn",
        f"{workload.target:.2f}, {'met' if ratio >= workload.target else 'MISSED'}",
        f"{median(to_ollama):.2f}" if to_ollama else "",
    ]


def _floors(results: Results, models: list[str]) -> str:
    slowest, fastest = min(results.bandwidths), max(results.bandwidths)
    lines = [["model", "MB read for a token", "floor, ms", "Puna's `single`, ms", "over the floor"]]
    for model in models:
        size = results.bytes_per_token[model]
        floor, own = size / fastest, results.medians(model, "single").get(PUNA)
        ours = [milliseconds(own), f"{own / floor:.2f}"] if own else ["", ""]
        lines.append([f"`{model}`", f"{size / 1e6:,.0f}", milliseconds(floor), *ours])
    speeds = f"{slowest / 1e9:.1f} to {fastest / 1e9:.1f} GB/s"
    return f"Memory was read at {speeds}. The floors are for the fastest:\n\n{table(lines)}"


def _footprints(results: Results) -> str:
    lines = [["model", "server", "load, ms", "own process, MB", "largest process, MB", "all, MB"]]
    for model, peaks in results.memory.items():
        loads = results.medians(model, LOAD)
        for server in _in_order(peaks):
            sizes = [f"{size / 1e6:,.0f}" for size in peaks[server]]
            lines.append([f"`{model}`", server, milliseconds(loads[server]), *sizes])
    return f"Median load, to a first token, and peak memory:\n\n{table(lines)}"


def _in_order(servers: Iterable[str]) -> list[str]:
    return sorted(set(servers), key=lambda server: (not server.startswith(PUNA), server))
