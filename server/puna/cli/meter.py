"""A measurement's running estimate and ETA, on stderr: a bar on a terminal, and lines in a log."""

import sys
import time
from collections.abc import Generator
from contextlib import closing, nullcontext

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from puna.cli import formats
from puna.cli.client import JsonReply
from puna.cli.progress import stderr_console
from puna.cli.terminal import printable, tell

_SECONDS_BETWEEN_LINES = 5


class _Log:
    """A line every few seconds, and one for each model's first estimate."""

    def __init__(self) -> None:
        self._due_at = 0.0
        self._estimated: set[str] = set()

    def show(self, line: JsonReply) -> None:
        is_new = line["perplexity"] is not None and line["model"] not in self._estimated
        if is_new:
            self._estimated.add(line["model"])
        if is_new or time.monotonic() >= self._due_at:
            tell(f"{line['model']}  {_state(line)}")
            self._due_at = time.monotonic() + _SECONDS_BETWEEN_LINES


class _Bar(Progress):
    def __init__(self, console: Console) -> None:
        super().__init__(
            TextColumn("{task.description}", markup=False, table_column=Column(overflow="fold")),
            BarColumn(None, table_column=Column(ratio=1, width=10)),
            TextColumn("{task.fields[state]}", table_column=Column(no_wrap=True)),
            console=console,
            expand=True,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self.add_task("loading", total=None, state="")

    def show(self, line: JsonReply) -> None:
        self.update(
            self._task,
            description=printable(line["model"], sys.stderr),
            state=_state(line),
            completed=line["completed"],
            total=line["total"],
        )


def follow_measurement(lines: Generator[JsonReply]) -> JsonReply:
    """Gives the last line."""
    console = stderr_console()
    meter = _Bar(console) if console.is_interactive else _Log()
    with closing(lines), meter if isinstance(meter, _Bar) else nullcontext():
        for number, line in enumerate(lines):
            if line["done"]:
                continue
            if not number and line["completed"]:
                console.out(f"Resuming an interrupted run at {_percent(line)}.", highlight=False)
            meter.show(line)
    return line


def with_error(value: float | None, error: float | None) -> str:
    if value is None or error is None:
        return "not finite"
    return f"{value:.4f} ± {error:.4f}" if value < 1e6 else f"{value:.4e} ± {error:.1e}"


def _percent(line: JsonReply) -> str:
    return f"{100 * line['completed'] // line['total']}%"


def _state(line: JsonReply) -> str:
    parts = [_percent(line)]
    if line["perplexity"] is not None:
        parts.append(f"perplexity {with_error(line['perplexity'], line['standard_error'])}")
    if seconds := round(line["seconds_left"] or 0):
        parts.append(f"ETA {formats.duration(seconds * 10**9)}")
    return "  ".join(parts)
