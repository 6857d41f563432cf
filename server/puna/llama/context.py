"""A llama.cpp context that generates, and the unified KV cache that all its slots share."""

from __future__ import annotations  # The bindings define pointer types only for type checkers.

import ctypes
import re
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import llama_cpp
import numpy as np
from llama_cpp import llama_cpp as lib
from numpy.typing import NDArray

from puna.errors import PunaError
from puna.llama.base_context import BaseContext, ComputeError
from puna.llama.devices import describe_backends, kernels_version
from puna.llama.model import LlamaModel
from puna.messages.sizes import Layout

if TYPE_CHECKING:  # Only a worker with a projector loads its library.
    from puna.llama.projector import Rows, Tile

_WHOLE, _PARTIAL = 0, lib.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY

Logits = NDArray[np.float32]
Hidden = NDArray[np.float32]  # This is the last layer's output for one token.

# These cells lie beyond the capacity, so that a whole block can be loaded to use a part of it.
_SCRATCH_CELLS = 256
_MIN_OUTPUTS = 32  # This leaves room for drafts.
_PIPELINED_MICRO_BATCHES = 4  # Several GPUs overlap only within a batch of several parts.
_ISOLATING_ATTENTION = "Flash Attention over K/V rows enabled"
_WINDOW_CELLS = re.compile(r"creating +SWA KV cache, size = (\d+) cells")
_ROPE = ("rope_", "yarn_")
_CACHE_TYPES = {"f16": lib.GGML_TYPE_F16, "q8_0": lib.GGML_TYPE_Q8_0, "q4_0": lib.GGML_TYPE_Q4_0}


class Grid(NamedTuple):
    """An image under M-RoPE, whose cells from `start` to `end` span only so many `positions`."""

    start: int
    end: int
    positions: int


def position_of(index: int, grids: Sequence[Grid]) -> int:
    """The position of a cell. Inside a grid this is the grid's first, so no range splits one."""
    saved = 0
    for start, end, positions in grids:
        if index < end:
            return min(index, start) - saved
        saved += end - start - positions
    return index - saved


class KvCache:
    """Trims, shares, saves and loads sequences.

    Callers count in cells. This class converts to llama.cpp's positions, which differ under M-RoPE.
    """

    def __init__(self, context: Context, slots: int) -> None:
        if not context.memory:
            raise PunaError("this model has no KV cache, so it cannot generate text")
        self._context, self._model = context, context.model
        self._scratch = slots  # Snapshots pass through this extra sequence.
        self._grids: list[Sequence[Grid]] = [()] * (slots + 1)
        self._no_state = self._get(self._scratch, _PARTIAL)
        self._marked: tuple[int, int, bytearray] | None = None  # a slot, a length and its state

    @property
    def _memory(self) -> lib.llama_memory_t:
        """The handle changes each time that the context grows."""
        memory: lib.llama_memory_t | None = self._context.memory
        assert memory
        return memory

    def lay_out(self, slot: int, grids: Sequence[Grid]) -> None:
        """Record where the images lie in a slot's sequence."""
        self._grids[slot] = grids if self._model.has_grid else ()

    def position(self, slot: int, index: int) -> int:
        return position_of(index, self._grids[slot])

    def oldest_position(self, slot: int) -> int:
        return int(lib.llama_memory_seq_pos_min(self._memory, slot))

    def mark(self, slot: int, length: int) -> None:
        """Copy the state of a recurrent sequence, so that its next trim can come back to here."""
        self._marked = slot, length, self.copy_state(slot)

    def trim(self, slot: int, length: int) -> None:
        if self._marked and self._marked[0] == slot:
            (_, marked_length, state), self._marked = self._marked, None
            if length == marked_length and not self.load_state(slot, state):
                raise PunaError("llama.cpp could not take a batch back")
        if not lib.llama_memory_seq_rm(self._memory, slot, self.position(slot, length) or -1, -1):
            raise PunaError(f"llama.cpp could not rewind a sequence to position {length}")

    def share(self, source: int, slot: int, length: int) -> None:
        # A recurrent sequence is always shared whole, and some models abort unless the end is -1.
        end = -1 if self._model.is_recurrent else self.position(source, length)
        self._grids[slot] = self._grids[source]
        # After a trim, only the source knows which of its kept states is the current one.
        if self._context.kept_states and not self.load_state(source, self.copy_state(source)):
            raise PunaError("llama.cpp could not copy a recurrent state")
        lib.llama_memory_seq_cp(self._memory, source, slot, -1, end)
        if self._context.has_compact_window:
            self._unshare_window(slot, self.copy_state(slot))

    def unshare_windows(self) -> None:
        """Give every slot its own window, after a move to a cache whose window is compact."""
        states = [self.copy_state(slot) for slot in range(self._scratch)]
        for slot in range(self._scratch):  # Shared cells could leave no room for the copies.
            self._unshare_window(slot, self._one_cell_state(slot, self._last_position(slot)))
        for slot, state in enumerate(states):
            self._unshare_window(slot, state)

    def copy_cells(self, slot: int, start: int, end: int) -> bytearray:
        """Copy a range of a sequence, without the window or recurrent state."""
        start, end = self.position(slot, start), self.position(slot, end)
        # Loading a state replaces the one before, and llama.cpp ignores a window without cells.
        least = self._one_cell_state(slot, end - 1) if self._model.window else self._no_state
        lib.llama_memory_seq_cp(self._memory, slot, self._scratch, start, end)
        if self._model.needs_checkpoints:
            self._set(self._scratch, least, _PARTIAL)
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

    def _last_position(self, slot: int) -> int:
        return max(0, int(lib.llama_memory_seq_pos_max(self._memory, slot)))

    def _one_cell_state(self, slot: int, position: int) -> bytearray:
        """A state with only this cell of a slot's window, and no recurrent part."""
        lib.llama_memory_seq_cp(self._memory, slot, self._scratch, position, position + 1)
        if self._model.is_recurrent:
            self._set(self._scratch, self._no_state, _PARTIAL)
        state = self._get(self._scratch, _PARTIAL)
        self.trim(self._scratch, 0)
        return state

    def _unshare_window(self, slot: int, state: bytearray) -> None:
        """llama.cpp never recycles a shared cell, so shared windows would fill a compact cache."""
        if not self.load_state(slot, state):
            raise PunaError("llama.cpp could not copy a sliding window")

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


class SlotTokens(Protocol):
    """Consecutive tokens of one slot."""

    @property
    def slot(self) -> int: ...
    @property
    def position(self) -> int: ...
    @property
    def tokens(self) -> list[int]: ...
    @property
    def outputs(self) -> int: ...


class Context(BaseContext):
    def __init__(
        self,
        model: LlamaModel,
        *,
        cells: int,
        slots: int,
        batch_size: int,
        threads: int,
        flash_attention: bool | None = None,
        cache_type: str = "f16",
        outputs: int = 0,
        kept_states: int = 0,
    ) -> None:
        """A recurrent model keeps `kept_states` earlier states of each slot, if llama.cpp can."""
        super().__init__(model, threads, flash_attention)
        self.slots = slots
        self.max_outputs = max(_MIN_OUTPUTS, slots + 1, outputs)
        self.batch_size = max(batch_size, self.max_outputs)  # llama.cpp aborts if it is less.
        params = self._params
        params.n_ubatch = self.batch_size
        if model.is_pipelined and not outputs:
            self.batch_size *= _PIPELINED_MICRO_BATCHES
        params.n_batch = self.batch_size
        params.n_seq_max = slots + 1
        params.n_outputs_max = self.max_outputs  # The default takes six times the memory.
        params.type_k = params.type_v = _CACHE_TYPES[cache_type]
        params.swa_full = False
        params.n_rs_seq = kept_states if model.is_recurrent and model.can_be_saved else 0
        self._hidden_outputs_only: bool | None = None
        self._configure(params)
        self._open(cells)
        self.kept_states: int = lib.llama_n_rs_seq(self.pointer)
        self.kv = KvCache(self, slots)

    def compute(self, runs: Sequence[SlotTokens]) -> list[int]:
        """Compute one batch, and return the index of each run's last entry."""
        batch, position = self._batch, lib.llama_pos()
        position_pointer = ctypes.pointer(position)
        lib.llama_batch_ext_clear(batch)
        last_entries = []
        for run in runs:
            first = self.kv.position(run.slot, run.position)
            for position.value, token in enumerate(run.tokens, first):
                index = lib.llama_batch_ext_add_token(batch, run.slot, token)
                lib.llama_batch_ext_set_pos(batch, index, position_pointer)
            for entry in range(index - run.outputs + 1, index + 1):
                lib.llama_batch_ext_set_output_logits(batch, entry, True)
            last_entries.append(index)
        self._process()
        return last_entries

    def compute_unless(self, run: SlotTokens, is_cancelled: Callable[[], bool]) -> list[int] | None:
        """As `compute`, but the CPU stops once `is_cancelled`, and leaves the slot as it was."""
        if self.model.is_recurrent and run.position:
            self.kv.mark(run.slot, run.position)
        try:
            with self.aborting(is_cancelled):
                return self.compute([run])
        except ComputeError:
            if not is_cancelled():
                raise
        self.kv.trim(run.slot, run.position)
        return None

    def compute_tile(self, run: SlotTokens, tile: Tile, rows: Rows, offset: int) -> list[int]:
        """As `compute`, for a run whose tokens stand for a tile's `rows` from `offset` on."""
        batch, first = self._batch, self.kv.position(run.slot, run.position - offset)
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
        """A view of one entry's logits, valid until the next `compute`."""
        return _floats_at(lib.llama_get_logits_ith(self.pointer, index), self.model.token_count)

    def keep_hidden_states(self, *, outputs_only: bool) -> None:
        """Have every batch from now on keep the hidden states that MTP heads read."""
        self._hidden_outputs_only = outputs_only
        lib.llama_set_embeddings_nextn(self.pointer, True, outputs_only)

    def hidden_states(self, last_entry: int, count: int) -> list[Hidden]:
        """Copies of those of the latest batch's `count` entries up to this one."""
        first = lib.llama_get_embeddings_nextn_ith(self.pointer, last_entry + 1 - count)
        if not first:
            raise PunaError("llama.cpp gave no hidden states for the MTP heads")
        return list(_floats_at(first, count * self.model.hidden_size).reshape(count, -1).copy())

    def describe(self) -> str:
        """All that the KV cache's contents depend on, besides the model and the tokens."""
        params = self._params
        rope = [getattr(params, name) for name, *_ in params._fields_ if name.startswith(_ROPE)]
        attention = params.flash_attn_type, self.isolates_sequences
        code = llama_cpp.__version__, kernels_version(), describe_backends(self.model.gpus)
        return repr((*code, params.type_k, params.type_v, attention, rope))

    def grow(
        self,
        cells: int,
        layout: Layout | None = None,
        while_empty: Callable[[], None] = lambda: None,
    ) -> None:
        """Move to a larger cache, keeping shared prefixes shared. On failure the old size stays.

        With a `layout`, the weights move there first, to make room.
        """
        if cells <= self.capacity:
            return
        state = (ctypes.c_uint8 * lib.llama_state_get_size(self.pointer))()
        size = lib.llama_state_get_data(self.pointer, state, len(state))
        was_compact = self.has_compact_window
        self.close()  # Closing first means that the two caches never exist together.
        old_layout = self.model.layout
        try:
            self.model.move(layout or old_layout)
            self._open(cells)
        except PunaError as error:
            print(f"the KV cache stays at {self.capacity} tokens: {error}", file=sys.stderr)
            self.model.move(old_layout)
            self._open(self.capacity)
        while_empty()
        if lib.llama_state_set_data(self.pointer, state, size) != size:
            raise PunaError("llama.cpp could not move the KV cache to a larger one")
        if self.has_compact_window and not was_compact:
            self.kv.unshare_windows()

    def _configure(self, params: lib.llama_context_params) -> None:
        """A subclass may change the parameters before the context is first made."""

    def _open(self, cells: int) -> None:
        self._create(cells, _SCRATCH_CELLS)
        if self._hidden_outputs_only is not None:
            self.keep_hidden_states(outputs_only=self._hidden_outputs_only)
        self.capacity = self.all_cells - _SCRATCH_CELLS
        # Window layers need cells only for each slot's window and a batch, if that is fewer.
        window = _WINDOW_CELLS.search("".join(self.captured_log.lines))
        self.has_compact_window = bool(window and int(window[1]) < self.all_cells)
        self.isolates_sequences = self._has_logged(_ISOLATING_ATTENTION)


def _floats_at(pointer: Any, count: int) -> NDArray[np.float32]:
    array = (ctypes.c_float * count).from_address(ctypes.addressof(pointer.contents))
    return np.frombuffer(memoryview(array), np.float32)
