"""Reads what the user types, with the history that Ollama keeps, and their own editor on Ctrl-G."""

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.formatted_text import FormattedText
from prompt_toolkit.history import History
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from puna.cli.terminal import tell, warn
from puna.config import is_off
from puna.errors import PunaError

_LINES_KEPT = 100

_VARIABLES = ("OLLAMA_EDITOR", "VISUAL", "EDITOR")

_QUOTES = '"""'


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


def edited(text: str) -> str:
    command = _command()
    with tempfile.TemporaryDirectory(prefix="puna-") as folder:
        path = Path(folder, "message.txt")
        path.write_text(text, "utf-8", errors="replace")
        if code := subprocess.run([*command, path], check=False).returncode:
            raise PunaError(f"the editor {command[0]!r} exited with {code}")
        return path.read_text("utf-8-sig", errors="replace").rstrip("\n")


def _command() -> list[str]:
    setting = next(filter(None, (os.environ.get(name, "").strip() for name in _VARIABLES)), "vi")
    try:
        command = [setting] if shutil.which(setting) else shlex.split(setting)
    except ValueError:  # a quote that is not closed
        command = [setting]
    if not shutil.which(command[0]):
        raise PunaError(f"the editor {command[0]!r} was not found; name one in OLLAMA_EDITOR")
    return command


class _EditorWanted(Exception):  # noqa: N818 (it is no error)
    pass


class LineEditor:
    """Raises EOFError at Ctrl-D, and KeyboardInterrupt at Ctrl-C."""

    def __init__(self) -> None:
        self.history = SharedHistory()
        keys = KeyBindings()
        keys.add("c-g")(_ask_for_editor)
        self._prompt: PromptSession[str] = PromptSession(
            history=self.history, key_bindings=keys, enable_suspend=True
        )

    @property
    def typed(self) -> str:
        """What was on the line when it was left."""
        return self._prompt.default_buffer.text

    def line(self) -> str:
        return self._read(">>> ", "Send a message (/? for help)")

    def unquoted(self, text: str) -> str:
        """If `text` opens triple quotes, reads on until a line closes them."""
        if not text.startswith(_QUOTES):
            return text
        lines = [text.removeprefix(_QUOTES)]
        while not lines[-1].rstrip().endswith(_QUOTES):
            lines.append(self._read("... ", f"Close with {_QUOTES} to send"))
        return "\n".join(lines).rstrip().removesuffix(_QUOTES)

    def _read(self, sign: str, hint: str) -> str:
        def placeholder() -> FormattedText:
            """It must not stay on the screen as if it had been typed."""
            return FormattedText([("fg:ansibrightblack", "" if self._prompt.app.is_done else hint)])

        draft = ""
        while True:
            try:
                line = self._prompt.prompt(
                    sign, default=draft, placeholder=placeholder, prompt_continuation="... "
                )
            except _EditorWanted:
                draft = _after_editing(self.typed)
            else:
                self.history.save()
                return line


def _ask_for_editor(event: KeyPressEvent) -> None:
    event.app.exit(exception=_EditorWanted())


def _after_editing(text: str) -> str:
    try:
        return edited(text)
    except (PunaError, OSError) as error:
        tell(f"Error: {error}")
        return text
