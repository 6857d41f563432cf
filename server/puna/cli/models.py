"""`puna list`, `ps`, `stop` and `rm`."""

import time
from datetime import datetime

from puna.cli import formats
from puna.cli.client import ApiClient, JsonReply
from puna.cli.terminal import printable, tell_warnings, warn
from puna.errors import NotFoundError, PunaError


def print_stored(client: ApiClient, prefix: str) -> None:
    rows = [
        [*_identity(model), formats.relative_time(_seconds_until(model["modified_at"]))]
        for model in _models(client, "/api/tags", prefix)
    ]
    _print_table(["NAME", "ID", "SIZE", "MODIFIED"], rows)


def print_loaded(client: ApiClient, prefix: str) -> None:
    rows = [
        [*_identity(model), _processor(model), str(model.get("context_length", 0)), _until(model)]
        for model in _models(client, "/api/ps", prefix)
    ]
    _print_table(["NAME", "ID", "SIZE", "PROCESSOR", "CONTEXT", "UNTIL"], rows)


def stop_model(client: ApiClient, model: str) -> None:
    try:
        client.call("/api/generate", model=model, keep_alive=0, stream=False)
    except NotFoundError:
        raise NotFoundError(f'couldn\'t find model "{model}" to stop') from None


def remove_model(client: ApiClient, model: str) -> None:
    try:
        stop_model(client, model)
    except NotFoundError:
        pass  # the delete says so
    except PunaError as error:  # a damaged model may not stop, and is the one most worth removing
        warn(f"could not stop '{model}': {error}")
    client.delete("/api/delete", model=model)
    print(printable(f"deleted '{model}'"))


def _models(client: ApiClient, path: str, prefix: str) -> list[JsonReply]:
    reply = client.get(path)
    tell_warnings(reply)
    models = reply.get("models") or []
    return [model for model in models if model["name"].lower().startswith(prefix.lower())]


def _print_table(header: list[str], rows: list[list[str]]) -> None:
    first, _, rest = formats.table([header, *rows]).partition("\n")
    print(printable(f"{first[:-3]}\n{rest}"), end="")  # Ollama's header ends in a single space


def _identity(model: JsonReply) -> list[str]:
    return [model["name"], model["digest"][:12], formats.size(model["size"])]


def _seconds_until(moment: str) -> float:
    return datetime.fromisoformat(moment).timestamp() - time.time()


def _until(model: JsonReply) -> str:
    seconds = _seconds_until(model["expires_at"])
    return formats.relative_time(seconds) if seconds > 0 else "Stopping..."


def _processor(model: JsonReply) -> str:
    total, on_gpu = model["size"], model.get("size_vram", 0)
    if on_gpu in (0, total):
        return "100% GPU" if on_gpu else "100% CPU"
    if on_gpu > total:
        return "Unknown"
    cpu_percent = int((total - on_gpu) / total * 100 + 0.5)
    return f"{cpu_percent}%/{100 - cpu_percent}% CPU/GPU"
