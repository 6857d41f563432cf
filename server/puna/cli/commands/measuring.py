"""The commands that examine a model."""

from pathlib import Path
from typing import Annotated

import typer

from puna.cli.commands.arguments import TextFile, app

OptionFlags = Annotated[
    list[str] | None,
    typer.Option("--option", "-o", metavar="NAME=VALUE", help="Such as rope_frequency_scale=0.5."),
]


@app.command()
def check(
    target: Annotated[str, typer.Argument(metavar="MODEL|MODELFILE")],
    long: Annotated[
        bool, typer.Option("--long", help="Also run it to its full context, which takes a while.")
    ] = False,
    option: OptionFlags = None,
) -> None:
    """Explain how a model is prompted and why it may misbehave. Exits with 1 on a fault."""
    from puna.cli.check import check_target
    from puna.cli.client import connect
    from puna.cli.options import read_options

    options = read_options(option or [])
    with connect() as client:
        if not check_target(client, target, options, is_long=long):
            raise typer.Exit(1)


@app.command()
def perplexity(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...")],
    file: TextFile,
    ctx: Annotated[int, typer.Option("--ctx", "-c", help="The tokens in a chunk.")] = 512,
    chunks: Annotated[int | None, typer.Option(help="Only the first so many.")] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Draw the per-chunk curves in this .svg, .png or .pdf.")
    ] = None,
    json_: Annotated[bool, typer.Option("--json", help="A line of JSON for each model.")] = False,
    restart: Annotated[bool, typer.Option("--restart", help="Do not resume a run.")] = False,
    option: OptionFlags = None,
) -> None:
    """Measure models on a text, as llama.cpp does. Each is compared with the first."""
    from puna.cli.client import connect
    from puna.cli.options import read_options
    from puna.cli.perplexity import PerplexityOptions, report_perplexity

    settings = PerplexityOptions(ctx, chunks, read_options(option or []), not restart, plot, json_)
    with connect() as client:
        if not report_perplexity(client, models, file, settings):
            raise typer.Exit(1)
