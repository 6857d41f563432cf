"""What computing costs on this machine, learned from the batches that run anyway."""

import math
from collections import deque
from statistics import median

_USUAL_TOKEN_COST = 0.3
# Above this nothing would be drafted, so no wide batch would come to correct a bad reading.
_HIGHEST_TOKEN_COST = 0.7
_WIDE = 8  # tokens
_SAMPLES = 15
_WORTH_CHANGING = math.log(1.25)


class StepCosts:
    def __init__(self) -> None:
        # What one more token adds to a step of one, which mostly pays for reading the weights. It
        # is near 0 on a GPU and near 1 on a slow CPU.
        self.token_cost = _USUAL_TOKEN_COST
        self.seconds_per_token = 1e-3  # of a prompt
        self._singles: deque[float] = deque(maxlen=_SAMPLES)
        self._wides: deque[tuple[int, float]] = deque(maxlen=_SAMPLES)

    def record(self, tokens: int, seconds: float) -> None:
        if tokens == 1:
            self._singles.append(seconds)
        elif tokens >= _WIDE:
            self._wides.append((tokens, seconds))
            self.seconds_per_token = median(time / width for width, time in self._wides)
        if self._wides and len(self._singles) >= 3:
            step = median(self._singles)
            added = median((time - step) / (width - 1) for width, time in self._wides)
            cost = min(max(added / step, 0.02), _HIGHEST_TOKEN_COST)
            # Batch widths move logits a little, so noise must not change them from run to run.
            if abs(math.log(cost / self.token_cost)) > _WORTH_CHANGING:
                self.token_cost = cost
