"""Every command, with its arguments and its help.

Each imports its own code when it runs: the server has no use for a client's, nor a client for its.
"""

from typing import Annotated

import typer

from puna.cli.commands import cache, measuring, running, storing  # noqa: F401
from puna.cli.commands.arguments import app

app.add_typer(cache.cache_app, name="cache")


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", "-v", help="Show the version.")] = False,
) -> None:
    """A model server that replaces Ollama without a change to any client."""
    if version:
        from importlib import metadata

        print(f"puna version {metadata.version('puna')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())
