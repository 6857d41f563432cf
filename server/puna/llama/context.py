"""A llama.cpp context that gives logits, with one KV cache for all slots, which can grow."""

import ctypes
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import llama_cpp
import numpy as np
from llama_cpp import llama_cpp as lib
from numpy.typing import NDArray

from puna.errors import PunaError
from puna.llama.base_context import BaseContext
from puna.llama.kernels import describe_backends, kernels_version
from puna.llama.kv_cache import KvCache
from puna.llama.model import LlamaModel

if TYPE_CHECKING:  # only a worker with a projector loads its library
    from puna.llama.projector import Rows, Tile

Logits = NDArray[np.float32]

# Cells beyond the capacity, so that a whole block of a snapshot can be loaded to take a part of it.
_SCRATCH_CELLS = 256
_LEAST_OUTPUTS = 32  # room for drafts
_ISOLATING_ATTENTION = "Flash Attention over K/V rows enabled"
_ROPE = ("rope_", "yarn_")
_CACHE_TYPES = {"f16": lib.GGML_TYPE_F16, "q8_0": lib.GGML_TYPE_Q8_0, "q4_0": lib.GGML_TYPE_Q4_0}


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
    ) -> None:
        super().__init__(model, threads, flash_attention)
        self.slots = slots
        self.most_outputs = max(_LEAST_OUTPUTS, slots + 1, outputs)
        self.batch_size = max(batch_size, self.most_outputs)  # or llama.cpp aborts
        params = self._params
        params.n_batch = params.n_ubatch = self.batch_size
        params.n_seq_max = slots + 1
        params.n_outputs_max = self.most_outputs  # the default takes six times the memory
        params.type_k = params.type_v = _CACHE_TYPES[cache_type]
        params.swa_full = True  # a window-sized cache never recycles cells that slots share
        self._open(cells)
        self.kv = KvCache(self, slots)

    def compute(self, runs: Sequence[SlotTokens]) -> list[int]:
        """Compute one batch, and give the index of each run's last entry."""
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

    def compute_tile(self, run: SlotTokens, tile: "Tile", rows: "Rows", offset: int) -> list[int]:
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
        """A view that lasts until the next `compute`."""
        row = lib.llama_get_logits_ith(self.pointer, index)
        array_type = ctypes.c_float * self.model.vocabulary.size
        return np.frombuffer(array_type.from_address(ctypes.addressof(row.contents)), np.float32)

    def describe(self) -> str:
        """All that the KV cache's contents depend on, besides the model and the tokens."""
        params = self._params
        rope = [getattr(params, name) for name, *_ in params._fields_ if name.startswith(_ROPE)]
        attention = params.flash_attn_type, self.isolates_sequences
        code = llama_cpp.__version__, kernels_version(), describe_backends(self.model.gpus)
        return repr((*code, params.type_k, params.type_v, attention, rope))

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

    def _open(self, cells: int) -> None:
        self._create(cells, _SCRATCH_CELLS)
        self.capacity = self.all_cells - _SCRATCH_CELLS
        self.isolates_sequences = self._has_logged(_ISOLATING_ATTENTION)
