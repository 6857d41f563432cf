"""Accepts flags as Ollama spells them, and parses their values."""

import json
from typing import Any

from puna.errors import PunaError
from puna.messages.conversation import THINK_LEVELS
from puna.util.durations import parse_duration

_BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}
_RUN_SWITCHES = ("--hidethinking", "--insecure", "--nowordwrap", "--truncate", "--verbose")
_SHOW_SWITCHES = ("--license", "--modelfile", "--parameters", "--system", "--template")


def rewrite_arguments(arguments: list[str]) -> list[str]:
    """Rewrites what typer cannot parse: `help COMMAND`, `--switch=false` and a bare `--think`."""
    if arguments[:1] == ["help"]:
        return [*arguments[1:], "--help"]
    end = arguments.index("--") if "--" in arguments else len(arguments)
    return [word for given in arguments[:end] for word in _rewrite(given)] + arguments[end:]


def _rewrite(argument: str) -> list[str]:
    flag, _, value = argument.partition("=")
    if flag in _RUN_SWITCHES + _SHOW_SWITCHES and value.lower() in _BOOLEANS:
        if _BOOLEANS[value.lower()]:
            return [flag]
        return ["--no-truncate"] if flag == "--truncate" else []  # The others are off by default.
    return ["--think=true" if argument == "--think" else argument]


def read_think(text: str) -> bool | str:
    word = text.lower() or "true"
    if word not in (*_BOOLEANS, *THINK_LEVELS):
        raise PunaError(f"think must be true, false, {', '.join(THINK_LEVELS)}, not {text!r}")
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
    """Returns seconds, or -1 for ever."""
    if not text:
        return None
    try:
        seconds = parse_duration(text)
    except ValueError as error:
        raise PunaError(f"--keepalive {error}, not {text!r}") from None
    return -1 if seconds == float("inf") else seconds
