"""Each agent runs through `puna launch`, for a user whose own settings name another provider."""

import itertools
from dataclasses import dataclass

import pytest

from tests.agents.desk import STEP
from tests.agents.model import ANSWER, SUMMARY, create_model

ELSEWHERE = "http://127.0.0.1:9"  # Nothing listens there, as the tests have a network of their own.
MODEL = "hf.co/tests/Coder-1.5B:Q4_K_M"  # Agents give slashes and colons meanings of their own.
TASK = "Take the next steps."


@dataclass
class Use:
    """How an agent is run without a terminal, and its tool for commands."""

    tool: str
    arguments: dict
    start: tuple
    resume: tuple | None  # With it, the agent also goes on past a full context.
    own_settings: dict
    context_length: int = 49152
    summarises_in_place: bool = False  # The request for a summary begins as the chat does.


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
        summarises_in_place=True,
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
        summarises_in_place=True,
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
                "agent": {"build": {"model": "openai/gpt-5"}},
                "permission": {"doom_loop": "allow"},
            }
        },
    ),
    "qwen": Use(
        "run_shell_command",
        {"command": STEP},
        ("--approval-mode", "yolo", "-p", TASK),
        None,  # It stops a model that repeats a call, as a scripted one must.
        {
            ".qwen/settings.json": {
                "$version": 4,
                "modelProviders": {"openai": [{"id": MODEL, "baseUrl": ELSEWHERE}]},
            }
        },
        context_length=81920,
    ),
    "pi": Use(
        "bash",
        {"command": STEP},
        ("-p", TASK),
        None,
        {".pi/agent/settings.json": {"defaultProvider": "openai", "defaultModel": "gpt-5"}},
    ),
}


def prepare(desk, agent, *, thinks):
    use = USES[agent]
    for path, settings in use.own_settings.items():
        desk.configure(path, settings)
    return use, create_model(
        desk.server, MODEL, use.tool, use.arguments, use.context_length, thinks=thinks
    )


def total(requests, count):
    return sum(request[count] for request in requests)


def cached_share(requests):
    return total(requests, "cached_tokens") / total(requests, "prompt_tokens")


@pytest.mark.parametrize("agent", USES)
def test_an_agent_runs_a_tool_and_keeps_the_users_settings(desk, agent):
    use, model = prepare(desk, agent, thinks=False)
    desk.plan_steps(1)
    output = desk.launch(agent, model, *use.start)
    assert desk.steps_done == 1, output
    assert "".join(ANSWER) in output
    assert {request["status"] for request in desk.requests()} == {200}
    assert {path: (desk.home / path).read_text() for path in desk.own_files} == desk.own_files


def test_aider_edits_a_file_though_the_project_has_another_key(desk):
    """It has no tool calls: the model's reply is the edit."""
    model = desk.server.create(
        ("note.txt\n```\n", "Watered.", "\n```\n"), name=MODEL, gguf={"context_length": 16384}
    )
    (desk.project / ".env").write_text(f"OPENAI_API_KEY=another\nOPENAI_API_BASE={ELSEWHERE}\n")
    (desk.project / "note.txt").write_text("Dry.\n")
    flags = ("--no-git", "--no-check-update", "--no-analytics", "--no-show-release-notes")
    output = desk.launch("aider", model, *flags, "note.txt", "--message", TASK)
    assert (desk.project / "note.txt").read_text() == "Watered.\n", output
    assert "Unknown context window" not in output


@pytest.mark.parametrize("agent", [agent for agent, use in USES.items() if use.resume])
def test_an_agent_goes_on_past_a_full_context_from_the_cache(desk, agent):
    use, model = prepare(desk, agent, thinks=True)
    tasks, steps_each = 3, 30
    words_each = use.context_length // 160
    for task in range(tasks):
        desk.plan_steps(steps_each, words_each)
        output = desk.launch(agent, model, *(use.resume if task else use.start))
        assert desk.steps_done == (task + 1) * steps_each, output[-4000:]
        assert "".join(ANSWER) in output

    requests = desk.requests()
    assert {request["status"] for request in requests} == {200}
    summaries = [each for each in requests if each["generated_tokens"] == len(SUMMARY) + 1]
    # A compaction is the request for a summary, and the first one that has the summary in it.
    turns = [
        each
        for before, each in itertools.pairwise([None, *requests])
        if each not in summaries and before not in summaries
    ]
    assert summaries
    print(
        f"\n{agent}: {len(turns)} turns, {cached_share(turns):.1%} cached; "
        f"{len(summaries)} summaries, {cached_share(summaries):.1%} cached"
    )
    assert total(turns, "prompt_tokens") - total(turns, "cached_tokens") > use.context_length
    assert cached_share(turns) >= 0.95
    if use.summarises_in_place:
        assert cached_share(summaries) >= 0.9
