"""The arithmetic on one position's logits. numpy lets go of the GIL, so threads can share it."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from puna.llama.context import Logits

# A prediction is kept as each logit's distance below the highest, in 16 bits over 32 nats. The
# rounding adds about 1e-8 to a divergence.
Packed = NDArray[np.uint16]
_FARTHEST = 2**16 - 1
_NATS_PER_STEP = np.float32(32 / _FARTHEST)
_LOWEST = np.float32(-1e4)  # for a masked logit, so that a divergence stays finite


class Prediction(NamedTuple):
    shifted: Logits  # so that the highest is 0
    top: int
    log_total: float

    @classmethod
    def of(cls, logits: Logits) -> "Prediction | None":
        """None if the logits are not finite. Some may be minus infinity, which is only a ban."""
        top = int(logits.argmax())  # which is a NaN's place, if there is one
        if not math.isfinite(logits[top]):
            return None
        shifted = logits - logits[top]
        return cls(shifted, top, math.log(np.exp(shifted).sum()))

    def loss(self, token: int) -> float:
        return self.log_total - float(self.shifted[token])

    def packed(self) -> Packed:
        distances = -np.maximum(self.shifted, _LOWEST)
        steps: Packed = np.rint(distances / _NATS_PER_STEP).clip(1, _FARTHEST).astype(np.uint16)
        steps[self.top] = 0
        return steps

    def compared_with(self, reference: Packed) -> tuple[float, bool] | None:
        """KL(reference || this), and whether their top tokens agree. None for `nothing_packed`."""
        top = int(reference.argmin())
        if reference[top]:
            return None
        shifted = reference * -_NATS_PER_STEP
        weights = np.exp(shifted)
        total = float(weights.sum())
        gap = float((weights * (shifted - np.maximum(self.shifted, _LOWEST))).sum()) / total
        return gap - math.log(total) + self.log_total, top == self.top


def nothing_packed(size: int) -> Packed:
    """What stands for logits that were not finite."""
    return np.full(size, _FARTHEST, np.uint16)
