"""Learns what a batch costs on this machine, which sizes drafts and prefill chunks."""

import math
from collections import deque
from statistics import median

# This is the narrowest batch that gets the CPU's fast attention kernel.
SHORT_CHUNK = 64
# A running reply waits at most this many decode steps for its next token. Where steps are quick, a
# short chunk may make it wait longer, up to this many seconds.
_MAX_GAP_STEPS, _MAX_GAP_SECONDS = 3, 0.42
_MIN_CHUNK, _MIN_CHUNK_ALONE = 4, 32

_DEFAULT_TOKEN_COST = 0.3
# Above this cost nothing would be drafted, so no wide batch would ever correct a bad measurement.
_MAX_TOKEN_COST = 0.7
_WIDE = 8  # A batch of this many tokens shows what one more costs.
_SAMPLES = 15
_WORTH_CHANGING = math.log(1.25)


class StepCosts:
    def __init__(self, seconds_per_token: float = 1e-3, chunk_seconds: float = math.inf) -> None:
        """`seconds_per_token` is a first guess. `chunk_seconds` bounds a chunk with no decode."""
        # This is what one more token adds to a one-token step, whose time mostly goes to reading
        # the weights. It is near 0 on a GPU, and near 1 on a slow CPU.
        self.token_cost = _DEFAULT_TOKEN_COST
        self.seconds_per_token = seconds_per_token  # This is the usual speed of prefill.
        self.chunk_seconds = chunk_seconds
        # The latest chunks predict the next one best, as attention slows down along a prompt.
        self._wide_pace = seconds_per_token
        self._latest_chunk = (1, seconds_per_token)
        self._decode_steps: deque[float] = deque([4 * seconds_per_token], maxlen=3)
        self._singles: deque[float] = deque(maxlen=_SAMPLES)
        self._wides: deque[tuple[int, float]] = deque(maxlen=_SAMPLES)

    def chunk_size(self, *, beside_decode: bool) -> int:
        """The most prompt tokens that the next step should have."""
        if beside_decode:
            step, (width, seconds) = median(self._decode_steps), self._latest_chunk
            # A chunk costs a step, for reading the weights, and then this for each token.
            pace = max(min(self._wide_pace, seconds / width), (seconds - step) / width)
            short = min(SHORT_CHUNK, (_MAX_GAP_SECONDS - 2 * step) / pace)
            tokens = max(_MIN_CHUNK, short, (_MAX_GAP_STEPS - 2) * step / pace)
        else:
            tokens = max(_MIN_CHUNK_ALONE, min(self.chunk_seconds / self._wide_pace, 2**20))
        multiple = SHORT_CHUNK if tokens >= SHORT_CHUNK else _MIN_CHUNK
        return int(tokens) // multiple * multiple

    def seconds_for(self, tokens: int) -> float:
        return tokens * self._wide_pace

    def record(self, tokens: int, seconds: float, *, is_prefill: bool = False) -> None:
        if not is_prefill:
            self._decode_steps.append(seconds)
        elif tokens >= _MIN_CHUNK:
            self._latest_chunk = (tokens, seconds)
            if tokens >= _MIN_CHUNK_ALONE:
                self._wide_pace = seconds / tokens
        if tokens == 1:
            self._singles.append(seconds)
        elif tokens >= _WIDE:
            self._wides.append((tokens, seconds))
            self.seconds_per_token = median(time / width for width, time in self._wides)
        if self._wides and len(self._singles) >= 3:
            step = median(self._singles)
            added = median((time - step) / (width - 1) for width, time in self._wides)
            cost = min(max(added / step, 0.02), _MAX_TOKEN_COST)
            # With most weight types, batch widths move logits a little, so timing noise must not
            # change them.
            if abs(math.log(cost / self.token_cost)) > _WORTH_CHANGING:
                self.token_cost = cost
