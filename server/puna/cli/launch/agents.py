"""How each coding agent is pointed at a model. None of the user's own files is changed."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from puna.cli.launch.setup import (
    KEY_VARIABLE,
    File,
    JsonObject,
    Setup,
    Target,
    merged,
    read_settings,
    unless_set,
)

# A long prompt on a CPU outlasts the agents' own limits, which are made for hosted models.
_TIMEOUT_SECONDS = 3600
_TIMEOUT_MS = _TIMEOUT_SECONDS * 1000
_OPENCODE_VARIABLE = "OPENCODE_CONFIG_CONTENT"
_PRINT_KEY = f"printenv {KEY_VARIABLE}"


@dataclass(frozen=True, slots=True)
class Agent:
    title: str
    install_command: str
    set_up: Callable[[Target, JsonObject], Setup]
    least_context: int  # With less, its prompt and its reserves leave little room for the work.
    needs_tools: bool = True
    # Where Puna's settings take the place of the user's, `set_up` is given those, and repeats them.
    read_replaced_settings: Callable[[], JsonObject] = dict


def _claude(target: Target, _own: JsonObject) -> Setup:
    tiers = [f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("FABLE", "OPUS", "SONNET", "HAIKU")]
    clouds = [f"CLAUDE_CODE_USE_{name}" for name in ("BEDROCK", "VERTEX", "FOUNDRY")]
    needed = {
        "ANTHROPIC_BASE_URL": target.url,
        "ANTHROPIC_API_KEY": "",
        **dict.fromkeys(clouds, ""),
        **dict.fromkeys(
            [*tiers, "ANTHROPIC_SMALL_FAST_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL"], target.model
        ),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context_length),
    }
    preferred = unless_set(
        CLAUDE_CODE_MAX_OUTPUT_TOKENS=str(target.reply_tokens),
        CLAUDE_CODE_ATTRIBUTION_HEADER="0",
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
        API_TIMEOUT_MS=str(_TIMEOUT_MS),
        **({} if target.thinks else {"CLAUDE_CODE_DISABLE_THINKING": "1"}),
    )
    # The `env` of the user's settings.json overrides the environment, and --settings overrides
    # that. It holds a command for the key, as any user of the machine can read a flag.
    settings = {"env": needed | {"ANTHROPIC_AUTH_TOKEN": ""}, "apiKeyHelper": _PRINT_KEY}
    file = _json_file("claude.json", settings)
    return Setup(
        flags=["--settings", str(file.path), "--model", target.model],
        variables=needed | preferred,
        key_variables=(KEY_VARIABLE, "ANTHROPIC_AUTH_TOKEN"),
        files=(file,),
    )


def _codex(target: Target, _own: JsonObject) -> Setup:
    settings = {
        "model": target.model,
        "model_provider": "puna",
        "model_providers.puna.name": "Puna",
        "model_providers.puna.base_url": target.openai_url,
        "model_providers.puna.wire_api": "responses",
        "model_providers.puna.env_key": KEY_VARIABLE,
        # Codex's own request for a summary has no tools, so all of it would miss the cache.
        "model_providers.puna.capabilities.remote_compaction": "v2",
        "model_context_window": target.context_length,
        "model_auto_compact_token_limit": target.context_length - target.reply_tokens,
        "model_reasoning_summary": "auto" if target.thinks else "none",
        "features.view_image": target.sees,
        "web_search": "disabled",  # Only OpenAI's servers can run it.
    }
    # TOML reads these JSON values as they are, but not the escapes of a surrogate pair.
    pairs = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]
    return Setup(flags=[word for pair in pairs for word in ("-c", pair)])


def _opencode(target: Target, own: JsonObject) -> Setup:
    model = {
        "name": target.model,
        "tool_call": True,
        "reasoning": target.thinks,
        "attachment": target.sees,
        "modalities": {"input": target.modalities, "output": ["text"]},
        "limit": {"context": target.context_length, "output": target.reply_tokens},
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "Puna",
        "env": [KEY_VARIABLE],
        "options": {"baseURL": target.openai_url},
        "models": {target.model: model},
    }
    name = f"puna/{target.model}"
    # A model that the user has set for one of these modes would override the default.
    modes = {mode: {"model": name} for mode in ("build", "plan")}
    ours = {"provider": {"puna": provider}, "model": name, "small_model": name, "agent": modes}
    settings = merged(own, ours)
    return Setup(variables={_OPENCODE_VARIABLE: json.dumps(settings)})


def _read_opencode_variable() -> JsonObject:
    return read_settings(os.fsencode(os.environ.get(_OPENCODE_VARIABLE, "")), _OPENCODE_VARIABLE)


def _qwen(target: Target, own: JsonObject) -> Setup:
    generation = {
        "contextWindowSize": target.context_length,
        "modalities": {"image": target.sees},
        "timeout": _TIMEOUT_MS,
        **({} if target.thinks else {"reasoning": False}),
    }
    model = {
        "id": target.model,
        "baseUrl": target.openai_url,
        "envKey": KEY_VARIABLE,
        "generationConfig": generation,
    }
    # No flag or variable gives the context. Ours stands in for the machine's settings file, the
    # only one that overrides the user's and whose path can be chosen.
    file = _json_file("qwen.json", merged(own, {"modelProviders": {"openai": [model]}}))
    preferred = unless_set(
        QWEN_CODE_SYSTEM_DEFAULTS_PATH=str(_qwen_system_path().with_name("system-defaults.json")),
        QWEN_CODE_MAX_OUTPUT_TOKENS=str(target.reply_tokens),
        QWEN_STREAM_MAX_LIFETIME_MS=str(_TIMEOUT_MS),
    )
    return Setup(
        flags=["--auth-type", "openai", "--model", target.model],
        variables={"QWEN_CODE_SYSTEM_SETTINGS_PATH": str(file.path)} | preferred,
        files=(file,),
    )


def _qwen_system_path() -> Path:
    is_mac = sys.platform == "darwin"
    folder = "/Library/Application Support/QwenCode" if is_mac else "/etc/qwen-code"
    return Path(os.environ.get("QWEN_CODE_SYSTEM_SETTINGS_PATH") or f"{folder}/settings.json")


def _read_qwen_system_file() -> JsonObject:
    path = _qwen_system_path()
    return read_settings(path.read_bytes(), str(path)) if path.exists() else {}


def _pi(target: Target, _own: JsonObject) -> Setup:
    model = {
        "id": target.model,
        "name": target.model,
        "reasoning": target.thinks,
        "input": target.modalities,
        "contextWindow": target.context_length,
        "maxTokens": target.reply_tokens,
        "cost": dict.fromkeys(("input", "output", "cacheRead", "cacheWrite"), 0),
    }
    provider = {
        "baseUrl": target.openai_url,
        "api": "openai-completions",
        "apiKey": f"!{_PRINT_KEY}",  # Versions differ in how a variable is named here.
        "models": [model],
    }
    # An extension adds a provider for one run, where models.json is the user's.
    source = (
        f'export default (pi) => pi.registerProvider("puna", {json.dumps(provider, indent=2)});'
    )
    file = File("pi.js", f"{source}\n")
    flags = ["--extension", str(file.path), "--provider", "puna", "--model", target.model]
    return Setup(flags=flags, files=(file,))


def _aider(target: Target, _own: JsonObject) -> Setup:
    # A project's .env overrides the environment, and often has an OPENAI_API_KEY. This provider of
    # LiteLLM's speaks the same API, with variables of its own.
    name = f"hosted_vllm/{target.model}"
    model = {
        "litellm_provider": "hosted_vllm",
        "mode": "chat",
        "max_input_tokens": target.context_length,
        "max_output_tokens": target.reply_tokens,
        "supports_vision": target.sees,
        "supports_reasoning": target.thinks,
    }
    file = _json_file("aider.json", {name: model})
    flags = [
        word for flag in ("--model", "--weak-model", "--editor-model") for word in (flag, name)
    ]
    return Setup(
        flags=[*flags, "--model-metadata-file", str(file.path)],
        variables={"HOSTED_VLLM_API_BASE": target.openai_url},
        key_variables=("HOSTED_VLLM_API_KEY",),
        files=(file,),
    )


def _json_file(name: str, settings: JsonObject) -> File:
    return File(name, f"{json.dumps(settings, indent=2)}\n")


# Each is keyed by the name of its program.
AGENTS = {
    "claude": Agent("Claude Code", "npm install -g @anthropic-ai/claude-code", _claude, 64000),
    "codex": Agent("Codex", "npm install -g @openai/codex", _codex, 32000),
    "opencode": Agent(
        "opencode",
        "npm install -g opencode-ai",
        _opencode,
        32000,
        read_replaced_settings=_read_opencode_variable,
    ),
    "qwen": Agent(
        "Qwen Code",
        "npm install -g @qwen-code/qwen-code",
        _qwen,
        64000,
        read_replaced_settings=_read_qwen_system_file,
    ),
    "pi": Agent("pi", "npm install -g @earendil-works/pi-coding-agent", _pi, 48000),
    "aider": Agent("aider", "pipx install aider-chat", _aider, 8000, needs_tools=False),
}
