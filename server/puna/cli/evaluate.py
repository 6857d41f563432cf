"""`puna check` and `puna perplexity`, and the display of a measurement's progress."""

import json
import re
import sys
import textwrap
import time
import uuid
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from puna.cli import formats
from puna.cli.client import ApiClient, JsonReply
from puna.cli.create import create_model, read_modelfile
from puna.cli.fit import fit_findings, fit_rows
from puna.cli.input_files import read_file
from puna.cli.progress import spinner, stderr_console
from puna.cli.terminal import print_stderr, print_warnings, printable, warn
from puna.errors import PunaError
from puna.options import PARAMETER_TYPES
from puna.store.modelfile import READERS
from puna.util.text import with_plain_newlines

_EXIT_INTERRUPTED = 130
_SECONDS_BETWEEN_LINES = 5


def read_options(assignments: list[str]) -> dict[str, Any]:
    options = {}
    for assignment in assignments:
        name, _, text = assignment.partition("=")
        if name not in PARAMETER_TYPES:
            raise PunaError(
                f"--option: {name[:64]!r} is not an option; write one as rope_frequency_scale=0.5"
            )
        try:
            options[name] = READERS[PARAMETER_TYPES[name]](text)
        except ValueError as expected:
            raise PunaError(f"--option: {name} must be {expected}, not {text[:64]!r}") from None
    return options


def check_target(
    client: ApiClient, target: str, options: dict[str, Any], *, is_long: bool, insecure: bool
) -> bool:
    """Prints the report on a model or a Modelfile, and returns whether it is free of faults."""
    with _as_model(client, target) as (name, lines):
        with spinner():
            fit = client.call("/api/check/fit", model=name, options=options, insecure=insecure)
        findings = fit_findings(fit)
        if fit["pulled"]:
            report = client.call("/api/check", model=name, options=options)
            print(printable(_overview(target, report, fit_rows(fit))), flush=True)
            findings += report["findings"]
        else:
            size = (
                f"not pulled, so only its header is checked; it takes {formats.size(fit['size'])}"
            )
            print(printable(_labelled({"Model": target, "Store": size, **fit_rows(fit)})))
        if is_long and fit["fits"] is not False:
            run = _follow(client.stream("/api/check/long", model=name, options=options))
            print(_long_overview(run))
            print_warnings(run)
            findings += run["findings"]
    for finding in findings:
        numbers = lines.get(finding["instruction"])
        where = f"{Path(target)}, line {numbers[-1]}" if numbers else "the Modelfile"
        print(printable(f"\n{'FAULT' if finding['is_fault'] else 'NOTE':<7}{finding['text']}"))
        if finding["fix"]:
            print(printable(f"{'':<7}In {where}: {finding['fix']}."))
    is_sound = not any(finding["is_fault"] for finding in findings)
    if is_sound:
        print("\nNo faults found.")
    return is_sound


@contextmanager
def _as_model(client: ApiClient, target: str) -> Iterator[tuple[str, dict[str, list[int]]]]:
    """Yields a model's name. A Modelfile becomes a temporary model, with its line numbers."""
    path = Path(target)
    if not path.is_file():
        yield target, {}
        return
    modelfile, name = read_modelfile(path), f"puna-check-{uuid.uuid4().hex[:12]}"
    create_model(client, name, modelfile, path)
    try:
        yield name, modelfile.lines
    finally:
        client.delete("/api/delete", model=name)


def _long_overview(run: JsonReply) -> str:
    verdict = f"sound to the end, at {run['context']} tokens"
    if run["breaks_at"] is not None:
        verdict = f"breaks down at position {run['breaks_at']} of {run['context']}"
    rows = [f"{'Full context':<14}{verdict}", f"{'positions':>19}  perplexity"]
    for band in run["bands"]:
        figure = "not finite" if band["perplexity"] is None else f"{band['perplexity']:.4g}"
        positions = f"{band['start']}-{band['end'] - 1}"
        rows.append(f"{positions:>19}  {figure}")
    return "\n".join(rows)


def _overview(target: str, report: JsonReply, fit: dict[str, str]) -> str:
    ends = [f"{text} ({token})" for text, token in report["end_tokens"].items()]
    rows = {
        "Model": target,
        "Template": f"{report['template_source']} ({report['template_language']}), "
        f"because {report['template_reason']}",
        "End tokens": ", ".join(ends) or "none",
        "Stop strings": ", ".join(map(repr, report["stop"])) or "none",
        **fit,
        "Sample": "control tokens are in ⟦ ⟧",
    }
    if report.get("pooling"):  # Embedding models and rerankers have no template.
        rows = {"Model": target, "Pooling": report["pooling"], **fit, "Sample": rows["Sample"]}
    tokens = sorted(report["control_tokens"], key=len, reverse=True)
    sample = re.sub("|".join(map(re.escape, tokens)) or "(?!)", r"⟦\g<0>⟧", report["sample"])
    return f"{_labelled(rows)}\n{textwrap.indent(sample, '  | ', lambda _: True).rstrip()}"


def _labelled(rows: dict[str, str]) -> str:
    return "\n".join(f"{label:<14}{text}" for label, text in rows.items())


def report_perplexity(
    client: ApiClient, body: JsonReply, file: Path, *, plot: Path | None, is_json: bool
) -> bool:
    """Prints the results, and returns whether every model's perplexity is finite."""
    draw = _plotter(plot) if plot else None
    text = with_plain_newlines(read_file(file))
    lines = client.stream("/api/perplexity", text=text, **body)
    try:
        results = _follow(lines)["results"]
    except KeyboardInterrupt:
        print_stderr("Interrupted. The same command goes on from the last whole chunk.")
        sys.exit(_EXIT_INTERRUPTED)
    # Results get the names as they were typed, because a script will look for those.
    results = [each | {"model": name} for name, each in zip(body["models"], results, strict=True)]
    if is_json:
        print("\n".join(map(_as_json, results)))
    else:
        print(printable(_table(results)), end="")
    for result in results:
        for warning in result["warnings"]:
            warn(f"{result['model']}: {warning}")
    if draw:
        draw(results)
    return all(result["perplexity"] is not None for result in results)


def _plotter(path: Path) -> Callable[[Sequence[JsonReply]], None]:
    try:
        from puna.cli.plot import check_destination, draw_curves
    except ImportError as error:
        raise PunaError(
            f"--plot needs matplotlib ({error}); install it with: pip install matplotlib"
        ) from None
    check_destination(path)
    return partial(draw_curves, path=path)


def _as_json(result: JsonReply) -> str:
    """Renames `standard_error` to `error`, a key that the API reserves for failures."""
    renamed = {"error" if key == "standard_error" else key: value for key, value in result.items()}
    return json.dumps(renamed)


def _table(results: list[JsonReply]) -> str:
    rows = [["MODEL", "SIZE", "TOKENS/S", "CHUNKS", "PERPLEXITY", "KL DIVERGENCE", "TOP AGREEMENT"]]
    for result in results:
        chunks, broken = result["chunks"], len(result["not_finite"])
        divergence, agreement = result["kl_divergence"], result["top_token_agreement"]
        rows.append([
            result["model"],
            formats.size(result["size"]),
            f"{result['tokens_per_second']:.0f}",
            f"{chunks - broken} of {chunks}" if broken else str(chunks),
            _with_error(result["perplexity"], result["standard_error"]),
            "-" if divergence is None else f"{divergence:.5f}",
            "-" if agreement is None else f"{agreement:.1%}",
        ])  # fmt: skip
    return formats.table(rows if len(results) > 1 else [row[:-2] for row in rows])


def _follow(lines: Generator[JsonReply]) -> JsonReply:
    """Shows a measurement's progress as a bar or as a log, and returns its last line."""
    console = stderr_console()
    bar = Progress(
        TextColumn("{task.description}", markup=False, table_column=Column(overflow="fold")),
        BarColumn(None, table_column=Column(ratio=1, width=10)),
        TextColumn("{task.fields[state]}", table_column=Column(no_wrap=True)),
        console=console,
        expand=True,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task("loading", total=None, state="")
    log = _ProgressLog()
    with closing(lines), bar if console.is_interactive else nullcontext():
        for number, line in enumerate(lines):
            if line["done"]:
                continue
            if not number and line["completed"]:
                console.out(f"Resuming an interrupted run at {_percent(line)}.", highlight=False)
            if console.is_interactive:
                name = printable(line["model"], sys.stderr)
                counts = {key: line[key] for key in ("completed", "total")}
                bar.update(task, description=name, state=_state(line), **counts)
            else:
                log.show(line)
    return line


class _ProgressLog:
    """Prints a line every few seconds, and one for each model's first estimate."""

    def __init__(self) -> None:
        self._due_at = 0.0
        self._estimated: set[str] = set()

    def show(self, line: JsonReply) -> None:
        is_new = line["perplexity"] is not None and line["model"] not in self._estimated
        if is_new:
            self._estimated.add(line["model"])
        if is_new or time.monotonic() >= self._due_at:
            print_stderr(f"{line['model']}  {_state(line)}")
            self._due_at = time.monotonic() + _SECONDS_BETWEEN_LINES


def _with_error(value: float | None, error: float | None) -> str:
    if value is None or error is None:
        return "not finite"
    return f"{value:.4f} ± {error:.4f}" if value < 1e6 else f"{value:.4e} ± {error:.1e}"


def _percent(line: JsonReply) -> str:
    return f"{100 * line['completed'] // line['total']}%"


def _state(line: JsonReply) -> str:
    parts = [_percent(line)]
    if line["perplexity"] is not None:
        parts.append(f"perplexity {_with_error(line['perplexity'], line['standard_error'])}")
    if seconds := round(line["seconds_left"] or 0):
        parts.append(f"ETA {formats.duration(seconds * 10**9)}")
    return "  ".join(parts)
