"""`puna check`: the server's report on a model, in one screen."""

import re
import textwrap
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from puna.cli.client import ApiClient, JsonReply
from puna.cli.create import create_model, read_modelfile
from puna.cli.meter import follow_measurement
from puna.cli.terminal import printable, tell_warnings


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
