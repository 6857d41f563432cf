"""Follows a long job, such as a pull or a measurement, on stderr: with bars on a terminal, and with
lines in a log.
"""

import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import Self

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, ProgressColumn, Task, TaskID, TextColumn
from rich.spinner import Spinner
from rich.table import Column
from rich.text import Text

from puna.cli import formats
from puna.cli.client import ApiClient, JsonReply
from puna.cli.terminal import printable, tell
from puna.store.names import DEFAULT_HOST, DEFAULT_TAG, ModelName

_WARNING = "warning: "

_SECONDS_BETWEEN_LINES = 5


def stderr_console() -> Console:
    return Console(stderr=True, force_terminal=sys.stderr.isatty(), markup=False, emoji=False)


@contextmanager
def spinner() -> Iterator[None]:
    console = stderr_console()
    if not console.is_interactive:
        yield
        return
    with console.status("", spinner_style="none"):
        yield


class _Amounts(ProgressColumn):
    def __init__(self, amount: Callable[[int], str]) -> None:
        super().__init__(Column(width=33, no_wrap=True))
        self._amount = amount

    def render(self, task: Task) -> Text:
        total = self._amount(int(task.total or 0))
        if task.finished:
            return Text(total)
        text = f"{self._amount(int(task.completed))}/{total}"
        if task.speed and task.time_remaining:
            left = formats.duration(int(task.time_remaining) * 10**9)
            text += f"  {self._amount(int(task.speed))}/s  {left}"
        return Text(text)


class _Bars(Progress):
    def __init__(self, amount: Callable[[int], str]) -> None:
        self._spinner = Spinner("dots")
        super().__init__(
            TextColumn("{task.description}", markup=False),
            TextColumn("{task.percentage:3.0f}%"),
            BarColumn(None, table_column=Column(ratio=1)),
            _Amounts(amount),
            console=stderr_console(),
            expand=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def get_renderables(self) -> Iterable[RenderableType]:
        tasks = self.tasks
        is_running = bool(tasks) and self.live.is_started
        if is_running:  # only what is on the screen can be redrawn
            tasks = tasks[-max(1, self.console.height // 2) :]
        for task in tasks:
            if task.total:
                yield self.make_tasks_table([task])
            elif task is tasks[-1] and is_running:
                self._spinner.text = Text(task.description)
                yield self._spinner
            else:
                yield Text(task.description)


class Steps:
    """Without `is_logged`, what is not a terminal gets only the warnings."""

    def __init__(
        self, *, is_logged: bool = True, amount: Callable[[int], str] = formats.size
    ) -> None:
        self._bars = _Bars(amount)
        self._is_live = self._bars.console.is_interactive
        self._is_logged = is_logged and not self._is_live
        self._tasks: dict[tuple[str, str], TaskID] = {}

    def __enter__(self) -> Self:
        if self._is_live:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_live:
            self._bars.stop()

    def show(self, status: str, *, digest: str = "", total: int = 0, completed: int = 0) -> None:
        if (status, digest) not in self._tasks:
            text = printable(status, sys.stderr)
            self._tasks[status, digest] = self._bars.add_task(text, total=None, completed=completed)
            if self._is_logged:
                tell(f"{status}: {formats.size(total)}" if total else status)
        self._bars.update(self._tasks[status, digest], total=total or None, completed=completed)

    def follow(self, lines: Generator[JsonReply], *, shows_success: bool = True) -> JsonReply:
        """Gives the last line."""
        with closing(lines):
            for line in lines:
                status = line.get("status", "")
                for warning in line.get("warnings") or []:
                    self._warn(warning)
                if status.lower().startswith(_WARNING):
                    self._warn(status[len(_WARNING) :])
                elif status != "success" or shows_success:
                    counts = {key: line.get(key) or 0 for key in ("total", "completed")}
                    self.show(status, digest=line.get("digest") or "", **counts)
        return line

    def _warn(self, text: str) -> None:
        """Through the console, which keeps it above the bars."""
        self._bars.console.out(printable(f"Warning: {text}", sys.stderr), highlight=False)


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


def pull_model(client: ApiClient, model: str, *, insecure: bool) -> None:
    with Steps() as steps:
        steps.follow(client.stream("/api/pull", model=model, insecure=insecure))


def push_model(client: ApiClient, model: str, *, insecure: bool) -> None:
    name = ModelName.parse(model)
    with Steps() as steps:
        steps.follow(client.stream("/api/push", model=model, insecure=insecure))
    place = str(name)
    if name.host.lower() == DEFAULT_HOST:
        place = f"https://ollama.com/{place.removesuffix(f':{DEFAULT_TAG}')}"
    print(f"\nYou can find your model at:\n\n\t{place}")
