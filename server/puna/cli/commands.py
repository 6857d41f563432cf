"""Declares every command, with its arguments and its help.

A command imports its code only when it runs, so the server and the client never load each other's.
"""

import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from puna.cli.flags import read_format, read_keep_alive, read_think
from puna.cli.terminal import printable
from puna.errors import PunaError

if TYPE_CHECKING:
    from puna.cli.client import ApiClient

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
cache_app = typer.Typer(help="List, clear or fill the prompt cache.", no_args_is_help=True)
app.add_typer(cache_app, name="cache")

Insecure = Annotated[bool, typer.Option("--insecure", help="Reach the registry over plain http.")]
Prefix = Annotated[str, typer.Argument(help="Only the names that start with this.")]
TextFile = Annotated[Path, typer.Option("--file", "-f", help="The text; - for standard input.")]
OptionFlags = Annotated[
    list[str] | None,
    typer.Option("--option", "-o", metavar="NAME=VALUE", help="Such as rope_frequency_scale=0.5."),
]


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
def launch(
    agent: Annotated[str, typer.Argument(help="claude, codex, opencode, qwen, pi or aider.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[-- ARGS]", help="Passed on to the agent.")
    ] = None,
    model: Annotated[str, typer.Option(help="Pulled if it is missing.")] = "",
    print_: Annotated[
        bool, typer.Option("--print", help="Only show the flags, variables and files.")
    ] = False,
    _yes: Annotated[bool, typer.Option("--yes", "-y", hidden=True)] = False,  # Ollama's flag.
) -> None:
    """Start a coding agent on a model of this server."""
    from puna.cli.launch.start import launch_agent

    launch_agent(agent, model, arguments or [], only_prints=print_)


@app.command()
def ps(prefix: Prefix = "") -> None:
    """List the loaded models."""
    from puna.cli.models import print_loaded

    with _connect() as client:
        print_loaded(client, prefix)


@app.command()
def top(
    once: Annotated[bool, typer.Option("--once", help="Print it once, as for a pipe.")] = False,
) -> None:
    """Watch the models, their requests and the latest cache misses."""
    from puna.cli.top import show_activity

    with _connect() as client:
        show_activity(client, once=once)


@app.command()
def stop(model: str) -> None:
    """Unload a model."""
    from puna.cli.models import stop_model

    with _connect() as client:
        stop_model(client, model)


@app.command()
def pull(model: str, insecure: Insecure = False) -> None:
    """Download a model from a registry or the Hugging Face Hub."""
    from puna.cli.progress import pull_model

    with _connect() as client:
        pull_model(client, model, insecure=insecure)


@app.command()
def push(model: str, insecure: Insecure = False) -> None:
    """Upload a model to the registry in its name."""
    from puna.cli.progress import push_model

    with _connect() as client:
        push_model(client, model, insecure=insecure)


@app.command()
def create(
    model: str,
    file: Annotated[
        Path | None, typer.Option("--file", "-f", help="The Modelfile. [default: Modelfile]")
    ] = None,
    quantize: Annotated[str, typer.Option("--quantize", "-q", help="A type such as q4_K_M.")] = "",
    draft_quantize: Annotated[str, typer.Option(help="The same, for its DRAFT.")] = "",
) -> None:
    """Create a model from a Modelfile. With none, from the weights in this folder."""
    from puna.cli.create import create_model, find_modelfile

    modelfile, path = find_modelfile(file)
    with _connect() as client:
        create_model(
            client, model, modelfile, path, quantize=quantize, draft_quantize=draft_quantize
        )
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
    from puna.cli.models import print_field, summary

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
    with _connect() as client:
        show_info = client.call("/api/show", model=model, verbose=verbose and not fields)
    if fields:
        print_field(show_info, fields[0])
    else:
        print(printable(summary(show_info, is_verbose=verbose)))


@app.command("ls", hidden=True)
@app.command("list")
def list_(prefix: Prefix = "") -> None:
    """List the stored models. Also `ls`."""
    from puna.cli.models import print_stored

    with _connect() as client:
        print_stored(client, prefix)


@app.command()
def cp(source: str, destination: str) -> None:
    """Give a model a second name."""
    with _connect() as client:
        client.call("/api/copy", source=source, destination=destination)
    print(printable(f"copied '{source}' to '{destination}'"))


@app.command()
def rm(models: list[str]) -> None:
    """Remove models."""
    from puna.cli.models import remove_model

    with _connect() as client:
        for model in models:
            remove_model(client, model)


@app.command()
def check(
    target: Annotated[str, typer.Argument(metavar="MODEL|MODELFILE")],
    long: Annotated[
        bool, typer.Option("--long", help="Also run it to its full context, which takes a while.")
    ] = False,
    option: OptionFlags = None,
    insecure: Insecure = False,
) -> None:
    """Say whether a model fits, even before a pull, and why it may misbehave. A fault exits 1."""
    from puna.cli.evaluate import check_target, read_options

    options = read_options(option or [])
    with _connect() as client:
        if not check_target(client, target, options, is_long=long, insecure=insecure):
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
    from puna.cli.evaluate import read_options, report_perplexity

    options = read_options(option or [])
    body = {
        "models": models,
        "ctx": ctx,
        "chunks": chunks,
        "options": options,
        "resume": not restart,
    }
    with _connect() as client:
        if not report_perplexity(client, body, file, plot=plot, is_json=json_):
            raise typer.Exit(1)


@cache_app.command("ls", hidden=True)
@cache_app.command("list")
def list_prompts() -> None:
    """List the prompts on disk."""
    from puna.cli.models import print_prompts

    with _connect() as client:
        print_prompts(client)


@cache_app.command()
def clear(model: Annotated[str | None, typer.Argument(help="Only this one's.")] = None) -> None:
    """Forget the saved prompts, pinned ones too."""
    from puna.cli import formats

    with _connect() as client:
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
    from puna.cli.input_files import read_file
    from puna.cli.progress import Steps

    text = read_file(file)  # Line breaks are kept, since clients may send either kind.
    with _connect() as client, Steps(is_logged=False, amount=str) as steps:
        lines = client.stream("/api/cache/warm", model=model, text=text, role=role, pin=pin)
        last = steps.follow(lines, shows_success=False)
    print(f"saved {last['total']} tokens{', pinned' if pin else ''}")


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", "-v", help="Show the version.")] = False,
) -> None:
    """A model server that replaces Ollama without a change to any client."""
    if version:
        from puna.cli.version import show_version

        show_version()
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def _connect() -> AbstractContextManager["ApiClient"]:
    from puna.cli.client import connect

    return connect()
