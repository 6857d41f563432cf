"""The second context of a worker, in which a draft model or MTP heads make their guesses."""

from __future__ import annotations  # The bindings define pointer types only for type checkers.

import ctypes
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from llama_cpp import llama_cpp as lib

from puna.errors import PunaError
from puna.llama.context import Context, Hidden
from puna.llama.model import LlamaModel

_MIN_CELLS, _CELLS_PER_SLOT = 2048, 256
_BATCH_SIZE = 256
_MIN_LENGTH = 64  # A lane needs this much for its opening, its latest part and the guesses.
_MAX_PADDING = 128  # Two vocabularies may differ by this many unused entries at their ends.
_NEGLIGIBLE = 9  # A logit this far below the highest adds nothing to the sum of probabilities.
_SHARE_OF_OWN_HEADS = 0.1
_SHARING_HEADS = "gemma4-assistant"


class DraftRun(NamedTuple):
    slot: int
    position: int
    tokens: list[int]
    hidden: Sequence[Hidden] = ()  # Heads take one with each token.

    @property
    def end(self) -> int:
        return self.position + len(self.tokens)


class Guess(NamedTuple):
    token: int
    confidence: float
    hidden: Sequence[Hidden]  # Heads give one, to go with this token.


class DraftContext(Context):
    """It owns its model, unless that is the main one. Its cache never grows."""

    def __init__(self, model: LlamaModel, main: Context, *, is_heads: bool) -> None:
        self.main, self.is_heads = main, is_heads
        self.shares_cache = is_heads and model.architecture() == _SHARING_HEADS
        self.is_recurrent = model.is_recurrent and not is_heads  # Heads are attention layers.
        self.owns_model = model is not main.model
        # Until it has been measured, a guess is taken to cost this share of a step.
        self.share_of_step = (
            model.size / main.model.size if self.owns_model else _SHARE_OF_OWN_HEADS
        )
        _check_fit(model, main.model, is_heads)
        self._known_tokens = min(model.token_count, main.model.token_count)
        # A model with learned positions has none past its trained length, and llama.cpp aborts.
        self.max_length: int = max(_MIN_LENGTH, lib.llama_model_n_ctx_train(model.pointer))
        cells = max(_MIN_CELLS, _CELLS_PER_SLOT * main.slots)
        super().__init__(
            model,
            cells=main.capacity if self.shares_cache else cells,
            slots=main.slots * (2 if self.is_recurrent else 1),
            batch_size=main.micro_batch_size if self.shares_cache else _BATCH_SIZE,
            threads=1,
            outputs=main.max_outputs,
        )
        if is_heads:
            self.keep_hidden_states(outputs_only=True)
            main.keep_hidden_states(outputs_only=self.shares_cache)

    def read(self, run: DraftRun) -> None:
        self._compute([run], wants_logits=False)

    def guess(self, runs: Sequence[DraftRun]) -> list[Guess]:
        """The likeliest token after each run."""
        guesses = []
        for entry in self._compute(runs, wants_logits=True):
            logits = self.logits(entry)[: self._known_tokens]
            token = int(logits.argmax())
            if not math.isfinite(peak := float(logits[token])):
                raise PunaError("it produced NaN or infinite logits")
            confidence = 1 / float(np.exp(logits[logits >= peak - _NEGLIGIBLE] - peak).sum())
            hidden = self.hidden_states(entry, 1) if self.is_heads else ()
            guesses.append(Guess(token, confidence, hidden))
        return guesses

    def close(self) -> None:
        super().close()
        if self.owns_model:
            self.model.close()

    def _configure(self, params: lib.llama_context_params) -> None:
        main = self.main._params
        params.flash_attn_type = main.flash_attn_type
        params.swa_full = not self.shares_cache  # So a window can go back over many guesses.
        if self.is_heads:
            params.ctx_type = lib.LLAMA_CONTEXT_TYPE_MTP
        if self.shares_cache:
            params.ctx_other = self.main.pointer
            params.type_k, params.type_v = main.type_k, main.type_v
        # Its batches run between the main context's, so they count as the same work.
        self._max_threads, self._thread_budget = self.main._max_threads, self.main._thread_budget

    def _compute(self, runs: Sequence[DraftRun], *, wants_logits: bool) -> list[int]:
        batch, position = self._batch, lib.llama_pos()
        position_pointer = ctypes.pointer(position)
        lib.llama_batch_ext_clear(batch)
        last_entries = []
        for run in runs:
            for offset, token in enumerate(run.tokens):
                position.value = run.position + offset
                known = token if token < self._known_tokens else 0
                if (index := lib.llama_batch_ext_add_token(batch, run.slot, known)) < 0:
                    raise PunaError("its batch is full")
                lib.llama_batch_ext_set_pos(batch, index, position_pointer)
                if run.hidden:
                    row = run.hidden[offset]
                    start = row.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
                    lib.llama_batch_ext_set_embd_state(
                        batch, index, lib.llama_embd(start, 1, len(row))
                    )
            lib.llama_batch_ext_set_output_logits(batch, index, wants_logits)
            last_entries.append(index)
        self._asked_threads = self.main._asked_threads
        self._process()
        return last_entries


def _check_fit(model: LlamaModel, main: LlamaModel, is_heads: bool) -> None:
    """llama.cpp would end the process over some of these."""
    if not model.can_generate:
        raise PunaError("it is not a model that generates text")
    if abs(model.token_count - main.token_count) > _MAX_PADDING:
        raise PunaError(f"it has {model.token_count} tokens, and the model has {main.token_count}")
    if is_heads and not model.has_heads:
        raise PunaError("its MTP heads could not be loaded")
    if is_heads and model.hidden_size != main.hidden_size:
        raise PunaError("its MTP heads were made for a model of another size")
    if is_heads and model.architecture().removesuffix("-assistant") != main.architecture():
        raise PunaError("its MTP heads were made for another architecture")
