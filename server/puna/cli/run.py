"""`puna run`."""

import contextlib
import json
import sys

from puna.cli.client import Client, connect
from puna.cli.session import Preferences, Session
from puna.cli.terminal import tell_warnings, warn
from puna.cli.transfers import pull_model
from puna.errors import NotFoundError, PunaError
from puna.store.modelfile.contents import with_plain_newlines

_LARGEST_INPUT = 64 * 2**20  # the most that the server takes


def run_model(model: str, words: list[str], preferences: Preferences, *, insecure: bool) -> None:
    is_typed = sys.stdin is not None and sys.stdin.isatty()
    piped = "" if is_typed or sys.stdin is None else _piped_text()
    prompt = " ".join([piped, *words] if piped else words)
    with connect() as client:
        session = _open(client, model, preferences, insecure=insecure)
        if session.can("embedding"):
            _print_embedding(session, prompt)
        elif prompt:
            with contextlib.suppress(KeyboardInterrupt):  # it ends the reply, and is no fault
                session.generate(prompt)
        else:
            session.load()
            if is_typed and sys.stdout.isatty() and not words:
                from puna.cli.interactive.loop import converse

                converse(session)


def _open(client: Client, model: str, preferences: Preferences, *, insecure: bool) -> Session:
    with contextlib.suppress(NotFoundError):
        return Session(client, model, preferences)
    pull_model(client, model, insecure=insecure)
    return Session(client, model, preferences)


def _piped_text() -> str:
    data = sys.stdin.buffer.read(_LARGEST_INPUT + 1)
    if len(data) > _LARGEST_INPUT:
        raise PunaError(f"the piped input is over the limit of {_LARGEST_INPUT >> 20} MiB")
    encoding = json.detect_encoding(data)  # UTF-8, 16 or 32, with a BOM or without
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        text = data.decode(encoding, "replace")
        warn(
            f"the piped input is not valid {encoding.removesuffix('-sig').upper()} (first at byte "
            f"{error.start}); what could not be read became U+FFFD"
        )
    return with_plain_newlines(text)


def _print_embedding(session: Session, text: str) -> None:
    if not text:
        raise PunaError(f'an embedding model needs a text, as in: puna run {session.model} "Hello"')
    reply = session.embed(text)
    print(json.dumps(reply["embeddings"][0], separators=(",", ":")))
    tell_warnings(reply)
