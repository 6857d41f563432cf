"""A model file, loaded whole or for its vocabulary alone."""

import ctypes
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from llama_cpp import llama_cpp as lib

from puna.errors import PunaError
from puna.llama.log import transcribed
from puna.llama.vocabulary import Vocabulary

# Their caches abort when asked for a range of a sequence.
_INDIVISIBLE = ("deepseek4", "deepseek41", "glm5-next", "kimi-k31", "qwen4exp")


class Model:
    """Lives as long as its process: only an exit gives all of its memory back."""

    def __init__(
        self,
        path: Path,
        *,
        vocabulary_only: bool = False,
        overrides: Mapping[str, int | str] | None = None,
        gpu_layers: int = -1,
        main_gpu: int = 0,
        use_mmap: bool | None = None,
    ) -> None:
        params = lib.llama_model_default_params()
        params.vocab_only = vocabulary_only
        params.n_gpu_layers = gpu_layers
        params.main_gpu = main_gpu
        if use_mmap is not None:
            params.load_mode = lib.LLAMA_LOAD_MODE_MMAP if use_mmap else lib.LLAMA_LOAD_MODE_NONE
        if overrides:
            params.kv_overrides = _override_array(overrides)
        with transcribed() as transcript:
            pointer = lib.llama_model_load_from_file(os.fsencode(path), params)
        if not pointer:
            raise PunaError(f"llama.cpp says: {transcript.cause}")
        self.pointer = pointer
        self.vocabulary = Vocabulary(pointer)
        self.buffers = transcript.buffers()
        self.size = lib.llama_model_size(pointer)
        self.window = lib.llama_model_n_swa(pointer)
        self.is_recurrent = bool(
            lib.llama_model_is_recurrent(pointer) or lib.llama_model_is_hybrid(pointer)
        )

    @property
    def needs_checkpoints(self) -> bool:
        """Whether a saved sequence can go on only where its state was saved too."""
        return bool(self.window or self.is_recurrent)

    @property
    def can_be_saved(self) -> bool:
        text = ctypes.create_string_buffer(64)
        lib.llama_model_meta_val_str(self.pointer, b"general.architecture", text, len(text))
        return text.value.decode(errors="replace") not in _INDIVISIBLE

    @property
    def can_generate(self) -> bool:
        return not (
            lib.llama_model_has_encoder(self.pointer) or lib.llama_model_is_diffusion(self.pointer)
        )


def _override_array(overrides: Mapping[str, int | str]) -> Any:
    array = (lib.llama_model_kv_override * (len(overrides) + 1))()  # ends with an empty key
    for entry, (key, value) in zip(array, overrides.items(), strict=False):
        entry.key = key.encode()
        if isinstance(value, str):
            entry.tag, entry.value.val_str = lib.LLAMA_KV_OVERRIDE_TYPE_STR, value.encode()
        else:
            entry.tag, entry.value.val_i64 = lib.LLAMA_KV_OVERRIDE_TYPE_INT, value
    return array
