"""What an agent is told, and the flags, variables and files that tell it."""

import hashlib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import json5

from puna.errors import PunaError
from puna.util.text import decode_text

JsonObject = dict[str, Any]

# The agent's commands inherit it, so it is not a variable that they may read for another service.
KEY_VARIABLE = "PUNA_AGENT_KEY"
_MAX_REPLY_TOKENS = 32000
_SECRET_NAME = re.compile(r"key|token|secret|password|header|env|command|args|url", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Target:
    """The server and the model that an agent is to use."""

    url: str
    model: str
    context_length: int
    sees: bool
    thinks: bool

    @property
    def openai_url(self) -> str:
        return f"{self.url}/v1"

    @property
    def reply_tokens(self) -> int:
        """Agents keep this much of the context free, and their defaults may exceed all of it."""
        return min(self.context_length // 4, _MAX_REPLY_TOKENS)

    @property
    def modalities(self) -> list[str]:
        return ["text", "image"] if self.sees else ["text"]


@dataclass(frozen=True, slots=True)
class File:
    """It is named by its content, so that agents on different models can run side by side."""

    name: str
    text: str

    @property
    def path(self) -> Path:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
        digest = hashlib.sha256(self.text.encode()).hexdigest()[:16]
        return cache / "puna/launch/v1" / f"{digest}-{self.name}"


@dataclass(frozen=True, slots=True, kw_only=True)
class Setup:
    """It never holds the API key, which goes only into the environment, under `key_variables`."""

    flags: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    key_variables: tuple[str, ...] = (KEY_VARIABLE,)
    files: tuple[File, ...] = ()


def unless_set(**defaults: str) -> dict[str, str]:
    return {name: value for name, value in defaults.items() if name not in os.environ}


def read_settings(data: bytes, source: str) -> JsonObject:
    """The agents allow comments and trailing commas in their settings, as JSON5 does."""
    try:
        settings = json5.loads(decode_text(data, source).strip() or "{}")
    except (ValueError, RecursionError) as error:
        cause = str(error).replace("<string>:", "line ", 1)
        raise PunaError(f"{source} must be JSON for Puna to add to it: {cause}") from None
    if not isinstance(settings, dict):
        raise PunaError(f"{source} must be a JSON object for Puna to add to it")
    return settings


def merged(base: JsonObject, additions: JsonObject) -> JsonObject:
    """The additions win. In a list they come first, where an agent that searches it finds them."""

    def joined(old: Any, new: Any) -> Any:
        if isinstance(old, dict) and isinstance(new, dict):
            return merged(old, new)
        if isinstance(old, list) and isinstance(new, list):
            return new + [each for each in old if each not in new]
        return new

    return base | {key: joined(base.get(key), value) for key, value in additions.items()}


def without_secrets(value: Any, *, is_secret: bool = False) -> Any:
    """Hides each text in the user's settings that stands under a name where keys are kept."""
    if isinstance(value, dict):
        return {
            name: without_secrets(each, is_secret=is_secret or bool(_SECRET_NAME.search(name)))
            for name, each in value.items()
        }
    if isinstance(value, list):
        return [without_secrets(each, is_secret=is_secret) for each in value]
    return "(hidden)" if is_secret and isinstance(value, str) else value
