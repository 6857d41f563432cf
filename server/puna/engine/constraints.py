"""Masks and forces a reply's tokens, according to its grammar and its thinking budget."""

import codecs
from collections import deque

import numpy as np

from puna.engine.grammar.matcher import GrammarMatcher
from puna.llama.context import Logits
from puna.llama.spelling import spell_with_strays
from puna.llama.vocabulary import Vocabulary
from puna.messages.generate import ThinkingBudget


class ThinkingMeter:
    """Counts a reply's thinking tokens against its budget."""

    def __init__(self, budget: ThinkingBudget) -> None:
        self._opener, self._closer = budget.opener.strip(), budget.closer.strip()
        self._reopener = budget.reopener.strip()
        self._left = budget.tokens
        self._is_open = not self._opener
        self._is_over = False  # It is true once the answer has begun.
        self._has_closed = False
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._tail = ""

    @property
    def is_spent(self) -> bool:
        """Whether to close the thinking now. The model may first finish a character or a closer."""
        if not self._is_open or self._left > 0:
            return False
        closer = self._closer
        is_closing = any(self._tail.endswith(closer[:end]) for end in range(1, len(closer)))
        is_midway = is_closing or self._decoder.getstate()[0]
        return not is_midway or -self._left >= len(closer)

    @property
    def forbids_reopening(self) -> bool:
        return self._has_closed and self._left <= 0 and not (self._is_open or self._is_over)

    def would_open(self, piece: bytes) -> bool:
        return (self._tail + piece.decode(errors="replace")).lstrip().startswith(self._opener)

    def observe(self, piece: bytes) -> None:
        if self._is_over:
            return
        self._left -= self._is_open
        text = self._tail + self._decoder.decode(piece)
        while True:
            if self._is_open:
                _, closer, rest = text.partition(self._closer)
                if not closer:
                    self._tail = text[-len(self._closer) :]
                    return
                self._is_open, self._has_closed, self._opener = False, True, self._reopener
                text = rest
            text = text.lstrip()
            if not (self._opener and text.startswith(self._opener)):
                self._is_over = not (self._opener and self._opener.startswith(text))
                self._tail = text
                return
            self._is_open, text = True, text.removeprefix(self._opener)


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
            # If a less likely token reopens the thinking after all, it is closed again at once.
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
