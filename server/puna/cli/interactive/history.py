"""What was typed before, in the file that Ollama keeps: one line an entry, the oldest first."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from prompt_toolkit.history import History

from puna.cli.terminal import warn
from puna.config import is_off

_LINES_KEPT = 100


class SharedHistory(History):
    """While `is_saved` is off, the arrow keys still recall a line but no file gets it."""

    def __init__(self) -> None:
        super().__init__()
        self._path = Path("~/.ollama/history").expanduser()
        switch = os.environ.get("OLLAMA_NOHISTORY", "").strip().strip("\"' ")
        self.is_saved = not switch or is_off(switch)  # As in Ollama, any other text is on.
        self._unsaved: list[str] = []

    def load_history_strings(self) -> Iterable[str]:
        try:
            return reversed(self._read())
        except OSError:
            return []  # `save` names the fault, once the prompt is off the screen

    def store_string(self, string: str) -> None:
        if self.is_saved:
            self._unsaved += _entries(string)

    def save(self) -> None:
        lines, self._unsaved = self._unsaved, []
        if not lines:
            return
        try:
            # Read again, as another chat may have added to it.
            self._write([*self._read(), *lines][-_LINES_KEPT:])
        except OSError as error:
            self.is_saved = False
            warn(f"history is off, as {self._path} cannot be written: {error.strerror}")

    def _read(self) -> list[str]:
        try:
            return _entries(self._path.read_text("utf-8", errors="replace"))
        except FileNotFoundError:
            return []

    def _write(self, lines: list[str]) -> None:
        path = self._path.resolve()
        if path.exists() and not path.is_file():
            return  # a link to /dev/null is a common way to keep no history
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".history-")  # mode 0600
        try:
            with os.fdopen(descriptor, "w", encoding="utf-8", errors="replace") as file:
                file.writelines(f"{line}\n" for line in lines)
            Path(draft).replace(path)
        finally:
            Path(draft).unlink(missing_ok=True)


def _entries(text: str) -> list[str]:
    return [line.strip() for line in text.split("\n") if line.strip()]
