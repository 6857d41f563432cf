"""The arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Insecure = Annotated[bool, typer.Option("--insecure", help="Reach the registry over plain http.")]
Prefix = Annotated[str, typer.Argument(help="Only the names that start with this.")]
TextFile = Annotated[Path, typer.Option("--file", "-f", help="The text; - for standard input.")]
