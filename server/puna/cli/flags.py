"""Flags as Ollama spells them, and their values."""

import json
from typing import Any

from puna.errors import PunaError
from puna.util.durations import parse_duration

_BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}
_THINK_LEVELS = ("low", "medium", "high", "max")
# What typer needs for `--switch=false`.
_SWITCHED_OFF: dict[str, list[str]] = {
    "--hidethinking": [],
    "--insecure": [],
    "--license": [],
    "--modelfile": [],
    "--nowordwrap": [],
    "--parameters": [],
    "--system": [],
    "--template": [],
    "--truncate": ["--no-truncate"],
    "--verbose": [],
}


def respelled(arguments: list[str]) -> list[str]:
    """What typer lacks: `help COMMAND`, a switch with a value, and `--think` without one."""
    if arguments[:1] == ["help"]:
        return [*arguments[1:], "--help"]
    end = arguments.index("--") if "--" in arguments else len(arguments)
    return [word for each in arguments[:end] for word in _respelled(each)] + arguments[end:]


def _respelled(argument: str) -> list[str]:
    flag, _, value = argument.partition("=")
    if flag in _SWITCHED_OFF and value.lower() in _BOOLEANS:
        return [flag] if _BOOLEANS[value.lower()] else _SWITCHED_OFF[flag]
    return ["--think=true" if argument == "--think" else argument]


def read_think(text: str) -> bool | str:
    word = text.lower() or "true"
    if word not in (*_BOOLEANS, *_THINK_LEVELS):
        raise PunaError(f"think must be true, false, {', '.join(_THINK_LEVELS)}, not {text!r}")
    return _BOOLEANS.get(word, word)


def read_format(text: str) -> str | dict[str, Any] | None:
    if text.lower() in ("", "json", '"json"'):
        return "json" if text else None
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError):
        schema = None
    if not isinstance(schema, dict):
        raise PunaError(f"format must be json or a JSON Schema, not {text[:100]!r}")
    return schema


def read_keep_alive(text: str) -> float | None:
    """Seconds, or -1 for ever."""
    if not text:
        return None
    try:
        seconds = parse_duration(text)
    except ValueError as wanted:
        raise PunaError(f"--keepalive {wanted}, not {text!r}") from None
    return -1 if seconds == float("inf") else seconds
