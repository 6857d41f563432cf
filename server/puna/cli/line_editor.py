"""Reads what the user types in the chat. It shares Ollama's history, and Ctrl-G opens an editor."""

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
from prompt_toolkit.key_binding import KeyBindings

from puna.cli.terminal import print_stderr, warn
from puna.config import is_off
from puna.errors import PunaError
from puna.util.disk import locked_file
from puna.util.text import decode_text, with_plain_newlines

_LINES_KEPT = 100
_EDITOR_VARIABLES = ("OLLAMA_EDITOR", "VISUAL", "EDITOR")
_QUOTES = '"""'


class SharedHistory(History):
    """While `is_saved` is off, the arrow keys still recall new lines, but they are not written."""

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
            return []  # `save` reports the error later, when the prompt is off the screen.

    def store_string(self, string: str) -> None:
        if self.is_saved:
            self._unsaved += _entries(string)

    def save(self) -> None:
        lines, self._unsaved = self._unsaved, []
        if not lines:
            return
        try:
            # The file is read again, because another chat may have added to it.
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
            return  # A link to /dev/null is a common way to keep no history.
        path.parent.mkdir(parents=True, exist_ok=True)
        with locked_file(path.parent, ".history-{}", mode=0o600) as (temporary, file):
            file.write("".join(f"{line}\n" for line in lines).encode(errors="replace"))
            file.flush()
            temporary.replace(path)


def _entries(text: str) -> list[str]:
    return [line.strip() for line in text.split("\n") if line.strip()]


class _EditorWanted(Exception):  # noqa: N818 (it is not an error)
    """Ends the prompt when the user presses Ctrl-G."""


class LineEditor:
    """Raises EOFError at Ctrl-D, and KeyboardInterrupt at Ctrl-C."""

    def __init__(self) -> None:
        self.history = SharedHistory()
        keys = KeyBindings()
        keys.add("c-g")(lambda event: event.app.exit(exception=_EditorWanted()))
        self._prompt: PromptSession[str] = PromptSession(
            history=self.history, key_bindings=keys, enable_suspend=True
        )

    @property
    def typed(self) -> str:
        """The text that was on the line when the last prompt ended."""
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

    def _read(self, prompt: str, hint: str) -> str:
        def placeholder() -> FormattedText:
            """Clears the hint at the end, or it would stay on the screen as if typed."""
            return FormattedText([("fg:ansibrightblack", "" if self._prompt.app.is_done else hint)])

        draft = ""
        while True:
            try:
                line = self._prompt.prompt(
                    prompt, default=draft, placeholder=placeholder, prompt_continuation="... "
                )
            except _EditorWanted:
                draft = self.typed
                try:
                    draft = _run_editor(draft)
                except (PunaError, OSError) as error:
                    print_stderr(f"Error: {error}")
            else:
                self.history.save()
                return line


def _run_editor(text: str) -> str:
    command = _editor_command()
    with tempfile.TemporaryDirectory(prefix="puna-") as folder:
        path = Path(folder, "message.txt")
        path.write_text(text, "utf-8", errors="replace")
        if code := subprocess.run([*command, path], check=False).returncode:
            raise PunaError(f"the editor {command[0]!r} exited with {code}")
        text = decode_text(path.read_bytes(), "the message", warn=warn)
    return with_plain_newlines(text).rstrip("\n")


def _editor_command() -> list[str]:
    settings = (os.environ.get(name, "").strip() for name in _EDITOR_VARIABLES)
    setting = next(filter(None, settings), "vi")
    try:
        command = [setting] if shutil.which(setting) else shlex.split(setting)
    except ValueError:  # A quote is not closed.
        command = [setting]
    if not shutil.which(command[0]):
        raise PunaError(f"the editor {command[0]!r} was not found; name one in OLLAMA_EDITOR")
    return command
