"""Jinja templates that stand in for Ollama's renderers, which are built-in Go code.

Each `NAME.jinja` here writes the prompt of the renderer NAME. `context` says what they are given.
"""

import re
from functools import cache
from pathlib import Path

_FOLDER = Path(__file__).parent
_INCLUDE = re.compile(r"\{%- include '(.+)' %\}")
# Ollama names these renderers itself when it creates a model from a GGUF.
_BY_ARCHITECTURE = {
    "gemma4": "gemma4",
    "laguna": "laguna",
    "nemotron_h": "nemotron-3-nano",
    "nemotron_h_moe": "nemotron-3-nano",
    "nemotron_h_omni": "nemotron-3-nano",
}
_SMALL_GEMMA4_NAME, _LARGE_GEMMA4_NAME = re.compile("(?i)e[24]b"), re.compile("(?i)(12|26|31)b")
_LARGE_GEMMA4_PARAMETERS = 12_000_000_000


def find(renderer: str) -> str:
    """Return the source of the renderer's template, or "" if Puna has none."""
    return _expanded(_FOLDER / f"{renderer}.jinja") if renderer and renderer in names() else ""


@cache
def names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.jinja"))


def implied_renderer(architecture: str) -> str:
    return _BY_ARCHITECTURE.get(architecture, "")


def gemma4_variant(model_name: str, parameter_count: int) -> str:
    """The renderer `gemma4` has two forms. As in Ollama, a size in the model's name decides."""
    is_large = _LARGE_GEMMA4_NAME.search(model_name) or parameter_count >= _LARGE_GEMMA4_PARAMETERS
    is_small = _SMALL_GEMMA4_NAME.search(model_name) or not is_large
    return "gemma4-small" if is_small else "gemma4-large"


@cache
def _expanded(path: Path) -> str:
    """Includes are pasted in, as the sandbox has no loader and inspection reads the source."""
    source = path.read_text(encoding="utf-8").rstrip()
    return _INCLUDE.sub(lambda include: _expanded(_FOLDER / include[1]), source)
