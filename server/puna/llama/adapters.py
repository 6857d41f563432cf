"""The LoRA adapters that are loaded beside one model's weights.

For the step loop's thread, though a read pauses it: llama.cpp adds each to a set in the model,
which it walks without a lock whenever it plans a graph.
"""

from __future__ import annotations  # the bindings define their pointers for type checkers alone

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from llama_cpp import llama_cpp as lib

from puna.errors import PunaError
from puna.llama.log import Buffer, capture_log
from puna.types import Adapter

_KEPT_UNUSED = 4


class Adapters:
    def __init__(self, model: lib.llama_model_p) -> None:
        self._model = model
        # The least recently used first.
        self._loaded: dict[Adapter, tuple[lib.llama_adapter_lora_p, list[Buffer]]] = {}
        self._held: list[Adapter] = []  # by contexts other than the engine's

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
