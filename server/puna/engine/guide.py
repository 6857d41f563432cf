"""What a reply may say next, and what it must: by its grammar and its thinking budget."""

from collections import deque

import numpy as np

from puna.engine.grammar.matcher import GrammarMatcher
from puna.engine.stray_tokens import spell_with_strays
from puna.engine.thinking import ThinkingMeter
from puna.llama.context import Logits
from puna.llama.vocabulary import Vocabulary
from puna.types import ThinkingBudget


class Constraints:
    def __init__(
        self,
        vocabulary: Vocabulary,
        end_tokens: frozenset[int],
        matcher: GrammarMatcher | None,
        budget: ThinkingBudget | None,
    ) -> None:
        self._end_tokens = [token for token in end_tokens if 0 <= token < vocabulary.size]
        self._vocabulary = vocabulary
        self._matcher = matcher
        self._meter = ThinkingMeter(budget) if budget else None
        self._closing = spell_with_strays(vocabulary, budget.closing) if budget else []
        self._due: deque[int] = deque()

    @property
    def is_finished(self) -> bool:
        return bool(self._matcher and self._matcher.is_finished)

    def take_forced(self) -> int | None:
        """The next token, if the model has no say in it."""
        matcher = self._matcher
        if not self._due and self._meter and self._meter.is_spent:
            self._due += matcher.allowed_part(self._closing) if matcher else self._closing
        if not self._due and matcher:
            self._due += matcher.forced()
        return self._due.popleft() if self._due else None

    def mask(self, logits: Logits) -> None:
        if self._matcher:
            self._matcher.mask(logits, self._end_tokens)
        elif self._meter and self._meter.forbids_reopening:
            # If a less likely token opens it after all, it is closed again at once.
            likeliest = int(logits.argmax())
            if self._meter.would_open(self._vocabulary.piece(likeliest)):
                logits[likeliest] = -np.inf

    def accept(self, token: int, piece: bytes) -> None:
        if self._matcher:
            self._matcher.accept(token)
        if self._meter:
            self._meter.observe(piece)

    def accept_end(self) -> None:
        if self._matcher:
            self._matcher.refuse_early_end()
