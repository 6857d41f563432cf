"""The `puna` command: `serve`, and clients of a running server."""

import sys

from puna.cli.commands import app
from puna.cli.flags import rewrite_arguments
from puna.cli.terminal import printable, use_utf8
from puna.errors import PunaError

_USAGE_ERROR = 2


def main() -> None:
    use_utf8()
    try:
        app(rewrite_arguments(sys.argv[1:]), prog_name="puna")
    except (PunaError, OSError) as error:
        sys.exit(printable(f"Error: {error}", sys.stderr))
    except SystemExit as exit_:
        # Ollama exits with 1 for any error.
        sys.exit(1 if exit_.code == _USAGE_ERROR else exit_.code)
