"""Plain English of any length, as hard to predict at its end as near its start.

A text that repeated itself would be copied, and a real one has easy and hard parts. In this one, a
rise in perplexity is the model's doing.
"""

import random

_FILLER_PARTS = (
    ("On Monday", "At dawn", "That evening", "After lunch", "In the spring", "The next day"),
    ("the baker", "a young teacher", "the old captain", "my neighbour", "the doctor", "a farmer"),
    ("carried", "found", "sold", "painted", "repaired", "borrowed", "left", "opened"),
    ("a wooden box", "the blue bicycle", "two baskets", "a heavy book", "the broken clock"),
    ("near the river", "at the market", "behind the school", "in the garden", "by the station"),
    ("and went home.", "before it rained.", "while the children slept.", "and told nobody."),
)


def filler(words: int) -> str:
    """At least this many words, and the same ones every time."""
    dice = random.Random(0)
    sentences = (
        " ".join(map(dice.choice, _FILLER_PARTS)) for _ in range(words // len(_FILLER_PARTS) + 1)
    )
    return " ".join(sentences)
