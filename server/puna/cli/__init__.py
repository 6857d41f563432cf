"""The `puna` command: `serve`, and clients of a running server."""

import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from puna.config import load_settings
from puna.errors import PunaError

# Each command imports its own code: the server has no use for a client's, nor a client for its.
app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"puna version {version('puna')}")
        raise typer.Exit


@app.callback()
def _root(
    _version: Annotated[
        bool, typer.Option("--version", "-v", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """A model server that replaces Ollama without a change to any client."""


@app.command()
def serve(
    pull: Annotated[
        list[str] | None, typer.Option(help="A model to pull first, if it is not in the store.")
    ] = None,
) -> None:
    """Start the server on OLLAMA_HOST."""
    from puna.cli.serve import run_server

    run_server(load_settings(), pull or [])


@app.command()
def create(
    model: str,
    file: Annotated[Path, typer.Option("--file", "-f", help="The Modelfile.")] = Path("Modelfile"),
) -> None:
    """Create a model from a Modelfile."""
    from puna.cli.client import connect
    from puna.cli.create import create_model, read_modelfile

    modelfile = read_modelfile(file)
    with connect(load_settings()) as client:
        create_model(client, model, modelfile, file)
    print("success")


@app.command()
def show(
    model: str,
    modelfile: Annotated[bool, typer.Option("--modelfile", help="Only its Modelfile.")] = False,
    template: Annotated[bool, typer.Option("--template", help="Only the template in use.")] = False,
    system: Annotated[bool, typer.Option("--system", help="Only its system prompt.")] = False,
    parameters: Annotated[bool, typer.Option("--parameters", help="Only its parameters.")] = False,
    license_: Annotated[bool, typer.Option("--license", help="Only its licence.")] = False,
) -> None:
    """Show a model."""
    from puna.cli.client import connect
    from puna.cli.show import summary

    flags = {
        "modelfile": modelfile,
        "template": template,
        "system": system,
        "parameters": parameters,
        "license": license_,
    }
    fields = [field for field, is_wanted in flags.items() if is_wanted]
    if len(fields) > 1:
        raise PunaError(f"only one of --{' and --'.join(fields)} can be given")
    with connect(load_settings()) as client:
        shown = client.call("/api/show", model=model)
    print(shown.get(fields[0], "").removesuffix("\n") if fields else summary(shown))


@app.command()
def check(target: Annotated[str, typer.Argument(metavar="MODEL|MODELFILE")]) -> None:
    """Explain how a model is prompted and why it may misbehave. Exits with 1 on a fault."""
    from puna.cli.check import check_target
    from puna.cli.client import connect

    with connect(load_settings()) as client:
        if not check_target(client, target):
            raise typer.Exit(1)


def main() -> None:
    try:
        app()
    except (PunaError, OSError) as error:
        sys.exit(f"Error: {error}")
