"""`puna cache`."""

import time
from datetime import datetime
from typing import Annotated, Literal

import typer

from puna.cli.commands.arguments import TextFile
from puna.cli.terminal import printable

cache_app = typer.Typer(help="List, clear or fill the prompt cache.", no_args_is_help=True)


@cache_app.command("ls", hidden=True)
@cache_app.command("list")
def list_prompts() -> None:
    """List the prompts on disk."""
    from puna.cli import formats
    from puna.cli.client import connect

    with connect() as client:
        cache = client.get("/api/cache")
    rows = [["ID", "MODEL", "TOKENS", "SIZE", "USED", "PINNED"]]
    for prompt in cache["prompts"]:
        age = time.time() - datetime.fromisoformat(prompt["used_at"]).timestamp()
        size, used = formats.size(prompt["size"]), formats.relative_time(-abs(age))
        pinned = "yes" if prompt["pinned"] else "no"
        rows.append([prompt["id"], prompt["model"], str(prompt["tokens"]), size, used, pinned])
    print(printable(formats.table(rows)), end="")
    print(f"{formats.size(cache['size'])} of {formats.size(cache['limit'])} in use")


@cache_app.command()
def clear(model: Annotated[str | None, typer.Argument(help="Only this one's.")] = None) -> None:
    """Forget the saved prompts, pinned ones too."""
    from puna.cli import formats
    from puna.cli.client import connect

    with connect() as client:
        print(f"freed {formats.size(client.call('/api/cache/clear', model=model)['freed'])}")


@cache_app.command()
def warm(
    model: str,
    file: TextFile,
    pin: Annotated[bool, typer.Option("--pin", help="Never evict it.")] = False,
    role: Annotated[
        Literal["system", "user", "raw"],
        typer.Option(help="Where requests will have it: raw is the start of a raw prompt."),
    ] = "system",
) -> None:
    """Read a long system prompt or document ahead of requests."""
    from puna.cli.client import connect
    from puna.cli.progress import Steps
    from puna.cli.texts import read_file

    text = read_file(file, keeps_line_breaks=True)  # Clients may send them either way.
    with connect() as client, Steps(is_logged=False, amount=str) as steps:
        lines = client.stream("/api/cache/warm", model=model, text=text, role=role, pin=pin)
        last = steps.follow(lines, shows_success=False)
    print(f"saved {last['total']} tokens{', pinned' if pin else ''}")
