"""The model's own probabilities, before any option or grammar has changed them."""

import numpy as np

from puna.llama.context import Logits
from puna.llama.vocabulary import Vocabulary
from puna.types import Logprob


def logprob_of(logits: Logits, token: int, alternatives: int, vocabulary: Vocabulary) -> Logprob:
    peak = float(logits.max())
    total = peak + float(np.log(np.exp(logits - peak).sum()))

    def entry(choice: int) -> tuple[bytes, float]:
        logprob = max(float(logits[choice]) - total, -9999.0)  # JSON has no infinity
        return vocabulary.piece(choice), logprob

    count = min(alternatives, len(logits))
    likeliest = np.argpartition(logits, -count)[-count:].tolist() if count else []
    likeliest.sort(key=lambda rival: -logits[rival])
    return Logprob(*entry(token), tuple(map(entry, likeliest)))
