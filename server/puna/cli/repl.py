"""The chat that `puna run` opens on a terminal, with its slash commands and their help."""

import json
import re
from collections.abc import Callable

from puna.cli.flags import read_format, read_think
from puna.cli.input_files import named_files
from puna.cli.line_editor import LineEditor
from puna.cli.models import print_stored, summary
from puna.cli.session import Session
from puna.cli.terminal import print_stderr, printable, warn
from puna.errors import NotFoundError, PunaError
from puna.options import PARAMETER_TYPES, merge_options, unknown_options
from puna.store.modelfile import READERS

_HELP = {
    "": """\
Commands:
  /set            Change a setting of this chat
  /show           Show something about the model
  /list [PREFIX]  List the stored models
  /load MODEL     Switch to a model, or to a saved chat
  /save MODEL     Save this chat and its settings as a model
  /clear          Forget the conversation
  /bye            Leave
  /? TOPIC        Help on set, parameter, show or shortcuts

A message of several lines goes between \"\"\" and \"\"\".
For a model that takes them, the path of a .jpg, .png, .webp or .wav file attaches it.
""",
    "set": """\
Commands:
  /set parameter NAME VALUE     An option; see /? parameter
  /set system TEXT              The system prompt; \"\"\" for several lines
  /set format json, noformat    Answer in JSON, or by a JSON Schema given in place of json
  /set think [LEVEL], nothink   Think first: low, medium, high or max
  /set verbose, quiet           Timings after each reply
  /set wordwrap, nowordwrap     Wrap lines between words
  /set history, nohistory       Keep what is typed in ~/.ollama/history
""",
    "parameter": """\
Any PARAMETER of a Modelfile can be set. The usual ones:
  /set parameter temperature 0.2   Lower is more predictable
  /set parameter seed 1            Makes replies repeatable
  /set parameter top_k 40          Choose among this many tokens
  /set parameter top_p 0.9         Choose within this much probability
  /set parameter num_predict 200   The most tokens in a reply
  /set parameter num_ctx 8192      The most tokens in the whole chat
  /set parameter stop END "a b"    Texts that end a reply
""",
    "show": """\
Commands:
  /show info         Architecture, size and capabilities
  /show license      The licence
  /show modelfile    The Modelfile
  /show parameters   The model's parameters, and those set here
  /show system       The system prompt in use
  /show template     The template in use
""",
    "shortcuts": """\
Keys:
  Ctrl-A, Ctrl-E   Go to the start or the end of the line
  Alt-B, Alt-F     Go back or on by a word
  Ctrl-U, Ctrl-K   Delete up to the start or the end of the line
  Ctrl-W           Delete a word
  Up, Ctrl-R       Recall or search earlier lines
  Ctrl-G           Write the message in an editor
  Ctrl-L           Clear the screen
  Ctrl-C           Stop a reply, or drop what is typed
  Ctrl-D           Leave
""",
}

# Each of these words after /set assigns a value to a field of `Preferences`.
_MODES = {
    "verbose": ("is_verbose", True),
    "quiet": ("is_verbose", False),
    "wordwrap": ("wraps_words", True),
    "nowordwrap": ("wraps_words", False),
    "nothink": ("think", False),
}
_NOUNS = {"license": "license", "system": "system message", "template": "prompt template"}
_QUOTED_OR_BARE = re.compile(r'"([^"]+)"(?!\S)|(\S+)')


def converse(session: Session) -> None:
    editor = LineEditor()
    commands = _SlashCommands(session, editor)
    _print_stored_messages(session)
    while True:
        line = None
        try:
            line = editor.line()
            word, rest = _split_word(line)
            if not line.startswith("/"):
                _send(session, editor.unquoted(line))
            elif word.lower() in ("/bye", "/exit"):
                return
            elif command := commands.by_name.get(word.lower()):
                command(rest)
            elif "\n" in line or (session.takes_files and named_files(line)):
                _send(session, line)  # This is pasted code or an image's path, not a command.
            else:
                _print_unknown(word)
        except KeyboardInterrupt:
            if line is not None:
                print()
            elif not editor.typed:
                print("Use Ctrl + d or /bye to exit.")
        except EOFError:
            return
        except (PunaError, OSError) as error:
            print_stderr(f"Error: {error}")


class _SlashCommands:
    def __init__(self, session: Session, editor: LineEditor) -> None:
        self._session = session
        self._preferences = session.preferences
        self._editor = editor
        self.by_name: dict[str, Callable[[str], None]] = {
            "/set": self._set,
            "/show": self._show,
            "/list": lambda prefix: print_stored(session.client, prefix),
            "/load": self._load,
            "/save": self._save,
            "/clear": self._clear,
            "/help": _help,
            "/?": _help,
        }

    def _load(self, model: str) -> None:
        if len(model.split()) != 1:
            print("Usage:\n  /load <modelname>")
            return
        print(printable(f"Loading model '{model}'"))
        try:
            self._session.switch_to(model)
        except NotFoundError:
            print(printable(f"Couldn't find model '{model}'"))
        else:
            _print_stored_messages(self._session)

    def _save(self, model: str) -> None:
        if len(model.split()) != 1:
            print("Usage:\n  /save <modelname>")
            return
        self._session.save_as(model)
        print(printable(f"Created new model '{model}'"))

    def _clear(self, _: str) -> None:
        self._session.messages.clear()
        print("Cleared session context")

    def _set(self, text: str) -> None:
        word, rest = _split_word(text)
        word = word.lower()
        with_value = {
            "parameter": self._set_parameter,
            "system": self._set_system,
            "format": self._set_format,
        }
        if word in _MODES:
            setattr(self._preferences, *_MODES[word])
            print(f"Set '{word}' mode.")
        elif word in ("history", "nohistory"):
            self._editor.history.is_saved = word == "history"
        elif word == "think":
            self._set_think(rest)
        elif word == "noformat":
            self._preferences.format = None
            print("Disabled format.")
        elif word in with_value and rest:
            with_value[word](rest)
        elif word in with_value or not word:
            _help("parameter" if word == "parameter" else "set")
        else:
            _print_unknown(f"/set {word}")

    def _set_system(self, text: str) -> None:
        self._preferences.system = self._editor.unquoted(text)
        print("Set system message.")

    def _set_format(self, text: str) -> None:
        self._preferences.format = read_format(text)
        print(printable(f"Set format to '{text}' mode."))

    def _set_think(self, level: str) -> None:
        self._preferences.think = read_think(level)
        if not self._session.can("thinking"):
            warn(f"'{self._session.model}' does not support thinking")
        print(f"Set 'think' mode to '{level}'." if level else "Set 'think' mode.")

    def _set_parameter(self, text: str) -> None:
        name, typed = _split_word(text)
        name = name.lower()
        if not typed:
            _help("parameter")
            return
        if name not in PARAMETER_TYPES:
            retired = f"The option {name!r} is retired and was ignored."
            raise PunaError(next(iter(unknown_options({name: typed})), retired))
        if PARAMETER_TYPES[name] is list:
            value = [quoted or bare for quoted, bare in _QUOTED_OR_BARE.findall(typed)]
            typed = ", ".join(value)
        else:
            try:
                value = READERS[PARAMETER_TYPES[name]](typed)
            except ValueError as expected:
                raise PunaError(f"{name} must be {expected}, not {typed!r}") from None
        merge_options({}, {name: value})  # A bad value would fail every later message.
        self._preferences.options[name] = value
        print(printable(f"Set parameter '{name}' to '{typed}'"))

    def _show(self, text: str) -> None:
        topic = text.lower()
        show_info = self._session.show_info
        if self._preferences.system:
            show_info = show_info | {"system": self._preferences.system}
        if topic == "info":
            print(printable(summary(show_info)))
        elif topic == "parameters":
            self._show_parameters()
        elif topic in ("modelfile", *_NOUNS):
            missing = f"No {_NOUNS.get(topic, topic)} was specified for this model."
            print(printable(show_info.get(topic) or missing))
        elif topic:
            _print_unknown(f"/show {text}")
        else:
            _help("show")

    def _show_parameters(self) -> None:
        stored = (self._session.show_info.get("parameters") or "(none)").splitlines()
        own = [f"{key:<30} {json.dumps(value)}" for key, value in self._preferences.options.items()]
        for owner, lines in (("Model", stored), ("User", own)):
            if lines:
                print(printable("\n  ".join([f"{owner} defined parameters:", *lines])), end="\n\n")


def _split_word(text: str) -> tuple[str, str]:
    word, rest = [*text.split(None, 1), "", ""][:2]
    return word, rest.strip()


def _print_unknown(command: str) -> None:
    print(printable(f"Unknown command '{command}'. Type /? for help"))


def _print_stored_messages(session: Session) -> None:
    for message in session.stored_messages:
        if message["role"] == "user":
            print(printable(f">>> {message['content']}"))
        elif message["role"] == "assistant":
            print(printable(f"{message['content']}\n"))


def _help(topic: str) -> None:
    topic = topic.lower().removeprefix("/")
    print_stderr(_HELP.get("shortcuts" if topic == "shortcut" else topic, _HELP[""]))


def _send(session: Session, text: str) -> None:
    if text.strip():
        session.chat(text)
