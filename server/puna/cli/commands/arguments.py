"""The arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

Insecure = Annotated[bool, typer.Option("--insecure", help="Reach the registry over plain http.")]
Prefix = Annotated[str, typer.Argument(help="Only the names that start with this.")]
TextFile = Annotated[Path, typer.Option("--file", "-f", help="The text; - for standard input.")]
