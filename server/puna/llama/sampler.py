"""One request's chain of llama.cpp samplers."""

from __future__ import annotations  # The bindings define pointer types only for type checkers.

import ctypes
import math
import weakref
from collections.abc import Iterator

import numpy as np
from llama_cpp import llama_cpp as lib
from numpy.typing import NDArray

from puna.llama.context import Context, Logits
from puna.llama.vocabulary import Vocabulary
from puna.messages.generate import Sampling

_GREEDY_BELOW = 1e-5  # Dividing by a smaller temperature could overflow.
_MIROSTAT_CANDIDATES = 100  # This is the paper's m.
_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
_GROUPS = 2048
# A longer shortlist would often have a tie, and llama.cpp searches it once for each bias.
_MAX_SHORTLIST = 256


class Sampler:
    def __init__(self, sampling: Sampling, vocabulary: Vocabulary, prompt: list[int]) -> None:
        vocabulary.check((token for token, _ in sampling.logit_bias), "options.logit_bias")
        params = lib.llama_sampler_chain_default_params()
        params.no_perf = True
        self._chain = lib.llama_sampler_chain_init(params)
        weakref.finalize(self, lib.llama_sampler_free, self._chain)
        self._biased = np.fromiter(_biases(sampling, vocabulary), np.intp)
        # A bias can move only its own token, so the others that matter are among this many.
        leaders = _leaders(sampling, vocabulary)
        wanted = leaders + len(self._biased)
        has_shortlist = leaders and wanted <= _MAX_SHORTLIST and vocabulary.size >= 2 * _GROUPS
        self._shortlist_length = wanted if has_shortlist else 0
        self._entries = (lib.llama_token_data * _GROUPS)()
        candidates = np.frombuffer(memoryview(self._entries), _CANDIDATE)
        self._ids, self._logits = candidates["id"], candidates["logit"]
        self._array = lib.llama_token_data_array()
        self._array_pointer = ctypes.pointer(self._array)
        for stages in (_bias, _penalties, _choice):
            for stage in stages(sampling, vocabulary):
                lib.llama_sampler_chain_add(self._chain, stage)
        remembered = max(_repeat_window(sampling), _dry_window(sampling))
        for token in prompt[-remembered:] if remembered else ():
            self.accept(token)

    def accept(self, token: int) -> None:
        """Record a token that was forced or in the prompt, for the penalties."""
        lib.llama_sampler_accept(self._chain, token)

    def sample(self, context: Context, index: int) -> int:
        """Pick a token from a batch entry's logits, and remember it."""
        if self._shortlist_length:
            logits = context.logits(index)
            if (tokens := _shortlist(logits, self._shortlist_length, self._biased)) is not None:
                return self._sample_among(tokens, logits)
        return int(lib.llama_sampler_sample(self._chain, context.pointer, index))

    def _sample_among(self, tokens: NDArray[np.intp], logits: Logits) -> int:
        count, array = len(tokens), self._array
        self._ids[:count], self._logits[:count] = tokens, logits[tokens]
        # A stage may change any of these, and XTC moves the start.
        array.data, array.size, array.selected, array.sorted = self._entries, count, -1, False
        lib.llama_sampler_apply(self._chain, self._array_pointer)
        self.accept(token := int(array.data[array.selected].id))
        return token


def _shortlist(logits: Logits, length: int, biased: NDArray[np.intp]) -> NDArray[np.intp] | None:
    """A few tokens that include the `biased` and the `length` likeliest, or None if any tie.

    llama.cpp would copy and sort the whole vocabulary, which takes several times as long. Its order
    among equal logits depends on all the others, so a tie is left to it.
    """
    peaks = logits[: len(logits) // _GROUPS * _GROUPS].reshape(-1, _GROUPS).max(axis=0)
    # As this many groups reach it, so do at least this many tokens.
    peaks.partition(-length)
    if (least := peaks[-length]) == -math.inf:
        return None
    is_listed = logits >= least
    is_listed[biased] = True
    tokens: NDArray[np.intp] = is_listed.nonzero()[0]
    if len(tokens) > _GROUPS or len(set(logits[tokens].tolist())) < len(tokens):
        return None
    return tokens


def _leaders(sampling: Sampling, vocabulary: Vocabulary) -> int:
    """How many of the likeliest tokens can be picked, before any penalty. With 0, any can."""
    kept = 0 if sampling.mirostat else min(sampling.top_k, vocabulary.size)
    only_lowers = (
        sampling.repeat_penalty >= 1
        and min(sampling.presence_penalty, sampling.frequency_penalty) >= 0
    )
    # Penalties lower at most a window's worth of tokens, so the final top k are among these.
    window = max(_repeat_window(sampling), _dry_window(sampling))
    return kept + window if kept and only_lowers else 0


def _biases(sampling: Sampling, vocabulary: Vocabulary) -> dict[int, float]:
    return dict(sampling.logit_bias) | dict.fromkeys(vocabulary.suppressed(), -math.inf)


def _repeat_window(sampling: Sampling) -> int:
    is_on = sampling.repeat_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
    return sampling.repeat_last_n if is_on else 0


def _dry_window(sampling: Sampling) -> int:
    return sampling.dry_penalty_last_n if sampling.dry_multiplier else 0


def _bias(sampling: Sampling, vocabulary: Vocabulary) -> Iterator[lib.llama_sampler_p]:
    if biases := _biases(sampling, vocabulary):
        entries = [lib.llama_logit_bias(token, bias) for token, bias in biases.items()]
        array = (lib.llama_logit_bias * len(entries))(*entries)
        yield lib.llama_sampler_init_logit_bias(vocabulary.size, len(biases), array)


def _penalties(sampling: Sampling, vocabulary: Vocabulary) -> Iterator[lib.llama_sampler_p]:
    repeat_window, dry_window = _repeat_window(sampling), _dry_window(sampling)
    if (repeat_window or dry_window) and (leaders := _leaders(sampling, vocabulary)):
        # Not looking at the whole vocabulary makes sampling four times as fast.
        yield lib.llama_sampler_init_top_k(leaders)
    if repeat_window:
        yield lib.llama_sampler_init_penalties(
            vocabulary.size,
            repeat_window,
            sampling.repeat_penalty,
            sampling.frequency_penalty,
            sampling.presence_penalty,
        )
    if dry_window:
        breakers = [breaker.encode() for breaker in sampling.dry_sequence_breakers]
        yield lib.llama_sampler_init_dry(
            vocabulary.pointer,
            sampling.dry_multiplier,
            sampling.dry_base,
            sampling.dry_allowed_length,
            dry_window,
            (ctypes.c_char_p * len(breakers))(*breakers),
            len(breakers),
        )


def _choice(sampling: Sampling, vocabulary: Vocabulary) -> Iterator[lib.llama_sampler_p]:
    """The stages that pick, in llama.cpp's order. Each does nothing at its neutral value."""
    # llama.cpp reads the largest seed as "random".
    seed = lib.LLAMA_DEFAULT_SEED if sampling.seed == -1 else sampling.seed % lib.LLAMA_DEFAULT_SEED
    is_greedy = sampling.temperature < _GREEDY_BELOW
    if sampling.mirostat and not is_greedy:
        yield lib.llama_sampler_init_temp(sampling.temperature)
        tau, eta = sampling.mirostat_tau, sampling.mirostat_eta
        if sampling.mirostat == 1:
            yield lib.llama_sampler_init_mirostat(
                vocabulary.size, seed, tau, eta, _MIROSTAT_CANDIDATES
            )
        else:
            yield lib.llama_sampler_init_mirostat_v2(seed, tau, eta)
        return
    yield lib.llama_sampler_init_top_k(sampling.top_k)
    if sampling.typical_p < 1:
        # A probability of exactly 0, as a banned token has, would make llama.cpp's entropy NaN.
        yield lib.llama_sampler_init_min_p(1e-30, 1)
        yield lib.llama_sampler_init_typical(sampling.typical_p, 1)
    yield lib.llama_sampler_init_top_p(sampling.top_p, 1)
    yield lib.llama_sampler_init_min_p(sampling.min_p, 1)
    yield lib.llama_sampler_init_xtc(sampling.xtc_probability, sampling.xtc_threshold, 1, seed)
    if is_greedy:
        yield lib.llama_sampler_init_greedy()
    else:
        yield lib.llama_sampler_init_temp(sampling.temperature)
        yield lib.llama_sampler_init_dist(seed)
