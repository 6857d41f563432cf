"""`puna run`: generates, embeds or ranks, or opens the chat if there is no prompt."""

import contextlib
import json
import sys

from puna.cli.client import ApiClient, connect
from puna.cli.input_files import named_files, read_text
from puna.cli.progress import pull_model
from puna.cli.session import Preferences, Session
from puna.cli.terminal import print_warnings, printable, warn
from puna.errors import NotFoundError, PunaError
from puna.util.text import with_plain_newlines


def run_model(model: str, words: list[str], preferences: Preferences, *, insecure: bool) -> None:
    is_terminal = sys.stdin is not None and sys.stdin.isatty()
    piped = (
        "" if is_terminal or sys.stdin is None else read_text(sys.stdin.buffer, "the piped input")
    )
    piped = with_plain_newlines(piped)
    prompt = " ".join([piped, *words] if piped else words)
    with connect() as client:
        session = _open_session(client, model, preferences, insecure=insecure)
        if session.can("embedding"):
            _print_embedding(session, prompt)
        elif session.can("rerank"):
            _print_ranking(session, " ".join(words), piped)
        elif prompt:
            for path in () if session.takes_files else named_files(" ".join(words)).values():
                warn(f"{path} was not attached, as {model} reads only text")
            with contextlib.suppress(KeyboardInterrupt):  # Ctrl-C only ends the reply.
                session.generate(prompt)
        else:
            session.load()
            if is_terminal and sys.stdout.isatty() and not words:
                from puna.cli.repl import converse

                converse(session)


def _open_session(
    client: ApiClient, model: str, preferences: Preferences, *, insecure: bool
) -> Session:
    with contextlib.suppress(NotFoundError):
        return Session(client, model, preferences)
    pull_model(client, model, insecure=insecure)
    return Session(client, model, preferences)


def _print_embedding(session: Session, text: str) -> None:
    if not text:
        raise PunaError(f'an embedding model needs a text, as in: puna run {session.model} "Hello"')
    reply = session.encode("/api/embed", input=text, dimensions=session.preferences.dimensions)
    print(json.dumps(reply["embeddings"][0], separators=(",", ":")))
    print_warnings(reply)


def _print_ranking(session: Session, query: str, piped: str) -> None:
    """Each piped line is a document."""
    documents = [line for line in piped.split("\n") if line.strip()]
    if not (query and documents):
        raise PunaError(
            "a reranker needs a query, and documents to rank, one a line, as in: "
            f'puna run {session.model} "a query" < documents.txt'
        )
    reply = session.encode("/api/rerank", query=query, documents=documents)
    for result in reply["results"]:
        print(f"{result['relevance_score']:.4f}\t{printable(documents[result['index']])}")
    print_warnings(reply)
