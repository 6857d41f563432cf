"""Each agent runs through `puna launch`, for a user whose own settings name another provider."""

from dataclasses import dataclass

import pytest

from tests.agents.desk import STEP
from tests.agents.model import ANSWER, SUMMARY, create_model

ELSEWHERE = "http://127.0.0.1:9"  # Nothing listens there, as the tests have a network of their own.
TASK = "Take the next steps."


@dataclass
class Use:
    """How an agent is run without a terminal, and its tool for commands."""

    tool: str
    arguments: dict
    start: tuple
    resume: tuple
    own_settings: dict
    context_length: int = 49152


USES = {
    "claude": Use(
        "Bash",
        {"command": STEP},
        ("-p", TASK),
        ("--continue", "-p", TASK),
        {
            ".claude/settings.json": {
                "permissions": {"allow": [f"Bash({STEP})"], "defaultMode": "default"},
                "model": "another-model",
                "env": {"ANTHROPIC_BASE_URL": ELSEWHERE, "ANTHROPIC_AUTH_TOKEN": "another"},
            }
        },
        context_length=81920,
    ),
    "codex": Use(
        "exec_command",
        {"cmd": STEP, "login": False},
        ("exec", "--skip-git-repo-check", TASK),
        ("exec", "--skip-git-repo-check", "resume", "--last", TASK),
        {
            ".codex/config.toml": 'model = "gpt-5"\nmodel_reasoning_effort = "high"\n'
            'sandbox_mode = "workspace-write"\n'
        },
    ),
    "opencode": Use(
        "bash",
        {"command": STEP, "description": "Takes a step"},
        ("run", TASK),
        ("run", "--continue", TASK),
        {
            ".config/opencode/opencode.json": {
                "$schema": "https://opencode.ai/config.json",
                "model": "openai/gpt-5",
                "permission": {"doom_loop": "allow"},
            }
        },
    ),
    "qwen": Use(
        "run_shell_command",
        {"command": STEP},
        ("--approval-mode", "yolo", "-p", TASK),
        ("--approval-mode", "yolo", "--continue", "-p", TASK),
        {
            ".qwen/settings.json": {
                "$version": 4,
                "modelProviders": {"openai": [{"id": "qwen:latest", "baseUrl": ELSEWHERE}]},
            }
        },
        context_length=81920,
    ),
    "pi": Use(
        "bash",
        {"command": STEP},
        ("-p", TASK),
        ("--continue", "-p", TASK),
        {".pi/agent/settings.json": {"defaultProvider": "openai", "defaultModel": "gpt-5"}},
    ),
}


def prepare(desk, agent):
    use = USES[agent]
    for path, settings in use.own_settings.items():
        desk.configure(path, settings)
    name = f"{agent}:latest"
    return use, create_model(desk.server, name, use.tool, use.arguments, use.context_length)


@pytest.mark.parametrize("agent", USES)
def test_an_agent_runs_a_tool_and_keeps_the_users_settings(desk, agent):
    use, model = prepare(desk, agent)
    desk.plan_steps(1)
    output = desk.launch(agent, model, *use.start)
    assert desk.steps_done == 1, output
    assert "".join(ANSWER) in output
    assert {request["status"] for request in desk.requests()} == {200}
    assert {path: (desk.home / path).read_text() for path in desk.own_files} == desk.own_files


def test_aider_edits_a_file_though_the_project_has_another_key(desk):
    """It has no tool calls: the model's reply is the edit."""
    model = desk.server.create(
        ("note.txt\n```\n", "Watered.", "\n```\n"), gguf={"context_length": 16384}
    )
    (desk.project / ".env").write_text(f"OPENAI_API_KEY=another\nOPENAI_API_BASE={ELSEWHERE}\n")
    (desk.project / "note.txt").write_text("Dry.\n")
    flags = ("--no-git", "--no-check-update", "--no-analytics", "--no-show-release-notes")
    output = desk.launch("aider", model, *flags, "note.txt", "--message", TASK)
    assert (desk.project / "note.txt").read_text() == "Watered.\n", output
    assert "Unknown context window" not in output


@pytest.mark.parametrize("agent", USES)
def test_an_agent_goes_on_past_a_full_context_from_the_cache(desk, agent):
    use, model = prepare(desk, agent)
    tasks, steps_each = 3, 30
    words_each = use.context_length // 160
    for task in range(tasks):
        desk.plan_steps(steps_each, words_each)
        output = desk.launch(agent, model, *(use.resume if task else use.start))
        assert desk.steps_done == (task + 1) * steps_each, output[-4000:]
        assert "".join(ANSWER) in output

    requests = desk.requests()
    assert {request["status"] for request in requests} == {200}
    # A compaction is the request for a summary, and the first one with the summary in it.
    summaries = [
        n for n, each in enumerate(requests) if each["generated_tokens"] == len(SUMMARY) + 1
    ]
    turns = [each for n, each in enumerate(requests) if not {n, n - 1} & {*summaries}]
    prompt, cached = (
        sum(each[key] for each in turns) for key in ("prompt_tokens", "cached_tokens")
    )
    counts = f"{len(turns)} turns, {len(summaries)} compactions"
    print(f"\n{agent}: {counts}, {cached / prompt:.1%} of {prompt:,} tokens cached")
    assert summaries
    assert prompt - cached > use.context_length
    assert cached / prompt >= 0.95
