"""Reads what the user types: a line, a paste, or the lines between two triple quotes."""

from prompt_toolkit import PromptSession
from prompt_toolkit.formatted_text import FormattedText
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from puna.cli.interactive.editor import edited
from puna.cli.interactive.history import SharedHistory
from puna.cli.terminal import tell
from puna.errors import PunaError

_QUOTES = '"""'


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
