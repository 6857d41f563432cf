"""Learns what a batch costs on this machine, which sizes drafts and prefill chunks."""

import math
from bisect import bisect_left
from collections import deque
from statistics import median, median_low

# This is the narrowest batch that gets the CPU's fast attention kernel.
SHORT_CHUNK = 64
# A running reply waits at most this many decode steps for its next token. Where steps are quick, a
# short chunk may make it wait longer, up to this many seconds.
_MAX_GAP_STEPS, _MAX_GAP_SECONDS = 3, 0.42
_MIN_CHUNK, _MIN_CHUNK_ALONE = 4, 32

_FIRST_TOKEN_COST = 0.15  # Until it is measured, one more token adds this share to a step.
# Twice the widest step so far is taken to add at least this share. Once that step has often been
# taken, the next doubling is exempt, so that it gets tried.
_LEAST_DOUBLING_COST = 0.4
_SAMPLES = 7
_FORGET_EVERY = 128  # After this many steps, each width loses its oldest sample.


class WidthCosts:
    """What a decode step costs for each number of tokens, learned from decode steps alone.

    A step's time also drifts with the length of its sequences and with the machine's load. So each
    width is measured against the steps just before it, and its cost is in a unit that drifts too.
    """

    def __init__(self, step_seconds: float) -> None:
        self.unit_seconds = step_seconds
        self._samples: dict[int, deque[float]] = {1: deque([1.0], maxlen=_SAMPLES)}
        self._costs: dict[int, float] = {}
        self._recent: deque[tuple[int, float]] = deque(maxlen=3)  # tokens and seconds
        self._runs = self._steps = self._steps_at_widest = 0

    def of(self, tokens: int) -> float:
        if tokens not in self._costs:
            self._costs[tokens] = self._estimate(tokens)
        return self._costs[tokens]

    def record(self, runs: int, tokens: int, seconds: float) -> None:
        if runs != self._runs:  # Other sequences cost other times to attend to.
            self._runs = runs
            self._recent.clear()
        if tokens >= (widest := max(self._samples)):
            self._steps_at_widest = self._steps_at_widest + 1 if tokens == widest else 0
        if any(width != tokens for width, _ in self._recent):
            # The estimate counts as a sample, so that one slow step does not rule a width out.
            first = deque([self.of(tokens)], maxlen=_SAMPLES)
            self._samples.setdefault(tokens, first).append(seconds / self.unit_seconds)
            self._costs.clear()
        self._recent.append((tokens, seconds))
        self.unit_seconds = median_low(time / self.of(width) for width, time in self._recent)
        self._steps += 1
        if self._steps_at_widest == _SAMPLES:
            self._costs.clear()
        if self._steps % _FORGET_EVERY == 0:
            self._forget()

    def _estimate(self, tokens: int) -> float:
        if tokens in self._samples:
            return median_low(self._samples[tokens])
        widths = sorted(self._samples)
        if len(widths) == 1:
            return self.of(1) * (1 + _FIRST_TOKEN_COST * (tokens - 1))
        if tokens > (widest := widths[-1]):
            # A CPU's first few tokens are nearly free, which says nothing of what many would cost.
            slope = max(0, self._slope(1, widest))
            least = _LEAST_DOUBLING_COST * self.of(widest) / widest
            near = min(tokens - widest, widest) if self._steps_at_widest >= _SAMPLES else 0
            return self.of(widest) + slope * near + max(slope, least) * (tokens - widest - near)
        index = bisect_left(widths, tokens)
        low, high = widths[index - 1], widths[index]
        return self.of(low) + max(0, self._slope(low, high)) * (tokens - low)

    def _slope(self, low: int, high: int) -> float:
        return (self.of(high) - self.of(low)) / (high - low)

    def _forget(self) -> None:
        """A width that once seemed too slow is never used, so only this gets it measured again."""
        for width, samples in list(self._samples.items()):
            if len(samples) > 1:
                samples.popleft()
            elif width > 1 and all(width != recent for recent, _ in self._recent):
                del self._samples[width]
        self._costs.clear()


class StepCosts:
    def __init__(self, seconds_per_token: float = 1e-3, chunk_seconds: float = math.inf) -> None:
        """`seconds_per_token` is a first guess. `chunk_seconds` bounds a chunk with no decode."""
        # The latest chunks predict the next one best, as attention slows down along a prompt.
        self.seconds_per_token = seconds_per_token
        self.chunk_seconds = chunk_seconds
        self.widths = WidthCosts(4 * seconds_per_token)
        self._latest_chunk = (1, seconds_per_token)
        self._decode_steps: deque[float] = deque([4 * seconds_per_token], maxlen=3)

    def chunk_size(self, *, beside_decode: bool) -> int:
        """The most prompt tokens that the next step should have."""
        if beside_decode:
            step, (width, seconds) = median(self._decode_steps), self._latest_chunk
            # A chunk costs a step, for reading the weights, and then this for each token.
            pace = max(min(self.seconds_per_token, seconds / width), (seconds - step) / width)
            short = min(SHORT_CHUNK, (_MAX_GAP_SECONDS - 2 * step) / pace)
            tokens = max(_MIN_CHUNK, short, (_MAX_GAP_STEPS - 2) * step / pace)
        else:
            tokens = max(_MIN_CHUNK_ALONE, min(self.chunk_seconds / self.seconds_per_token, 2**20))
        multiple = SHORT_CHUNK if tokens >= SHORT_CHUNK else _MIN_CHUNK
        return int(tokens) // multiple * multiple

    def seconds_for(self, tokens: int) -> float:
        return tokens * self.seconds_per_token

    def record(
        self, tokens: int, seconds: float, *, runs: int = 1, is_prefill: bool = False
    ) -> None:
        if not is_prefill:
            self._decode_steps.append(seconds)
            self.widths.record(runs, tokens, seconds)
        elif tokens >= _MIN_CHUNK:
            self._latest_chunk = (tokens, seconds)
            if tokens >= _MIN_CHUNK_ALONE:
                self.seconds_per_token = seconds / tokens
