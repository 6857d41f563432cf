"""The commands that run the server and its models."""

import os
from typing import Annotated

import typer

from puna.cli.commands.arguments import Insecure, Prefix, app


@app.command("start", hidden=True)
@app.command()
def serve(
    pull: Annotated[
        list[str] | None, typer.Option(help="A model to pull first, if it is not in the store.")
    ] = None,
    ray: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Run the models on the Ray cluster at host:port.")
    ] = "",
) -> None:
    """Start the server on OLLAMA_HOST. Also `start`."""
    from puna.cli.serve import run_server

    if ray:
        os.environ["PUNA_RAY_ADDRESS"] = ray
    run_server(pull or [])


@app.command()
def run(
    model: str,
    prompt: Annotated[list[str] | None, typer.Argument(help="Follows any piped input.")] = None,
    format_: Annotated[str, typer.Option("--format", help="json, or a JSON Schema.")] = "",
    think: Annotated[
        str | None,
        typer.Option(metavar="[=LEVEL]", help="true (if alone), false, low, medium, high or max."),
    ] = None,
    hidethinking: Annotated[bool, typer.Option("--hidethinking", help="Only the answer.")] = False,
    keepalive: Annotated[str, typer.Option(help="How long it stays loaded, as in 5m.")] = "",
    verbose: Annotated[bool, typer.Option("--verbose", help="Timings, on stderr.")] = False,
    nowordwrap: Annotated[bool, typer.Option("--nowordwrap", help="Do not wrap words.")] = False,
    insecure: Insecure = False,
    truncate: Annotated[
        bool | None, typer.Option(help="Embedding models: cut too long a text, or refuse it.")
    ] = None,
    dimensions: Annotated[int, typer.Option(min=0, help="Embedding models: keep this many.")] = 0,
) -> None:
    """Answer a prompt, or with none open a chat. Pulls a missing model."""
    from puna.cli.flags import read_format, read_keep_alive, read_think
    from puna.cli.run import run_model
    from puna.cli.session import Preferences

    preferences = Preferences(
        format=read_format(format_),
        think=None if think is None else read_think(think),
        keep_alive=read_keep_alive(keepalive),
        hides_thinking=hidethinking,
        is_verbose=verbose,
        wraps_words=not nowordwrap,
        truncate=truncate,
        dimensions=dimensions or None,
    )
    run_model(model, prompt or [], preferences, insecure=insecure)


@app.command()
def ps(prefix: Prefix = "") -> None:
    """List the loaded models."""
    from puna.cli.client import connect
    from puna.cli.models import print_loaded

    with connect() as client:
        print_loaded(client, prefix)


@app.command()
def stop(model: str) -> None:
    """Unload a model."""
    from puna.cli.client import connect
    from puna.cli.models import stop_model

    with connect() as client:
        stop_model(client, model)
