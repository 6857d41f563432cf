"""Writes text safely to a terminal or a pipe."""

import io
import re
import sys
from collections.abc import Mapping
from typing import Any, TextIO

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def use_utf8() -> None:
    """A pipe gets UTF-8 in any locale; a terminal gets `?` for what its encoding lacks."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")


def printable(text: str, stream: TextIO | None = None) -> str:
    """Escapes control characters for a terminal, which would obey them, but not for a pipe."""
    if not (stream or sys.stdout).isatty():
        return text
    return _CONTROLS.sub(lambda control: f"\\x{ord(control[0]):02x}", text.replace("\r\n", "\n"))


def print_stderr(text: str) -> None:
    """Flushes stdout first, so that the two streams stay in order."""
    sys.stdout.flush()
    print(printable(text, sys.stderr), file=sys.stderr)


def warn(text: str) -> None:
    print_stderr(f"Warning: {text}")


def print_warnings(reply: Mapping[str, Any]) -> None:
    for warning in reply.get("warnings") or []:
        warn(warning)
