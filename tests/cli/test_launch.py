"""`puna launch`, with a stand-in for each agent. tests/agents runs the real ones."""

import json
import os
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from puna.cli.launch.agents import AGENTS

KEY = "a'secret\"$key"
# It reports what an agent is given. Three variables are left out, as a shell adds them.
AGENT = """#!/bin/sh
printf '%s\\n' "$@"
env | grep -v -e '^_=' -e '^SHLVL=' -e '^OLDPWD=' | sort
cat "$HOME"/.cache/puna/launch/v1/* 2>/dev/null
exit 7
"""


@pytest.fixture
def home(stand_in, tmp_path, monkeypatch):
    folder = tmp_path / "Zoë's home"
    (folder / ".local/bin").mkdir(parents=True)
    variables = {"HOME": str(folder), "PATH": str(folder), "OLLAMA_HOST": stand_in.host}
    for name in list(os.environ):
        monkeypatch.delenv(name)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    offer(stand_in, "tools")
    stand_in.answer("/api/generate", {"done": True})
    return folder


@pytest.fixture
def started(home, monkeypatch):
    """Installs every agent, and gets the command and the environment of the one that is run."""
    for program in AGENTS:
        (home / ".local/bin" / program).write_text(AGENT)
        (home / ".local/bin" / program).chmod(0o755)
    calls = []
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(
        os, "execve", lambda _, command, variables: calls.extend((command, variables))
    )
    return calls


def report(command, variables):
    ran = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert ran.returncode == 7, ran.stderr
    return ran.stdout


def offer(stand_in, *capabilities, context_length=70001):
    stand_in.answer("/api/show", {"capabilities": ["completion", *capabilities]})
    stand_in.answer("/v1/models/coder", {"context_length": context_length})


@pytest.mark.parametrize("agent", AGENTS)
def test_print_shows_the_address_and_the_context_and_changes_nothing(puna, stand_in, home, agent):
    code, out, err = puna("launch", agent, "--model", "coder", "--print", "--", "-p", "a b")
    assert (code, err) == (0, "")
    assert f"http://{stand_in.host}" in out
    assert "70001" in out
    assert out.endswith(" -p 'a b'\n")
    assert [path.name for path in home.iterdir()] == [".local"]
    assert not stand_in.sent("/api/generate")


@pytest.mark.parametrize("agent", AGENTS)
def test_the_printed_script_starts_the_agent_as_launch_does(
    puna, home, started, agent, monkeypatch
):
    (home / "key").write_text(f"{KEY}\n")
    monkeypatch.setenv("PUNA_API_KEY_FILE", str(home / "key"))
    monkeypatch.setenv("PATH", f"{home}/.local/bin:/usr/bin:/bin")
    script = puna("launch", agent, "--model", "coder", "--print", "--", "--think", "$x").out
    by_script = report(["sh", "-c", script], os.environ)
    puna("launch", agent, "--model", "coder", "--", "--think", "$x")
    command, variables = started
    assert command[-2:] == ["--think", "$x"]
    assert by_script == report(command, variables)

    assert KEY in variables.values()
    files = [path.read_text() for path in home.glob(".cache/puna/launch/v1/*")]
    assert "secret" not in " ".join([script, *command, *files])


@pytest.mark.parametrize(
    ("agent", "capability", "without", "with_it"),
    [
        ("claude", "thinking", "CLAUDE_CODE_DISABLE_THINKING=1", ""),
        ("codex", "thinking", 'model_reasoning_summary="none"', 'model_reasoning_summary="auto"'),
        ("codex", "vision", "view_image=false", "view_image=true"),
        ("opencode", "thinking", '"reasoning": false', '"reasoning": true'),
        ("opencode", "vision", '"input": ["text"]', '"input": ["text", "image"]'),
        ("qwen", "thinking", '"reasoning": false', ""),
        ("qwen", "vision", '"image": false', '"image": true'),
        ("pi", "thinking", '"reasoning": false', '"reasoning": true'),
        ("pi", "vision", '"text"\n', '"image"'),
        ("aider", "thinking", '"supports_reasoning": false', '"supports_reasoning": true'),
        ("aider", "vision", '"supports_vision": false', '"supports_vision": true'),
    ],
)
def test_the_agent_is_told_what_the_model_can_do(
    puna, stand_in, home, agent, capability, without, with_it
):
    assert without in puna("launch", agent, "--model", "coder", "--print").out
    offer(stand_in, "tools", capability)
    out = puna("launch", agent, "--model", "coder", "--print").out
    assert with_it in out
    assert without not in out


def test_a_models_name_stays_text_in_codexs_flags(puna, stand_in, started):
    stand_in.answer("/v1/models/1.5", {"context_length": 70001})
    puna("launch", "codex", "--model", "1.5")
    settings = tomllib.loads("\n".join(started[0][2::2]))
    assert (settings["model"], settings["model_context_window"]) == ("1.5", 70001)


def test_the_users_inline_settings_are_kept_and_their_keys_not_printed(puna, started, monkeypatch):
    own = {"theme": "dusk", "provider": {"other": {"options": {"apiKey": "sk-mine"}}}}
    monkeypatch.setenv("OPENCODE_CONFIG_CONTENT", json.dumps(own))
    out = puna("launch", "opencode", "--model", "coder", "--print").out
    assert "dusk" in out
    assert "sk-mine" not in out
    puna("launch", "opencode", "--model", "coder")
    settings = json.loads(started[1]["OPENCODE_CONFIG_CONTENT"])
    assert (settings["theme"], settings["model"]) == ("dusk", "puna/coder")
    assert settings["provider"]["other"] == own["provider"]["other"]


def test_the_machines_settings_for_qwen_still_hold(puna, home, started, monkeypatch):
    (home / "policy.json").write_text('{"tools": {"sandbox": true}}', encoding="utf-8-sig")
    monkeypatch.setenv("QWEN_CODE_SYSTEM_SETTINGS_PATH", str(home / "policy.json"))
    puna("launch", "qwen", "--model", "coder")
    path = Path(started[1]["QWEN_CODE_SYSTEM_SETTINGS_PATH"])
    assert json.loads(path.read_text())["tools"] == {"sandbox": True}
    assert path.parent.stat().st_mode & 0o077 == 0
    assert started[1]["QWEN_CODE_SYSTEM_DEFAULTS_PATH"] == str(home / "system-defaults.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_with_comments_and_trailing_commas_are_kept_with_their_models(
    puna, home, started, monkeypatch, encoding
):
    text = """// Zoë's settings
    {"modelProviders": {"openai": [{"id": "big", "baseUrl": "http://lab/*v1*/,]"},]}, /* } */}
    """
    (home / "policy.json").write_text(text, encoding=encoding, newline="\r\n")
    monkeypatch.setenv("QWEN_CODE_SYSTEM_SETTINGS_PATH", str(home / "policy.json"))
    puna("launch", "qwen", "--model", "coder")
    settings = json.loads(Path(started[1]["QWEN_CODE_SYSTEM_SETTINGS_PATH"]).read_text())
    ours, theirs = settings["modelProviders"]["openai"]
    assert (ours["id"], theirs) == ("coder", {"id": "big", "baseUrl": "http://lab/*v1*/,]"})


@pytest.mark.parametrize("text", ["{oops", "[]"])
def test_settings_that_cannot_be_read_are_not_dropped(puna, started, monkeypatch, text):
    monkeypatch.setenv("OPENCODE_CONFIG_CONTENT", text)
    code, _, err = puna("launch", "opencode", "--model", "coder")
    assert (code, started) == (1, [])
    assert "OPENCODE_CONFIG_CONTENT must be" in err


def test_the_users_limits_are_kept_and_their_proxy_is_not_sent_loopback(puna, started, monkeypatch):
    monkeypatch.setenv("API_TIMEOUT_MS", "5")
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:9")
    monkeypatch.setenv("NO_PROXY", "intranet")
    puna("launch", "claude", "--model", "coder")
    assert started[1]["API_TIMEOUT_MS"] == "5"
    assert started[1]["NO_PROXY"] == started[1]["no_proxy"] == "intranet,127.0.0.1"


def test_a_missing_model_is_pulled_but_not_by_print(puna, stand_in, started):
    stand_in.answer("/api/pull", {"status": "success"})
    for _ in range(2):
        stand_in.answer_first("/api/show", {"error": "model 'coder' not found"}, status=404)
    assert "not found" in puna("launch", "pi", "--model", "coder", "--print").err
    assert not stand_in.sent("/api/pull")
    puna("launch", "pi", "--model", "coder")
    assert stand_in.sent("/api/pull")[0]["model"] == started[0][-1] == "coder"


def test_the_only_model_with_tools_needs_no_naming(puna, stand_in, home):
    models = [
        {"name": "poet", "capabilities": ["completion"]},
        {"name": "coder", "capabilities": ["completion", "tools"]},
    ]
    stand_in.answer("/api/tags", {"models": models})
    assert puna("launch", "pi", "--print").out.endswith("--model coder\n")
    assert (
        puna("launch", "aider", "--print").err == "Error: name a model with --model: poet, coder\n"
    )


def test_a_model_that_will_serve_badly_gets_warnings(puna, stand_in, home):
    offer(stand_in, context_length=4096)
    err = puna("launch", "claude", "--model", "coder", "--print").err
    assert "does not support tools" in err
    assert "4,096 tokens" in err


@pytest.mark.parametrize(
    ("agent", "cause"), [("codex", "npm install -g @openai/codex"), ("vim", "claude, codex")]
)
def test_an_agent_that_is_not_there_is_an_error_with_a_remedy(puna, home, agent, cause):
    code, _, err = puna("launch", agent, "--model", "coder")
    assert code == 1
    assert cause in err


def test_the_agent_gets_a_real_models_num_ctx_and_gives_its_exit_code(server, tmp_path):
    model = server.create(parameters={"num_ctx": 1500})
    (tmp_path / "codex").write_text(AGENT)
    (tmp_path / "codex").chmod(0o755)
    variables = {
        "HOME": tmp_path,
        "PATH": f"{tmp_path}:/usr/bin:/bin",
        "OLLAMA_HOST": f"127.0.0.1:{server.port}",
    }
    command = [sys.executable, "-m", "puna", "launch", "codex", "--model", model]
    assert "model_context_window=1500\n" in report(command, variables)
