"""`puna list`, `ps`, `stop`, `rm`, `show` and `cache list`."""

import itertools
import sys
import time
from datetime import datetime

from puna.cli import formats
from puna.cli.client import ApiClient, JsonReply
from puna.cli.terminal import print_warnings, printable, warn
from puna.errors import NotFoundError, PunaError

TableRows = list[list[str]]

_LINES_SHOWN = 2
_ARRAY_WIDTH = 10


def print_stored(client: ApiClient, prefix: str) -> None:
    rows = [
        [*_first_cells(model), formats.relative_time(_seconds_until(model["modified_at"]))]
        for model in _fetch_models(client, "/api/tags", prefix)
    ]
    _print_table(["NAME", "ID", "SIZE", "MODIFIED"], rows)


def print_loaded(client: ApiClient, prefix: str) -> None:
    models = _fetch_models(client, "/api/ps", prefix)
    header = ["NAME", "ID", "SIZE", "PROCESSOR", "CONTEXT", "UNTIL"]
    rows = [
        [*_first_cells(each), processor(each), str(each.get("context_length", 0)), _until(each)]
        for each in models
    ]
    # The table stays Ollama's unless there is more to say than "100% CPU".
    if any(placements := [describe_placement(each) for each in models]):
        header.append("PLACEMENT")
        rows = [[*row, placement] for row, placement in zip(rows, placements, strict=True)]
    _print_table(header, rows)


def print_prompts(client: ApiClient) -> None:
    cache = client.get("/api/cache")
    rows = [["ID", "MODEL", "TOKENS", "SIZE", "USED", "PINNED"]]
    for prompt in cache["prompts"]:
        age = abs(_seconds_until(prompt["used_at"]))
        size, used = formats.size(prompt["size"]), formats.relative_time(-age)
        pinned = "yes" if prompt["pinned"] else "no"
        rows.append([prompt["id"], prompt["model"], str(prompt["tokens"]), size, used, pinned])
    print(printable(formats.table(rows)), end="")
    print(f"{formats.size(cache['size'])} of {formats.size(cache['limit'])} in use")


def stop_model(client: ApiClient, model: str) -> None:
    try:
        client.call("/api/generate", model=model, keep_alive=0, stream=False)
    except NotFoundError:
        raise NotFoundError(f'couldn\'t find model "{model}" to stop') from None


def remove_model(client: ApiClient, model: str) -> None:
    try:
        stop_model(client, model)
    except NotFoundError:
        pass  # The delete will report this.
    except PunaError as error:  # A damaged model may fail to stop, but must still be removable.
        warn(f"could not stop '{model}': {error}")
    client.delete("/api/delete", model=model)
    print(printable(f"deleted '{model}'"))


def print_field(show_info: JsonReply, field: str) -> None:
    text = show_info.get(field) or ""
    # These two go to a file byte for byte, because an added newline would change the prompt.
    is_exact = field in ("system", "template") and not sys.stdout.isatty()
    print(printable(text), end="" if is_exact else "\n")


def summary(show_info: JsonReply, *, is_verbose: bool = False) -> str:
    info = show_info.get("model_info") or {}
    parameters = (show_info.get("parameters") or "").splitlines()
    sections = {
        "Model": _model_rows(show_info, info),
        "Capabilities": [[name] for name in show_info.get("capabilities") or []],
        "Projector": _projector_rows(show_info.get("projector_info") or {}),
        "Draft": _draft_rows(show_info.get("draft") or {}),
        "Parameters": [[*line.split(None, 1), ""][:2] for line in parameters if line.strip()],
        "Metadata": [[key, _brief(info[key])] for key in sorted(info) if is_verbose],
        "Tensors": [
            [tensor["name"], tensor["type"], f"[{' '.join(map(str, tensor['shape']))}]"]
            for tensor in show_info.get("tensors") or []
            if is_verbose
        ],
        "System": _first_lines(show_info.get("system") or ""),
        "License": _first_lines(show_info.get("license") or ""),
    }
    parts = [
        f"  {title}\n{formats.table([['', *row] for row in rows])}"
        for title, rows in sections.items()
        if rows
    ]
    if warnings := show_info.get("warnings"):
        parts.append("\n    ".join(["  Warnings", *warnings]) + "\n")
    return "\n".join(parts)


def _fetch_models(client: ApiClient, path: str, prefix: str) -> list[JsonReply]:
    reply = client.get(path)
    print_warnings(reply)
    models = reply.get("models") or []
    return [model for model in models if model["name"].lower().startswith(prefix.lower())]


def _print_table(header: list[str], rows: list[list[str]]) -> None:
    first, _, rest = formats.table([header, *rows]).partition("\n")
    print(printable(f"{first[:-3]}\n{rest}"), end="")  # Ollama's header ends in a single space.


def _first_cells(model: JsonReply) -> list[str]:
    return [model["name"], model["digest"][:12], formats.size(model["size"])]


def _seconds_until(moment: str) -> float:
    return datetime.fromisoformat(moment).timestamp() - time.time()


def _until(model: JsonReply) -> str:
    seconds = _seconds_until(model["expires_at"])
    return formats.relative_time(seconds) if seconds > 0 else "Stopping..."


def describe_placement(model: JsonReply) -> str:
    if not (placement := model.get("placement")):
        return ""
    layers = placement["layers"]
    parts = [f"{gpu['layers']}/{layers} layers on {gpu['name']}" for gpu in placement["gpus"]]
    if placement["paged"] or (parts and placement["cpu_experts_size"]):
        where = "paged from disk" if placement["paged"] else "in RAM"
        parts.append(f"{formats.size(placement['cpu_experts_size'])} of experts {where}")
    return ", ".join(parts)


def processor(model: JsonReply) -> str:
    total, on_gpu = model["size"], model.get("size_vram", 0)
    if on_gpu in (0, total):
        return "100% GPU" if on_gpu else "100% CPU"
    if on_gpu > total:
        return "Unknown"
    cpu_percent = int((total - on_gpu) / total * 100 + 0.5)
    return f"{cpu_percent}%/{100 - cpu_percent}% CPU/GPU"


def _model_rows(show_info: JsonReply, info: JsonReply) -> TableRows:
    details = show_info.get("details") or {}
    family = info.get("general.architecture", details.get("family"))
    facts = {
        "architecture": family,
        "parameters": details.get("parameter_size"),
        "context length": info.get(f"{family}.context_length"),
        "embedding length": info.get(f"{family}.embedding_length"),
        "quantization": details.get("quantization_level"),
        "requires": show_info.get("requires"),
        "template": show_info.get("template_source"),
    }
    return _rows_with_values(facts)


def _projector_rows(info: JsonReply) -> TableRows:
    family, count = info.get("general.architecture"), info.get("general.parameter_count")
    facts = {
        "architecture": family,
        "parameters": count and f"{count / 1e6:.2f}M",
        "embedding length": info.get(f"{family}.vision.embedding_length"),
        "dimensions": info.get(f"{family}.vision.projection_dim"),
    }
    return _rows_with_values(facts)


def _draft_rows(draft: JsonReply) -> TableRows:
    facts = {
        "kind": {"mtp": "MTP heads"}.get(draft.get("kind", ""), draft.get("kind")),
        "architecture": draft.get("architecture"),
        "parameters": draft.get("parameter_size"),
        "quantization": draft.get("quantization_level"),
    }
    return _rows_with_values(facts)


def _rows_with_values(facts: dict[str, object]) -> TableRows:
    return [[name, str(value)] for name, value in facts.items() if value]


def _first_lines(text: str) -> TableRows:
    lines = [[line.strip()] for line in text.splitlines() if line.strip()]
    return lines if len(lines) <= _LINES_SHOWN else [*lines[:_LINES_SHOWN], ["..."]]


def _brief(value: object) -> str:
    """Formats a GGUF metadata value on one line, showing only the start of an array."""
    if not isinstance(value, list):
        return " ".join(value.splitlines()) if isinstance(value, str) else str(value).lower()
    items = [_brief(item) for item in value[:_ARRAY_WIDTH]]
    ends = itertools.accumulate(len(item) + 2 for item in items)
    items = items[: max(1, sum(end - 1 <= _ARRAY_WIDTH for end in ends))]
    more = [f"...+{len(value) - len(items)} more"] if len(items) < len(value) else []
    return f"[{' '.join(items + more)}]"
