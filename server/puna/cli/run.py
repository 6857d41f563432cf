"""`puna run`."""

import contextlib
import json
import sys

from puna.cli.client import ApiClient, connect
from puna.cli.input_files import named_files, read_text
from puna.cli.progress import pull_model
from puna.cli.session import Preferences, Session
from puna.cli.terminal import printable, tell_warnings, warn
from puna.errors import NotFoundError, PunaError


def run_model(model: str, words: list[str], preferences: Preferences, *, insecure: bool) -> None:
    is_typed = sys.stdin is not None and sys.stdin.isatty()
    piped = "" if is_typed or sys.stdin is None else read_text(sys.stdin.buffer, "the piped input")
    prompt = " ".join([piped, *words] if piped else words)
    with connect() as client:
        session = _open(client, model, preferences, insecure=insecure)
        if session.can("embedding"):
            _print_embedding(session, prompt)
        elif session.can("rerank"):
            _print_ranking(session, " ".join(words), piped)
        elif prompt:
            for path in () if session.takes_files else named_files(" ".join(words)).values():
                warn(f"{path} was not attached, as {model} reads only text")
            with contextlib.suppress(KeyboardInterrupt):  # it ends the reply, and is no fault
                session.generate(prompt)
        else:
            session.load()
            if is_typed and sys.stdout.isatty() and not words:
                from puna.cli.repl import converse

                converse(session)


def _open(client: ApiClient, model: str, preferences: Preferences, *, insecure: bool) -> Session:
    with contextlib.suppress(NotFoundError):
        return Session(client, model, preferences)
    pull_model(client, model, insecure=insecure)
    return Session(client, model, preferences)


def _print_embedding(session: Session, text: str) -> None:
    if not text:
        raise PunaError(f'an embedding model needs a text, as in: puna run {session.model} "Hello"')
    reply = session.embed(text)
    print(json.dumps(reply["embeddings"][0], separators=(",", ":")))
    tell_warnings(reply)


def _print_ranking(session: Session, query: str, piped: str) -> None:
    """Each piped line is a document."""
    documents = [line.rstrip("\r") for line in piped.split("\n") if line.strip()]
    if not (query and documents):
        raise PunaError(
            "a reranker needs a query, and documents to rank, one a line, as in: "
            f'puna run {session.model} "a query" < documents.txt'
        )
    reply = session.client.call(
        "/api/rerank",
        model=session.model,
        query=query,
        documents=documents,
        keep_alive=session.preferences.keep_alive,
        truncate=session.preferences.truncate,
    )
    for result in reply["results"]:
        print(f"{result['relevance_score']:.4f}\t{printable(documents[result['index']])}")
    tell_warnings(reply)
