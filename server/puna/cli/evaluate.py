"""`puna check` and `puna perplexity`."""

import json
import re
import sys
import textwrap
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from puna.cli import formats
from puna.cli.client import ApiClient, JsonReply
from puna.cli.create import create_model, read_modelfile
from puna.cli.input_files import read_file
from puna.cli.progress import follow_measurement, with_error
from puna.cli.terminal import printable, tell, tell_warnings, warn
from puna.errors import PunaError
from puna.options import PARAMETER_TYPES
from puna.store.modelfile import READERS

_INTERRUPTED = 130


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
        except ValueError as wanted:
            raise PunaError(f"--option: {name} must be {wanted}, not {text[:64]!r}") from None
    return options


def check_target(client: ApiClient, target: str, options: dict[str, Any], *, is_long: bool) -> bool:
    """Print the report on a model or a Modelfile. False if it has a fault."""
    with _as_model(client, target) as (name, lines):
        report = client.call("/api/check", model=name, options=options)
        print(printable(_overview(target, report)), flush=True)
        findings = report["findings"]
        if is_long:
            run = follow_measurement(client.stream("/api/check/long", model=name, options=options))
            print(_long_overview(run))
            tell_warnings(run)
            findings += run["findings"]
    for finding in findings:
        numbers = lines.get(finding["instruction"])
        where = f"{Path(target)}, line {numbers[-1]}" if numbers else "the Modelfile"
        print(printable(f"\n{'FAULT' if finding['is_fault'] else 'NOTE':<7}{finding['text']}"))
        print(printable(f"{'':<7}In {where}: {finding['fix']}."))
    is_sound = not any(finding["is_fault"] for finding in findings)
    if is_sound:
        print("\nNo faults found.")
    return is_sound


@contextmanager
def _as_model(client: ApiClient, target: str) -> Iterator[tuple[str, dict[str, list[int]]]]:
    """A model's name, and the lines of its instructions if the target is a Modelfile."""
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


def _overview(target: str, report: dict[str, Any]) -> str:
    ends = [f"{text} ({token})" for text, token in report["end_tokens"].items()]
    rows = {
        "Model": target,
        "Template": f"{report['template_source']} ({report['template_language']}), "
        f"because {report['template_reason']}",
        "End tokens": ", ".join(ends) or "none",
        "Stop strings": ", ".join(map(repr, report["stop"])) or "none",
        "Context": f"{report['usable_context']} tokens usable, {report['trained_context']} trained",
        "Sample": "control tokens are in ⟦ ⟧",
    }
    if report.get("pooling"):  # it embeds or ranks
        rows = {"Model": target, "Pooling": report["pooling"]} | {
            label: rows[label] for label in ("Context", "Sample")
        }
    tokens = sorted(report["control_tokens"], key=len, reverse=True)
    sample = re.sub("|".join(map(re.escape, tokens)) or "(?!)", r"⟦\g<0>⟧", report["sample"])
    table = "\n".join(f"{label:<14}{text}" for label, text in rows.items())
    return f"{table}\n{textwrap.indent(sample, '  | ', lambda _: True).rstrip()}"


@dataclass(frozen=True, slots=True)
class PerplexityOptions:
    ctx: int
    chunks: int | None
    options: dict[str, Any]
    may_resume: bool
    plot: Path | None
    is_json: bool


def report_perplexity(
    client: ApiClient, models: list[str], file: Path, settings: PerplexityOptions
) -> bool:
    """False if a model has no finite figure."""
    draw = _plotter(settings.plot) if settings.plot else None
    text = read_file(file)
    lines = client.stream(
        "/api/perplexity",
        models=models,
        text=text,
        ctx=settings.ctx,
        chunks=settings.chunks,
        options=settings.options,
        resume=settings.may_resume,
    )
    try:
        results = follow_measurement(lines)["results"]
    except KeyboardInterrupt:
        tell("Interrupted. The same command goes on from the last whole chunk.")
        sys.exit(_INTERRUPTED)
    # Under the names that were typed, by which a script will look for them.
    results = [result | {"model": name} for name, result in zip(models, results, strict=True)]
    if settings.is_json:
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
    """In the API, a line with `error` is a fault, so only here does the figure have that name."""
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
            with_error(result["perplexity"], result["standard_error"]),
            "-" if divergence is None else f"{divergence:.5f}",
            "-" if agreement is None else f"{agreement:.1%}",
        ])  # fmt: skip
    return formats.table(rows if len(results) > 1 else [row[:-2] for row in rows])
