"""A llama.cpp context: one unified KV cache for all slots, which can be rebuilt larger."""

import ctypes
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import llama_cpp
import numpy as np
from llama_cpp import llama_cpp as lib
from numpy.typing import NDArray

from puna.errors import PunaError
from puna.llama.log import transcribed
from puna.llama.model import Model
from puna.llama.positions import Grid, position_of
from puna.types import Adapter

if TYPE_CHECKING:  # only a worker with a projector loads its library
    from puna.llama.projector import Rows, Tile

Logits = NDArray[np.float32]

# Cells beyond the capacity, so that a whole block of a snapshot can be loaded to take a part of it.
_SCRATCH_CELLS = 256
_LEAST_OUTPUTS = 32  # room for drafts
_WHOLE, _PARTIAL = 0, lib.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
_ISOLATING_ATTENTION = "Flash Attention over K/V rows enabled"
_ROPE = ("rope_", "yarn_")
FLASH_ATTENTION = {
    None: lib.LLAMA_FLASH_ATTN_TYPE_AUTO,
    True: lib.LLAMA_FLASH_ATTN_TYPE_ENABLED,
    False: lib.LLAMA_FLASH_ATTN_TYPE_DISABLED,
}
_CACHE_TYPES = {"f16": lib.GGML_TYPE_F16, "q8_0": lib.GGML_TYPE_Q8_0, "q4_0": lib.GGML_TYPE_Q4_0}


class ComputeError(PunaError):
    pass


class Tokens(Protocol):
    """Consecutive tokens of one slot."""

    @property
    def slot(self) -> int: ...
    @property
    def position(self) -> int: ...
    @property
    def tokens(self) -> list[int]: ...
    @property
    def outputs(self) -> int: ...


class Context:
    """Its lengths and positions count cells. Only here is it known that llama.cpp's may not."""

    def __init__(
        self,
        model: Model,
        *,
        cells: int,
        slots: int,
        batch_size: int,
        threads: int,
        flash_attention: bool | None = None,
        cache_type: str = "f16",
        outputs: int = 0,
    ) -> None:
        self.model = model
        self.slots = slots
        self._scratch = slots  # one more sequence, through which snapshots pass
        self.adapters: tuple[Adapter, ...] = ()
        self._grids: list[Sequence[Grid]] = [()] * (slots + 1)
        self.most_outputs = max(_LEAST_OUTPUTS, slots + 1, outputs)
        self.batch_size = max(batch_size, self.most_outputs)  # or llama.cpp aborts
        self._default_threads = threads
        params = self._params = lib.llama_context_default_params()
        params.n_batch = params.n_ubatch = self.batch_size
        params.n_seq_max = slots + 1
        params.n_outputs_max = self.most_outputs  # the default takes six times the memory
        params.n_threads = params.n_threads_batch = threads
        params.flash_attn_type = FLASH_ATTENTION[flash_attention]
        params.type_k = params.type_v = _CACHE_TYPES[cache_type]
        params.kv_unified = True
        params.swa_full = True  # a window-sized cache never recycles cells that slots share
        params.no_perf = True
        self._open(cells)

    def use_threads(self, threads: int | None) -> None:
        # Compute threads spin while they wait, so more of them than cores is ruinous.
        count = min(threads or self._default_threads, self._default_threads)
        self._params.n_threads = self._params.n_threads_batch = count
        lib.llama_set_n_threads(self.pointer, count, count)

    def use_adapters(self, adapters: tuple[Adapter, ...]) -> None:
        """For the batches that follow. The model must have loaded them."""
        if adapters != self.adapters:
            count = len(adapters)
            pointers = map(self.model.adapters.pointer, adapters)
            array = (lib.llama_adapter_lora_p_ctypes * count)(*pointers)  # type: ignore[misc]
            scales = (ctypes.c_float * count)(*[1] * count)
            lib.llama_set_adapters_lora(self.pointer, array, count, scales)
            self.adapters = adapters

    def lay_out(self, slot: int, grids: Sequence[Grid]) -> None:
        """Say where the images lie in the sequence that a slot has a prefix of."""
        self._grids[slot] = grids if self.model.has_grid else ()

    def compute(self, runs: Sequence[Tokens]) -> list[int]:
        """Compute one batch, and give the index of each run's last entry."""
        batch, position = self._batch, lib.llama_pos()
        position_pointer = ctypes.pointer(position)
        lib.llama_batch_ext_clear(batch)
        last_entries = []
        for run in runs:
            first = self._position(run.slot, run.position)
            for position.value, token in enumerate(run.tokens, first):
                index = lib.llama_batch_ext_add_token(batch, run.slot, token)
                lib.llama_batch_ext_set_pos(batch, index, position_pointer)
            for entry in range(index - run.outputs + 1, index + 1):
                lib.llama_batch_ext_set_output_logits(batch, entry, True)
            last_entries.append(index)
        self._process()
        return last_entries

    def compute_tile(self, run: Tokens, tile: "Tile", rows: "Rows", offset: int) -> list[int]:
        """As `compute`, for a run whose tokens stand for a tile's `rows` from `offset` on."""
        batch, first = self._batch, self._position(run.slot, run.position - offset)
        lib.llama_batch_ext_clear(batch)
        for number in range(offset, offset + len(run.tokens)):
            row = rows[number].ctypes.data_as(ctypes.POINTER(ctypes.c_float))
            embedding = lib.llama_embd(row, 1, rows.shape[1])
            index = lib.llama_batch_ext_add_embd(batch, run.slot, embedding)
            place = tile.grid_position(first, number) if self.model.has_grid else (first + number,)
            lib.llama_batch_ext_set_pos(batch, index, (lib.llama_pos * 4)(*place))
        lib.llama_batch_ext_set_output_logits(batch, index, bool(run.outputs))
        lib.llama_set_causal_attn(self.pointer, tile.is_causal)
        try:
            self._process()
        finally:
            lib.llama_set_causal_attn(self.pointer, True)
        return [index]

    def logits(self, index: int) -> Logits:
        """A view that lasts until the next `compute`."""
        row = lib.llama_get_logits_ith(self.pointer, index)
        array_type = ctypes.c_float * self.model.vocabulary.size
        return np.frombuffer(array_type.from_address(ctypes.addressof(row.contents)), np.float32)

    def trim(self, slot: int, length: int) -> None:
        if not lib.llama_memory_seq_rm(self._memory, slot, self._position(slot, length) or -1, -1):
            raise PunaError(f"llama.cpp could not rewind a sequence to position {length}")

    def share(self, source: int, slot: int, length: int) -> None:
        # A recurrent sequence is only ever shared whole, and some abort unless that is said.
        end = -1 if self.model.is_recurrent else self._position(source, length)
        self._grids[slot] = self._grids[source]
        lib.llama_memory_seq_cp(self._memory, source, slot, -1, end)

    def copy_cells(self, slot: int, start: int, end: int) -> bytearray:
        """A range of a sequence, without its recurrent state, or windows that it has left."""
        start, end = self._position(slot, start), self._position(slot, end)
        lib.llama_memory_seq_cp(self._memory, slot, self._scratch, start, end)
        if self.model.window:  # llama.cpp leaves out what the sequence's last token cannot see
            last = lib.llama_memory_seq_pos_max(self._memory, slot)
            lib.llama_memory_seq_cp(self._memory, slot, self._scratch, last, last + 1)
        if self.model.is_recurrent:
            self._set(self._scratch, self._no_state, _PARTIAL)
        cells = self._get(self._scratch, _WHOLE)
        self.trim(self._scratch, 0)
        return cells

    def load_cells(self, slot: int, cells: bytearray, start: int, end: int) -> bool:
        """Add a range of what `copy_cells` gave to a sequence."""
        is_loaded = self._set(self._scratch, cells, _WHOLE)
        if is_loaded:
            start, end = self._position(slot, start), self._position(slot, end)
            lib.llama_memory_seq_cp(self._memory, self._scratch, slot, start, end)
        self.trim(self._scratch, 0)
        return is_loaded

    def copy_state(self, slot: int) -> bytearray:
        """A sequence's sliding window or recurrent state, as of its last token."""
        return self._get(slot, _PARTIAL)

    def load_state(self, slot: int, state: bytearray) -> bool:
        return self._set(slot, state, _PARTIAL)

    def describe(self) -> str:
        """All that the KV cache's contents depend on, besides the model and the tokens."""
        params = self._params
        rope = [getattr(params, name) for name, *_ in params._fields_ if name.startswith(_ROPE)]
        attention = params.flash_attn_type, self.isolates_sequences
        return repr((llama_cpp.__version__, params.type_k, params.type_v, attention, rope))

    def oldest_position(self, slot: int) -> int:
        return int(lib.llama_memory_seq_pos_min(self._memory, slot))

    def wipe(self) -> None:
        """Empty the cache, and zero its cells too."""
        lib.llama_memory_clear(self._memory, True)

    def grow(self, cells: int) -> None:
        """Move to a larger cache, with shared prefixes still shared. Stays put if it cannot."""
        if cells <= self.capacity:
            return
        state = (ctypes.c_uint8 * lib.llama_state_get_size(self.pointer))()
        size = lib.llama_state_get_data(self.pointer, state, len(state))
        self.close()  # first, so that the two caches never exist together
        try:
            self._open(cells)
        except PunaError as error:
            print(f"the KV cache stays at {self.capacity} tokens: {error}", file=sys.stderr)
            self._open(self.capacity)
        if lib.llama_state_set_data(self.pointer, state, size) != size:
            raise PunaError("llama.cpp could not move the KV cache to a larger one")

    def close(self) -> None:
        lib.llama_batch_ext_free(self._batch)
        lib.llama_free(self.pointer)

    def _position(self, slot: int, index: int) -> int:
        return position_of(index, self._grids[slot])

    def _process(self) -> None:
        with transcribed() as transcript:
            result = lib.llama_process(self.pointer, lib.LLAMA_PROCESS_TYPE_DECODE, self._batch)
            lib.llama_synchronize(self.pointer)  # on a GPU, so that the caller's timing is true
        if result != 0:
            raise ComputeError(f"llama.cpp failed to compute (code {result}): {transcript.cause}")

    def _get(self, slot: int, flags: int) -> bytearray:
        size = lib.llama_state_seq_get_size_ext(self.pointer, slot, flags)
        data = bytearray(size)
        array = (ctypes.c_uint8 * size).from_buffer(data)
        if lib.llama_state_seq_get_data_ext(self.pointer, array, size, slot, flags) != size:
            raise PunaError("llama.cpp could not copy a sequence out of the KV cache")
        return data

    def _set(self, slot: int, data: bytearray, flags: int) -> bool:
        array = (ctypes.c_uint8 * len(data)).from_buffer(data)
        read = lib.llama_state_seq_set_data_ext(self.pointer, array, len(data), slot, flags)
        return bool(read == len(data))

    def _open(self, cells: int) -> None:
        self._params.n_ctx = cells + _SCRATCH_CELLS
        with transcribed() as transcript:
            pointer = lib.llama_init_from_model(self.model.pointer, self._params)
        batch = lib.llama_batch_ext_init(pointer) if pointer else None
        if not pointer or not batch:
            raise PunaError(
                f"llama.cpp could not make a cache of {cells} tokens: {transcript.cause}"
            )
        memory = lib.llama_get_memory(pointer)
        if not memory:
            raise PunaError("this model has no KV cache, so it cannot generate text")
        self.pointer, self._batch, self._memory = pointer, batch, memory
        self.adapters = ()
        self.all_cells: int = lib.llama_n_ctx(pointer)
        self.capacity: int = self.all_cells - _SCRATCH_CELLS
        self._no_state = self._get(self._scratch, _PARTIAL)
        self.transcript = transcript
        self.buffers = transcript.buffers()
        self.isolates_sequences = any(_ISOLATING_ATTENTION in line for line in transcript.lines)
