"""Shows a transfer's or a create's progress on stderr: bars on a terminal, otherwise lines."""

import sys
from collections.abc import Callable, Generator, Iterable
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Self

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, ProgressColumn, Task, TaskID, TextColumn
from rich.spinner import Spinner
from rich.table import Column
from rich.text import Text

from puna.cli import formats
from puna.cli.client import ApiClient, JsonReply
from puna.cli.terminal import print_stderr, printable
from puna.store.names import DEFAULT_HOST, DEFAULT_TAG, ModelName

_WARNING = "warning: "


def stderr_console() -> Console:
    return Console(stderr=True, force_terminal=sys.stderr.isatty(), markup=False, emoji=False)


def spinner() -> AbstractContextManager[object]:
    console = stderr_console()
    return console.status("", spinner_style="none") if console.is_interactive else nullcontext()


class _AmountColumn(ProgressColumn):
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


class _StepBars(Progress):
    def __init__(self, amount: Callable[[int], str]) -> None:
        self._spinner = Spinner("dots")
        super().__init__(
            TextColumn("{task.description}", markup=False),
            TextColumn("{task.percentage:3.0f}%"),
            BarColumn(None, table_column=Column(ratio=1)),
            _AmountColumn(amount),
            console=stderr_console(),
            expand=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def get_renderables(self) -> Iterable[RenderableType]:
        tasks = self.tasks
        is_running = bool(tasks) and self.live.is_started
        if is_running:  # Only the lines that are still on the screen can be redrawn.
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
    """Shows a job's statuses. Unless `is_logged`, a file or a pipe gets only the warnings."""

    def __init__(
        self, *, is_logged: bool = True, amount: Callable[[int], str] = formats.size
    ) -> None:
        self._bars = _StepBars(amount)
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
                print_stderr(f"{status}: {formats.size(total)}" if total else status)
        self._bars.update(self._tasks[status, digest], total=total or None, completed=completed)

    def follow(self, lines: Generator[JsonReply], *, shows_success: bool = True) -> JsonReply:
        """Shows a streamed reply's progress, and returns its last line."""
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
        """Prints through the console, which keeps the warning above the bars."""
        self._bars.console.out(printable(f"Warning: {text}", sys.stderr), highlight=False)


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
