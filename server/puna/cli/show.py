"""`puna show`."""

import itertools
import sys
from typing import Any

from puna.cli import formats
from puna.cli.terminal import printable

TableRows = list[list[str]]

_LINES_SHOWN = 2
_ARRAY_WIDTH = 10


def print_field(shown: dict[str, Any], field: str) -> None:
    text = shown.get(field) or ""
    # These two reach a file byte for byte, as a newline would change the prompt.
    is_exact = field in ("system", "template") and not sys.stdout.isatty()
    print(printable(text), end="" if is_exact else "\n")


def summary(shown: dict[str, Any], *, is_verbose: bool = False) -> str:
    info = shown.get("model_info") or {}
    parameters = (shown.get("parameters") or "").splitlines()
    sections = {
        "Model": _model(shown, info),
        "Capabilities": [[name] for name in shown.get("capabilities") or []],
        "Projector": _projector(shown.get("projector_info") or {}),
        "Parameters": [[*line.split(None, 1), ""][:2] for line in parameters if line.strip()],
        "Metadata": [[key, _brief(info[key])] for key in sorted(info) if is_verbose],
        "Tensors": [
            [tensor["name"], tensor["type"], f"[{' '.join(map(str, tensor['shape']))}]"]
            for tensor in shown.get("tensors") or []
            if is_verbose
        ],
        "System": _opening(shown.get("system") or ""),
        "License": _opening(shown.get("license") or ""),
    }
    parts = [
        f"  {title}\n{formats.table([['', *row] for row in rows])}"
        for title, rows in sections.items()
        if rows
    ]
    if warnings := shown.get("warnings"):
        parts.append("\n    ".join(["  Warnings", *warnings]) + "\n")
    return "\n".join(parts)


def _model(shown: dict[str, Any], info: dict[str, Any]) -> TableRows:
    details = shown.get("details") or {}
    family = info.get("general.architecture", details.get("family"))
    return _known(
        {
            "architecture": family,
            "parameters": details.get("parameter_size"),
            "context length": info.get(f"{family}.context_length"),
            "embedding length": info.get(f"{family}.embedding_length"),
            "quantization": details.get("quantization_level"),
            "requires": shown.get("requires"),
            "template": shown.get("template_source"),
        }
    )


def _projector(info: dict[str, Any]) -> TableRows:
    family, count = info.get("general.architecture"), info.get("general.parameter_count")
    return _known(
        {
            "architecture": family,
            "parameters": count and f"{count / 1e6:.2f}M",
            "embedding length": info.get(f"{family}.vision.embedding_length"),
            "dimensions": info.get(f"{family}.vision.projection_dim"),
        }
    )


def _known(facts: dict[str, object]) -> TableRows:
    return [[name, str(value)] for name, value in facts.items() if value]


def _opening(text: str) -> TableRows:
    lines = [[line.strip()] for line in text.splitlines() if line.strip()]
    return lines if len(lines) <= _LINES_SHOWN else [*lines[:_LINES_SHOWN], ["..."]]


def _brief(value: object) -> str:
    """A value of the GGUF's header on one line, with only the start of an array."""
    if not isinstance(value, list):
        return " ".join(value.splitlines()) if isinstance(value, str) else str(value).lower()
    items = [_brief(item) for item in value[:_ARRAY_WIDTH]]
    ends = itertools.accumulate(len(item) + 2 for item in items)
    items = items[: max(1, sum(end - 1 <= _ARRAY_WIDTH for end in ends))]
    more = [f"...+{len(value) - len(items)} more"] if len(items) < len(value) else []
    return f"[{' '.join(items + more)}]"
