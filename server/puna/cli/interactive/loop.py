"""Read a message, show the reply, and again. No fault ends the chat."""

from puna.cli.attachments import named_files
from puna.cli.interactive.commands import SlashCommands, first_word, print_stored_messages, unknown
from puna.cli.interactive.reader import LineEditor
from puna.cli.session import Session
from puna.cli.terminal import tell
from puna.errors import PunaError


def converse(session: Session) -> None:
    reader = LineEditor()
    commands = SlashCommands(session, reader)
    print_stored_messages(session)
    while True:
        line = None
        try:
            line = reader.line()
            word, rest = first_word(line)
            if not line.startswith("/"):
                _send(session, reader.unquoted(line))
            elif command := commands.by_name.get(word.lower()):
                command(rest)
            elif "\n" in line or (session.takes_files and named_files(line)):
                _send(session, line)  # pasted code, or a picture's path
            else:
                unknown(word)
        except KeyboardInterrupt:
            if line is not None:
                print()
            elif not reader.typed:
                print("Use Ctrl + d or /bye to exit.")
        except EOFError:
            return
        except (PunaError, OSError) as error:
            tell(f"Error: {error}")


def _send(session: Session, text: str) -> None:
    if text.strip():
        session.chat(text)
