"""`puna check`: the server's report on a model, in one screen."""

import re
import textwrap
import uuid
from pathlib import Path
from typing import Any

from puna.cli.client import Client
from puna.cli.create import create_model, read_modelfile
from puna.cli.terminal import printable


def check_target(client: Client, target: str) -> bool:
    """Print the report on a model or a Modelfile. False if it has a fault."""
    path = Path(target)
    lines: dict[str, list[int]] = {}
    if path.is_file():
        modelfile = read_modelfile(path)
        lines, name = modelfile.lines, f"puna-check-{uuid.uuid4().hex[:12]}"
        create_model(client, name, modelfile, path)
        try:
            report = client.call("/api/check", model=name)
        finally:
            client.delete("/api/delete", model=name)
    else:
        report = client.call("/api/check", model=target)
    print(printable(_overview(target, report)))
    for finding in report["findings"]:
        numbers = lines.get(finding["instruction"])
        where = f"{path}, line {numbers[-1]}" if numbers else "the Modelfile"
        print(printable(f"\n{'FAULT' if finding['is_fault'] else 'NOTE':<7}{finding['text']}"))
        print(printable(f"{'':<7}In {where}: {finding['fix']}."))
    is_sound = not any(finding["is_fault"] for finding in report["findings"])
    if is_sound:
        print("\nNo faults found.")
    return is_sound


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
