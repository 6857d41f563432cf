"""A llama.cpp context that pools each sequence into one vector, and can be rebuilt larger."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
from llama_cpp import llama_cpp as lib
from numpy.typing import NDArray

from puna.errors import PunaError
from puna.llama.base_context import BaseContext, ComputeError
from puna.llama.footprint import footprint
from puna.llama.model import LlamaModel
from puna.messages.sizes import Footprint, Growth

VectorRows = NDArray[np.float32]

_CHUNK_TOKENS = 512
_SEQUENCES, _RECURRENT_SEQUENCES = 64, 8  # A recurrent sequence's state takes megabytes.
_FLOATS = ctypes.POINTER(ctypes.c_float)


class SequenceTokens(Protocol):
    """Consecutive tokens of one sequence."""

    @property
    def sequence(self) -> int: ...
    @property
    def start(self) -> int: ...
    @property
    def tokens(self) -> Sequence[int]: ...
    @property
    def second_text(self) -> int: ...


class EmbeddingContext(BaseContext):
    """`capacity` is the longest input that it takes now."""

    def __init__(
        self,
        model: LlamaModel,
        *,
        pooling: int,
        cells: int,
        threads: int,
        flash_attention: bool | None,
        second_segment: Callable[[Sequence[int]], VectorRows] | None = None,
    ) -> None:
        super().__init__(model, threads, flash_attention)
        self.sequences = _RECURRENT_SEQUENCES if model.is_recurrent else _SEQUENCES
        is_ranking = pooling == lib.LLAMA_POOLING_TYPE_RANK
        self.width: int = 1 if is_ranking else lib.llama_model_n_embd_out(model.pointer)
        self._second_segment = second_segment
        params = self._params
        params.embeddings = True
        params.pooling_type = pooling
        params.n_seq_max = self.sequences
        self.chunk_tokens: int | None = None
        self._open(cells)
        # Any other pooling needs all of a sequence in one batch.
        reads_last_token = is_ranking or pooling == lib.LLAMA_POOLING_TYPE_LAST
        if reads_last_token and self.memory and self._has_logged("causal_attn           = 1"):
            self.chunk_tokens = min(_CHUNK_TOKENS, self.capacity)

    def compute(self, runs: Sequence[SequenceTokens]) -> VectorRows:
        """Returns a vector for each run. A run at position 0 replaces what its sequence held."""
        lib.llama_batch_ext_clear(self._batch)
        for run in runs:
            if not run.start:
                self.forget(run.sequence)
            self._add(run)
        self._process()
        vectors = np.empty((len(runs), self.width), np.float32)
        for vector, run in zip(vectors, runs, strict=True):
            if not (pooled := lib.llama_get_embeddings_seq(self.pointer, run.sequence)):
                raise ComputeError("llama.cpp gives no embeddings for this architecture")
            ctypes.memmove(vector.ctypes.data, pooled, vector.nbytes)
        return vectors

    def forget(self, sequence: int) -> None:
        if self.memory:
            lib.llama_memory_seq_rm(self.memory, sequence, -1, -1)

    def grow(self, cells: int) -> None:
        """Rebuild the context larger, and empty. If that raises, the old size stays."""
        self.close()  # Closing first means that the two contexts never exist together.
        try:
            self._open(cells)
        except PunaError:
            self._open(self.capacity)
            raise

    def footprint(self) -> Footprint:
        measured = footprint(self)
        if self.chunk_tokens:
            return measured
        # The compute buffer holds a whole input, with a mask and maybe a score for each token pair.
        heads = lib.llama_model_n_head(self.model.pointer)
        longest: int = lib.llama_model_n_ctx_train(self.model.pointer)
        per_pair = 4 if self.has_flash_attention else 4 * (heads + 1)

        def growth(gpu: str | None) -> Growth:
            size = sum(buffer.size for buffer in self.buffers if buffer.gpu == gpu)
            computes = gpu or not measured.gpus
            return Growth(size // self.capacity + (per_pair if computes else 4) * longest)

        return replace(
            measured,
            ram_growth=growth(None),
            gpus=tuple(replace(share, growth=growth(share.name)) for share in measured.gpus),
        )

    def _add(self, run: SequenceTokens) -> None:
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

    def _open(self, cells: int) -> None:
        # llama.cpp aborts unless the sequence count divides the batch size.
        cells += -cells % self.sequences
        self._params.n_batch = self._params.n_ubatch = self.chunk_tokens or cells
        # The spare cells let short inputs run beside a long one that is computed in chunks.
        self._create(cells, self.chunk_tokens or 0)
        self.capacity = cells
