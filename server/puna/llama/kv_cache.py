"""The sequences in a context's KV cache: to rewind, share, copy out and load them."""

from __future__ import annotations  # the bindings define their pointers for type checkers alone

import ctypes
from collections.abc import Sequence

from llama_cpp import llama_cpp as lib

from puna.errors import PunaError
from puna.llama.base_context import BaseContext
from puna.llama.positions import Grid, position_of

_WHOLE, _PARTIAL = 0, lib.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY


class KvCache:
    """Its lengths and indices count cells. Only here is it known that llama.cpp's may not."""

    def __init__(self, context: BaseContext, slots: int) -> None:
        if not context.memory:
            raise PunaError("this model has no KV cache, so it cannot generate text")
        self._context, self._model = context, context.model
        self._scratch = slots  # one more sequence, through which snapshots pass
        self._grids: list[Sequence[Grid]] = [()] * (slots + 1)
        self._no_state = self._get(self._scratch, _PARTIAL)

    @property
    def _memory(self) -> lib.llama_memory_t:
        """Another one each time that the context grows."""
        memory: lib.llama_memory_t | None = self._context.memory
        assert memory
        return memory

    def lay_out(self, slot: int, grids: Sequence[Grid]) -> None:
        """Say where the images lie in the sequence that a slot has a prefix of."""
        self._grids[slot] = grids if self._model.has_grid else ()

    def position(self, slot: int, index: int) -> int:
        return position_of(index, self._grids[slot])

    def oldest_position(self, slot: int) -> int:
        return int(lib.llama_memory_seq_pos_min(self._memory, slot))

    def trim(self, slot: int, length: int) -> None:
        if not lib.llama_memory_seq_rm(self._memory, slot, self.position(slot, length) or -1, -1):
            raise PunaError(f"llama.cpp could not rewind a sequence to position {length}")

    def share(self, source: int, slot: int, length: int) -> None:
        # A recurrent sequence is only ever shared whole, and some abort unless that is said.
        end = -1 if self._model.is_recurrent else self.position(source, length)
        self._grids[slot] = self._grids[source]
        lib.llama_memory_seq_cp(self._memory, source, slot, -1, end)

    def copy_cells(self, slot: int, start: int, end: int) -> bytearray:
        """A range of a sequence, without its recurrent state, or windows that it has left."""
        start, end = self.position(slot, start), self.position(slot, end)
        lib.llama_memory_seq_cp(self._memory, slot, self._scratch, start, end)
        if self._model.window:  # llama.cpp leaves out what the sequence's last token cannot see
            last = lib.llama_memory_seq_pos_max(self._memory, slot)
            lib.llama_memory_seq_cp(self._memory, slot, self._scratch, last, last + 1)
        if self._model.is_recurrent:
            self._set(self._scratch, self._no_state, _PARTIAL)
        cells = self._get(self._scratch, _WHOLE)
        self.trim(self._scratch, 0)
        return cells

    def load_cells(self, slot: int, cells: bytearray, start: int, end: int) -> bool:
        """Add a range of what `copy_cells` gave to a sequence."""
        is_loaded = self._set(self._scratch, cells, _WHOLE)
        if is_loaded:
            start, end = self.position(slot, start), self.position(slot, end)
            lib.llama_memory_seq_cp(self._memory, self._scratch, slot, start, end)
        self.trim(self._scratch, 0)
        return is_loaded

    def copy_state(self, slot: int) -> bytearray:
        """A sequence's sliding window or recurrent state, as of its last token."""
        return self._get(slot, _PARTIAL)

    def load_state(self, slot: int, state: bytearray) -> bool:
        return self._set(slot, state, _PARTIAL)

    def _get(self, slot: int, flags: int) -> bytearray:
        size = lib.llama_state_seq_get_size_ext(self._context.pointer, slot, flags)
        data = bytearray(size)
        array = (ctypes.c_uint8 * size).from_buffer(data)
        written = lib.llama_state_seq_get_data_ext(self._context.pointer, array, size, slot, flags)
        if written != size:
            raise PunaError("llama.cpp could not copy a sequence out of the KV cache")
        return data

    def _set(self, slot: int, data: bytearray, flags: int) -> bool:
        array = (ctypes.c_uint8 * len(data)).from_buffer(data)
        read = lib.llama_state_seq_set_data_ext(
            self._context.pointer, array, len(data), slot, flags
        )
        return bool(read == len(data))
