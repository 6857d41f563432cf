"""The commands that manage models."""

import re
import socket
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from tests.cli.terminal import on_terminal
from tests.support.harness import environment, eventually

LAYER = {"status": "pulling 0123456789ab", "digest": "sha256:0123456789ab", "total": 2_500_000}
PULL = (
    {"status": "pulling manifest"},
    LAYER,
    LAYER | {"completed": 1_000_000},
    {"status": "warning: [/bold] is slow"},
    LAYER | {"completed": 2_500_000},
    {"status": "[red]verifying[/red] :smile: {x}"},
    {"status": "success"},
)


def entry(name, size, **fields):
    return {"name": name, "digest": "0123456789abcdef", "size": size, **fields}


def ahead(**span):
    return (datetime.now(UTC) + timedelta(**span)).isoformat()


def test_a_model_is_copied_listed_run_stopped_and_removed(real, puna):
    model = real.create()
    assert puna("cp", model, "Twin") == (0, f"copied '{model}' to 'Twin'\n", "")
    assert re.fullmatch(
        r"NAME +ID +SIZE +MODIFIED +\nTwin:latest +\w{12} +\d+ KB +.* ago +\n", puna("ls", "tw").out
    )
    assert puna("run", "twin", "--keepalive", "-1s") == (0, "", "")
    assert re.search(r"Twin:latest .* 100% CPU +2048 +Forever", puna("ps").out)
    assert puna("stop", "twin") == (0, "", "")
    assert eventually(lambda: "Twin" not in puna("ps").out)
    assert puna("rm", "twin", model).out == f"deleted 'twin'\ndeleted '{model}'\n"
    assert not {model, "Twin:latest"} & set(real.names())


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("show nope", "not found"),
        ("rm nope", "not found"),
        ("cp nope other", "not found"),
        ("stop nope", 'couldn\'t find model "nope" to stop'),
        ("cp one", "destination"),
        ("list --bogus", "--bogus"),
        ("bogus", "bogus"),
        ("show nope --system --license", "only one"),
        ("push a/b/c/d", "invalid model name"),
    ],
)
def test_any_error_is_named_on_stderr_and_exits_with_1(real, puna, arguments, named):
    result = puna(*arguments.split())
    assert (result.code, result.out) == (1, "")
    assert named.lower() in result.err.lower()


def test_with_no_server_the_error_says_how_to_start_one(puna, monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{unused.getsockname()[1]}")
        assert "puna serve" in puna("list").err


def test_list_has_ollamas_columns(stand_in, puna):
    models = [
        entry("llama3:8b", 4_661_224_676, modified_at=ahead(days=-20)),
        entry("x:latest", 274_302_450, modified_at=ahead(seconds=-70)),
    ]
    stand_in.answer("/api/tags", {"models": models})
    assert puna("list").out == (
        "NAME         ID              SIZE      MODIFIED           \n"
        "llama3:8b    0123456789ab    4.7 GB    2 weeks ago           \n"
        "x:latest     0123456789ab    274 MB    About a minute ago    \n"
    )


def test_ps_says_where_each_model_runs_and_until_when(stand_in, puna):
    models = [
        entry("a", 1000, size_vram=1000, context_length=8, expires_at=ahead(seconds=299)),
        entry("b", 1000, size_vram=520, context_length=8, expires_at=ahead(seconds=-1)),
    ]
    stand_in.answer("/api/ps", {"models": models})
    assert [re.split("   +", line.strip())[3:] for line in puna("ps").out.splitlines()] == [
        ["PROCESSOR", "CONTEXT", "UNTIL"],
        ["100% GPU", "8", "4 minutes from now"],
        ["48%/52% CPU/GPU", "8", "Stopping..."],
    ]


def test_show_sums_a_model_up_and_prints_its_texts_exactly(real, puna):
    system = "[bold]One\n\nTwo\nThree"
    model = real.create(system=system, license="MIT", parameters={"stop": ["a b"]})
    brief = puna("show", model).out
    assert '  Parameters\n    stop    "a b"    \n\n' in brief
    assert "  System\n    [bold]One    \n    Two          \n    ...          \n\n" in brief
    assert brief.endswith("  License\n    MIT    \n\n")
    assert "Tensors" not in brief
    assert re.search(r"token_embd.weight +F32 +\[64 \d+\]", puna("show", "-v", model).out)
    assert puna("show", "--system", model).out == system


def test_a_pull_in_a_log_has_a_line_a_step(stand_in, puna):
    stand_in.answer("/api/pull", *PULL)
    result = puna("pull", "m", "--insecure")
    assert (result.code, result.out) == (0, "")
    assert result.err.splitlines() == [
        "pulling manifest",
        "pulling 0123456789ab: 2.5 MB",
        "Warning: [/bold] is slow",
        "[red]verifying[/red] :smile: {x}",
        "success",
    ]
    assert stand_in.sent("/api/pull") == [{"model": "m", "insecure": True}]


def test_a_pull_on_a_terminal_has_a_bar_and_takes_no_text_as_markup(stand_in, tmp_path):
    stand_in.answer("/api/pull", {"status": "\x1b[2J"}, *PULL)
    with on_terminal(["pull", "m"], environment(tmp_path, OLLAMA_HOST=stand_in.host)) as terminal:
        assert terminal.exit_code() == 0
    assert "Warning: [/bold] is slow" in terminal.text
    assert "\\x1b[2J" in terminal.text
    assert re.search(
        r"pulling 0123456789ab 100% ━+ 2.5 MB *\n\[red]verifying\[/red] :smile: {x}\nsuccess\n$",
        terminal.text,
    )


def test_a_pull_that_ends_without_success_is_an_error(stand_in, puna):
    stand_in.answer("/api/pull", *PULL[:3])
    result = puna("pull", "m")
    assert result.code == 1
    assert "ended before" in result.err


def test_a_push_says_where_the_model_is(stand_in, puna):
    stand_in.answer("/api/push", {"status": "success"})
    assert puna("push", "localhost/team/m").out.endswith("\tlocalhost/team/m:latest\n")
    assert stand_in.sent("/api/push") == [{"model": "localhost/team/m", "insecure": False}]


def test_help_is_not_an_error_and_start_is_serve(puna):
    assert [puna(*words).code for words in ([], ["help"], ["-h"], ["--version"])] == [0] * 4
    assert "--pull" in puna("help", "start").out


def test_a_client_command_loads_neither_the_server_nor_the_prompt(stand_in):
    stand_in.answer("/api/tags", {"models": []})
    command = [sys.executable, "-X", "importtime", "-m", "puna", "list"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "puna.cli.models" in imports
    assert not re.search("fastapi|uvicorn|prompt_toolkit|jinja2|puna.service", imports)
