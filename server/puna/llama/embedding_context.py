"""A llama.cpp context that gives one vector for each sequence, and can be rebuilt larger."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
from llama_cpp import llama_cpp as lib
from numpy.typing import NDArray

from puna.errors import PunaError
from puna.llama.context import FLASH_ATTENTION, ComputeError
from puna.llama.log import transcribed
from puna.llama.measuring import footprint
from puna.llama.model import Model
from puna.sizes import Footprint

Vectors = NDArray[np.float32]

_CHUNK_TOKENS = 512
_SEQUENCES, _RECURRENT_SEQUENCES = 64, 8  # each of the latter has a state of megabytes
_FLOATS = ctypes.POINTER(ctypes.c_float)
_HAS_FLASH_ATTENTION = "Flash Attention enabled"


class Tokens(Protocol):
    """Consecutive tokens of one sequence."""

    @property
    def sequence(self) -> int: ...
    @property
    def start(self) -> int: ...
    @property
    def tokens(self) -> Sequence[int]: ...
    @property
    def second_text(self) -> int: ...


class EmbeddingContext:
    """`capacity` is the longest input that it takes now."""

    def __init__(
        self,
        model: Model,
        *,
        pooling: int,
        cells: int,
        threads: int,
        flash_attention: bool | None,
        second_segment: Callable[[Sequence[int]], Vectors] | None = None,
    ) -> None:
        self.model = model
        self.sequences = _RECURRENT_SEQUENCES if model.is_recurrent else _SEQUENCES
        is_ranking = pooling == lib.LLAMA_POOLING_TYPE_RANK
        self.width: int = 1 if is_ranking else lib.llama_model_n_embd_out(model.pointer)
        self._second_segment = second_segment
        self._default_threads = threads
        params = self._params = lib.llama_context_default_params()
        params.embeddings = True
        params.pooling_type = pooling
        params.n_seq_max = self.sequences
        params.n_threads = params.n_threads_batch = threads
        params.flash_attn_type = FLASH_ATTENTION[flash_attention]
        params.kv_unified = True
        params.no_perf = True
        self.chunk_tokens: int | None = None
        self._open(cells)
        # Any other pooling needs all of a sequence in one batch.
        reads_last_token = is_ranking or pooling == lib.LLAMA_POOLING_TYPE_LAST
        if reads_last_token and self._memory and self._has_logged("causal_attn           = 1"):
            self.chunk_tokens = min(_CHUNK_TOKENS, self.capacity)

    def use_threads(self, threads: int | None) -> None:
        count = min(threads or self._default_threads, self._default_threads)
        self._params.n_threads = self._params.n_threads_batch = count
        lib.llama_set_n_threads(self.pointer, count, count)

    def compute(self, runs: Sequence[Tokens]) -> Vectors:
        """A row for each run. A run that starts a sequence replaces what the sequence held."""
        lib.llama_batch_ext_clear(self._batch)
        for run in runs:
            if not run.start:
                self.forget(run.sequence)
            self._add(run)
        with transcribed() as transcript:
            result = lib.llama_process(self.pointer, lib.LLAMA_PROCESS_TYPE_DECODE, self._batch)
        if result != 0:
            raise ComputeError(f"llama.cpp failed to compute (code {result}): {transcript.cause}")
        vectors = np.empty((len(runs), self.width), np.float32)
        for vector, run in zip(vectors, runs, strict=True):
            if not (pooled := lib.llama_get_embeddings_seq(self.pointer, run.sequence)):
                raise ComputeError("llama.cpp gives no embeddings for this architecture")
            ctypes.memmove(vector.ctypes.data, pooled, vector.nbytes)
        return vectors

    def forget(self, sequence: int) -> None:
        if self._memory:
            lib.llama_memory_seq_rm(self._memory, sequence, -1, -1)

    def wipe(self) -> None:
        """Empty the cache, and zero its cells too."""
        if self._memory:
            lib.llama_memory_clear(self._memory, True)

    def grow(self, cells: int) -> None:
        """Starts empty. If it raises, the context is as large as it was."""
        self.close()  # first, so that the two never exist together
        try:
            self._open(cells)
        except PunaError:
            self._open(self.capacity)
            raise

    def footprint(self) -> Footprint:
        measured = footprint(self)
        if self.chunk_tokens:
            return measured
        # The work space holds a whole input, with a mask and perhaps a score for each two tokens.
        heads = lib.llama_model_n_head(self.model.pointer)
        longest: int = lib.llama_model_n_ctx_train(self.model.pointer)
        is_asked = self._params.flash_attn_type == FLASH_ATTENTION[True]
        per_pair = 4 if is_asked or self._has_logged(_HAS_FLASH_ATTENTION) else 4 * (heads + 1)

        def growth_per_cell(gpu: str | None) -> int:
            size = sum(buffer.size for buffer in self.buffers if buffer.gpu == gpu)
            computes = gpu or not measured.gpus
            return size // self.capacity + (per_pair if computes else 4) * longest

        return replace(
            measured,
            ram_growth_per_cell=growth_per_cell(None),
            gpus=tuple(replace(s, growth_per_cell=growth_per_cell(s.name)) for s in measured.gpus),
        )

    def close(self) -> None:
        lib.llama_batch_ext_free(self._batch)
        lib.llama_free(self.pointer)

    def _add(self, run: Tokens) -> None:
        batch, sequence, tokens = self._batch, run.sequence, run.tokens
        position = lib.llama_pos(run.start)
        position_pointer = ctypes.pointer(position)
        plain = run.second_text if self._second_segment and run.second_text else len(tokens)
        entries = [lib.llama_batch_ext_add_token(batch, sequence, each) for each in tokens[:plain]]
        if self._second_segment and plain < len(tokens):
            for row in self._second_segment(tokens[plain:]):
                embedding = lib.llama_embd(row.ctypes.data_as(_FLOATS), 1, len(row))
                entries.append(lib.llama_batch_ext_add_embd(batch, sequence, embedding))
        for position.value, entry in enumerate(entries, run.start):
            lib.llama_batch_ext_set_pos(batch, entry, position_pointer)
            lib.llama_batch_ext_set_output_embd(batch, entry, True)

    def _has_logged(self, text: str) -> bool:
        return any(text in line for line in self.transcript.lines)

    def _open(self, cells: int) -> None:
        cells += -cells % self.sequences  # llama.cpp aborts on a batch that they do not divide
        # Short inputs go on beside a long one that is being read in chunks.
        self._params.n_ctx = cells + (self.chunk_tokens or 0)
        self._params.n_batch = self._params.n_ubatch = self.chunk_tokens or cells
        with transcribed() as transcript:
            pointer = lib.llama_init_from_model(self.model.pointer, self._params)
        batch = lib.llama_batch_ext_init(pointer) if pointer else None
        if not pointer or not batch:
            raise PunaError(f"llama.cpp could not make room for {cells} tokens: {transcript.cause}")
        self.pointer, self._batch = pointer, batch
        self._memory = lib.llama_get_memory(pointer)
        self.capacity = cells
        self.all_cells: int = lib.llama_n_ctx(pointer)
        self.transcript = transcript
        self.buffers = transcript.buffers()
