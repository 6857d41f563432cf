"""Ollama publishes some families in GGUFs of its own layout, which llama.cpp cannot load."""

from typing import BinaryIO

from puna.store.dialects.families import OllamaLayout, find_ollama_layout
from puna.store.gguf_header import read_start

__all__ = ["PROJECTOR_SUFFIX", "START_BYTES", "Dialect", "find_dialect", "refusal_for_start"]

# Tensor names follow the vocabulary. Some families show only there, and this reaches past Gemma's.
START_BYTES = 16 * 2**20
PROJECTOR_SUFFIX = ".mmproj"  # of the translation that has the vision tensors


def refusal_for_start(file: BinaryIO) -> str | None:
    """Why Puna could not run the GGUF whose start is in `file`, and what to pull instead.

    None if it can, or if these bytes do not tell. The text is whole sentences, and names no model.
    """
    ollama_layout = find_ollama_layout(read_start(file, START_BYTES))
    return ollama_layout.refusal if ollama_layout and not ollama_layout.translation else None
