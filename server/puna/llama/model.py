"""A model file, loaded whole or for its vocabulary alone, and the LoRA adapters beside it."""

from __future__ import annotations  # The bindings define pointer types only for type checkers.

import ctypes
import os
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from llama_cpp import llama_cpp as lib

from puna.errors import PunaError
from puna.llama.devices import device_array, ggml_backend
from puna.llama.log import Buffer, CapturedLog, capture_log
from puna.llama.vocabulary import Vocabulary
from puna.messages.generate import Adapter
from puna.messages.sizes import Experts, Layout
from puna.messages.worker import ARCHITECTURES_WITH_HEADS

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


def _experts_pattern(experts: Collection[Experts]) -> bytes:
    """It is kept short, because llama.cpp compiles it again for every tensor."""
    layers: dict[str, list[str]] = {}
    for each in experts:
        layers.setdefault(each.kind, []).append(str(each.layer))
    names = (rf"blk\.({'|'.join(numbers)})\.{kind}\." for kind, numbers in layers.items())
    return "|".join(names).encode()


class _BufferOverride(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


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
        if adapter not in self._loaded:  # It was freed when the weights moved.
            self._loaded[adapter] = self._read(adapter)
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
        layout: Layout | None = None,
        use_mmap: bool | None = None,
        is_dry: bool = False,
        is_movable: bool = False,
        parts: Collection[Path] = (),
        with_heads: bool = False,
    ) -> None:
        """A dry model, and any context of it, allocates nothing and only reports sizes.

        `parts` are all the files of a split GGUF, which llama.cpp itself finds by their names.
        """
        self._path, self._overrides, self._use_mmap = path, overrides, use_mmap
        self._vocabulary_only, self._with_heads = vocabulary_only, with_heads
        self._kept: list[object] = []  # llama.cpp keeps pointers into its parameters.
        self._parts = parts or [path]
        self._file_state = _file_state(self._parts) if is_movable else None
        self._first_layout = layout or Layout()
        if is_movable:
            # Other threads use the vocabulary while the weights move, so a dry twin holds it.
            with ThreadPoolExecutor(1) as thread:
                twin = thread.submit(self._read, Layout(), is_dry=True)
                self._load(self._first_layout)
            self.lasting_pointer, _ = twin.result()
        else:
            self._load(self._first_layout, is_dry=is_dry)
            self.lasting_pointer = self.pointer
        pointer = self.pointer
        self.size = lib.llama_model_size(pointer)
        # With M-RoPE, an image is a grid that takes fewer positions than cells.
        self.has_grid = lib.llama_model_rope_type(pointer) in _GRID_ROPES
        self.window = lib.llama_model_n_swa(pointer)
        self.is_recurrent = bool(
            lib.llama_model_is_recurrent(pointer) or lib.llama_model_is_hybrid(pointer)
        )
        self.has_heads = (
            with_heads and self.can_run_heads and lib.llama_model_n_layer_nextn(pointer) > 0
        )
        self.hidden_size: int = lib.llama_model_n_embd_out(pointer)
        self.token_count: int = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(pointer))

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.lasting_pointer)

    @property
    def gpus(self) -> list[str]:
        return self.layout.gpus

    @property
    def is_pipelined(self) -> bool:
        """Whether llama.cpp may have several GPUs work on different parts of a batch at once."""
        return len(self.gpus) > 1 and self.layout.is_all_on_gpus(self.layers)

    @property
    def can_move(self) -> bool:
        """A move reads the files again, so none may have been removed or changed."""
        return self._file_state is not None and self._file_state == _file_state(self._parts)

    @property
    def has_moved(self) -> bool:
        return self.layout != self._first_layout

    @property
    def needs_checkpoints(self) -> bool:
        """Whether a saved sequence can go on only where its state was saved too."""
        return bool(self.window or self.is_recurrent)

    @property
    def can_be_saved(self) -> bool:
        return self.architecture() not in _INDIVISIBLE

    @property
    def can_run_heads(self) -> bool:
        return self.architecture() in ARCHITECTURES_WITH_HEADS

    @property
    def can_generate(self) -> bool:
        return not (
            lib.llama_model_has_encoder(self.pointer) or lib.llama_model_is_diffusion(self.pointer)
        )

    def without_vocabulary(self) -> dict[str, float | str]:
        """The overrides that make a dry load of this model skip its vocabulary."""
        size = self.token_count
        return {"tokenizer.ggml.model": "no_vocab", f"{self.architecture()}.vocab_size": size}

    def move(self, layout: Layout) -> None:
        """Load the weights again, elsewhere. No context may be open. A failure changes nothing."""
        if layout == self.layout:
            return
        lib.llama_model_free(self.pointer)
        try:
            self._load(layout)
        except PunaError:
            self._load(self.layout)
            raise

    def close(self) -> None:
        if self.lasting_pointer is not self.pointer:
            lib.llama_model_free(self.lasting_pointer)
        lib.llama_model_free(self.pointer)

    def architecture(self) -> str:
        text = ctypes.create_string_buffer(64)
        lib.llama_model_meta_val_str(self.pointer, b"general.architecture", text, len(text))
        return text.value.decode(errors="replace")

    def _load(self, layout: Layout, *, is_dry: bool = False) -> None:
        self.pointer, captured_log = self._read(layout, is_dry=is_dry)
        self.layout = layout
        self.buffers = captured_log.buffers()
        self.layers = sum(_PLACED in line for line in captured_log.lines)  # The output counts too.
        self.adapters = Adapters(self.pointer)

    def _read(self, layout: Layout, *, is_dry: bool) -> tuple[lib.llama_model_p, CapturedLog]:
        params = lib.llama_model_default_params()
        params.vocab_only, params.no_alloc = self._vocabulary_only, is_dry
        params.load_mtp = self._with_heads
        params.n_gpu_layers = layout.gpu_layers
        devices = device_array(layout.gpus)
        # Shares that are counts of layers divide the layers exactly.
        shares = (ctypes.c_float * lib.llama_max_devices())(*(count for _, count in layout.split))
        params.devices, params.tensor_split = ctypes.addressof(devices), shares
        in_ram = (_BufferOverride * 2)()  # An empty pattern ends the array.
        if layout.split and layout.ram_experts:
            in_ram[0].pattern = _experts_pattern(layout.ram_experts)
            in_ram[0].buffer_type = ggml_backend("cpu_buffer_type", ctypes.c_void_p)
            params.tensor_buft_overrides = ctypes.addressof(in_ram)
        self._kept += devices, shares, in_ram
        if is_dry or self._use_mmap is False:
            params.load_mode = lib.LLAMA_LOAD_MODE_NONE
        elif self._use_mmap or layout.is_paged:
            params.load_mode = lib.LLAMA_LOAD_MODE_MMAP
        # Repacking would copy the weights into memory that cannot be paged from the file.
        params.use_extra_bufts = not layout.is_paged
        if self._overrides:
            params.kv_overrides = override_array(self._overrides)
        with capture_log() as captured_log:
            pointer = lib.llama_model_load_from_file(os.fsencode(self._path), params)
        if not pointer:
            raise PunaError(f"llama.cpp says: {captured_log.cause}")
        return pointer, captured_log


def _file_state(paths: Collection[Path]) -> list[tuple[int, int, int]] | None:
    with suppress(OSError):
        return [(each.st_ino, each.st_size, each.st_mtime_ns) for each in map(Path.stat, paths)]
    return None
