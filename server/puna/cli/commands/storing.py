"""The commands that fill the store and look into it."""

from pathlib import Path
from typing import Annotated

import typer

from puna.cli.commands.arguments import Insecure, Prefix, app
from puna.cli.terminal import printable
from puna.errors import PunaError


@app.command()
def pull(model: str, insecure: Insecure = False) -> None:
    """Download a model from a registry or the Hugging Face Hub."""
    from puna.cli.client import connect
    from puna.cli.transfers import pull_model

    with connect() as client:
        pull_model(client, model, insecure=insecure)


@app.command()
def push(model: str, insecure: Insecure = False) -> None:
    """Upload a model to the registry in its name."""
    from puna.cli.client import connect
    from puna.cli.transfers import push_model

    with connect() as client:
        push_model(client, model, insecure=insecure)


@app.command()
def create(
    model: str,
    file: Annotated[
        Path | None, typer.Option("--file", "-f", help="The Modelfile. [default: Modelfile]")
    ] = None,
    quantize: Annotated[str, typer.Option("--quantize", "-q", help="A type such as q4_K_M.")] = "",
) -> None:
    """Create a model from a Modelfile. With none, from the weights in this folder."""
    from puna.cli.client import connect
    from puna.cli.create import create_model, find_modelfile

    modelfile, path = find_modelfile(file)
    with connect() as client:
        create_model(client, model, modelfile, path, quantize=quantize)
    print("success")


@app.command()
def show(
    model: str,
    modelfile: Annotated[bool, typer.Option("--modelfile", help="Only its Modelfile.")] = False,
    template: Annotated[bool, typer.Option("--template", help="Only the template in use.")] = False,
    system: Annotated[bool, typer.Option("--system", help="Only its system prompt.")] = False,
    parameters: Annotated[bool, typer.Option("--parameters", help="Only its parameters.")] = False,
    license_: Annotated[bool, typer.Option("--license", help="Only its licence.")] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Also its metadata and tensors.")
    ] = False,
) -> None:
    """Show a model."""
    from puna.cli.client import connect
    from puna.cli.show import print_field, summary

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
    with connect() as client:
        shown = client.call("/api/show", model=model, verbose=verbose and not fields)
    if fields:
        print_field(shown, fields[0])
    else:
        print(printable(summary(shown, is_verbose=verbose)))


@app.command("ls", hidden=True)
@app.command("list")
def list_(prefix: Prefix = "") -> None:
    """List the stored models. Also `ls`."""
    from puna.cli.client import connect
    from puna.cli.models import print_stored

    with connect() as client:
        print_stored(client, prefix)


@app.command()
def cp(source: str, destination: str) -> None:
    """Give a model a second name."""
    from puna.cli.client import connect

    with connect() as client:
        client.call("/api/copy", source=source, destination=destination)
    print(printable(f"copied '{source}' to '{destination}'"))


@app.command()
def rm(models: list[str]) -> None:
    """Remove models."""
    from puna.cli.client import connect
    from puna.cli.models import remove_model

    with connect() as client:
        for model in models:
            remove_model(client, model)
