"""A model file, loaded whole or for its vocabulary alone, and the LoRA adapters beside it."""

from __future__ import annotations  # The bindings define pointer types only for type checkers.

import ctypes
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from llama_cpp import llama_cpp as lib

from puna.errors import PunaError
from puna.llama.devices import device_array
from puna.llama.log import Buffer, capture_log
from puna.llama.vocabulary import Vocabulary
from puna.messages.generate import Adapter
from puna.messages.sizes import Split, count_layers

_KEPT_UNUSED = 4

# These architectures' caches abort when asked for a range of a sequence.
_INDIVISIBLE = ("deepseek4", "deepseek41", "glm5-next", "kimi-k31", "qwen4exp")
_GRID_ROPES = (lib.LLAMA_ROPE_TYPE_MROPE, lib.LLAMA_ROPE_TYPE_IMROPE)
_PLACED = " assigned to device "


def override_array(overrides: Mapping[str, float | str]) -> Any:
    array = (lib.llama_model_kv_override * (len(overrides) + 1))()  # An empty key ends the array.
    for entry, (key, value) in zip(array, overrides.items(), strict=False):
        entry.key = key.encode()
        if isinstance(value, str):
            entry.tag, entry.value.val_str = lib.LLAMA_KV_OVERRIDE_TYPE_STR, value.encode()
        elif isinstance(value, int):
            entry.tag, entry.value.val_i64 = lib.LLAMA_KV_OVERRIDE_TYPE_INT, value
        else:
            entry.tag, entry.value.val_f64 = lib.LLAMA_KV_OVERRIDE_TYPE_FLOAT, value
    return array


class Adapters:
    """The LoRA adapters that are loaded beside one model's weights.

    Use it from the step loop only, although a read pauses the loop: llama.cpp adds each adapter to
    a set in the model, which it walks without a lock whenever it plans a graph.
    """

    def __init__(self, model: lib.llama_model_p) -> None:
        self._model = model
        # The least recently used comes first.
        self._loaded: dict[Adapter, tuple[lib.llama_adapter_lora_p, list[Buffer]]] = {}
        self._held: list[Adapter] = []  # Contexts other than the engine's are using these.

    @property
    def buffers(self) -> list[Buffer]:
        return [buffer for _, buffers in self._loaded.values() for buffer in buffers]

    def pointer(self, adapter: Adapter) -> lib.llama_adapter_lora_p:
        return self._loaded[adapter][0]

    def load(self, wanted: Collection[Adapter], *, in_use: Collection[Adapter]) -> None:
        needed = {*wanted, *in_use, *self._held}
        unused = [each for each in self._loaded if each not in needed]
        for adapter in unused[:-_KEPT_UNUSED]:
            lib.llama_adapter_lora_free(self._loaded.pop(adapter)[0])
        for adapter in wanted:
            entry = self._loaded.pop(adapter) if adapter in self._loaded else self._read(adapter)
            self._loaded[adapter] = entry

    @contextmanager
    def holding(self, wanted: Collection[Adapter]) -> Iterator[None]:
        """Load these, and keep them loaded meanwhile."""
        self.load(wanted, in_use=self._loaded)
        self._held += wanted
        try:
            yield
        finally:
            for adapter in wanted:
                self._held.remove(adapter)

    def _read(self, adapter: Adapter) -> tuple[lib.llama_adapter_lora_p, list[Buffer]]:
        with capture_log() as captured_log:
            pointer = lib.llama_adapter_lora_init(self._model, os.fsencode(adapter.path))
        if not pointer:
            raise PunaError(
                f"the adapter {adapter.digest} could not be loaded: {captured_log.cause}"
            )
        return pointer, captured_log.buffers()


class LlamaModel:
    """Unless it is dry, a model lives as long as its process: only an exit frees all its memory."""

    def __init__(
        self,
        path: Path,
        *,
        vocabulary_only: bool = False,
        overrides: Mapping[str, float | str] | None = None,
        split: Split = (),
        use_mmap: bool | None = None,
        is_dry: bool = False,
    ) -> None:
        """A dry model, and any context of it, allocates nothing and only reports sizes."""
        params = lib.llama_model_default_params()
        params.vocab_only = vocabulary_only
        params.no_alloc = is_dry
        params.n_gpu_layers = self.gpu_layers = count_layers(split)
        self.gpus = [name for name, _ in split]
        # llama.cpp keeps these pointers. Shares that are counts of layers divide them exactly.
        self._devices = device_array(self.gpus)
        self._shares = (ctypes.c_float * lib.llama_max_devices())(*(count for _, count in split))
        params.devices, params.tensor_split = ctypes.addressof(self._devices), self._shares
        if is_dry:
            params.load_mode = lib.LLAMA_LOAD_MODE_NONE
        elif use_mmap is not None:
            params.load_mode = lib.LLAMA_LOAD_MODE_MMAP if use_mmap else lib.LLAMA_LOAD_MODE_NONE
        if overrides:
            params.kv_overrides = override_array(overrides)
        with capture_log() as captured_log:
            pointer = lib.llama_model_load_from_file(os.fsencode(path), params)
        if not pointer:
            raise PunaError(f"llama.cpp says: {captured_log.cause}")
        self.pointer = pointer
        self.vocabulary = Vocabulary(pointer)
        self.buffers = captured_log.buffers()
        # This counts the output layer too.
        self.layers = sum(_PLACED in line for line in captured_log.lines)
        self.size = lib.llama_model_size(pointer)
        self.adapters = Adapters(pointer)
        # With M-RoPE, an image is a grid that takes fewer positions than cells.
        self.has_grid = lib.llama_model_rope_type(pointer) in _GRID_ROPES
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

    def close(self) -> None:
        lib.llama_model_free(self.pointer)
