"""Tracks a reply's position in its grammar, and masks the tokens that cannot follow."""

from typing import TYPE_CHECKING

import numpy as np

from puna.errors import PrivateError
from puna.llama.context import Logits
from puna.llama.spelling import stray_tokens
from puna.llama.vocabulary import Vocabulary

if TYPE_CHECKING:  # Most workers never need llguidance, and start sooner without it.
    from llguidance import LLMatcher

_MAX_CHECKED_RUN = 64


class GrammarMatcher:
    """Its methods raise PunaError if the grammar proves too complex on the way."""

    def __init__(
        self, matcher: "LLMatcher", vocabulary: Vocabulary, field: str, banned: list[int]
    ) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._strays = stray_tokens(vocabulary)
        self._field = field
        self._banned = np.array(banned, np.intp)

    @property
    def is_satisfied(self) -> bool:
        return self._matcher.is_accepting()

    @property
    def is_finished(self) -> bool:
        """Whether the grammar is satisfied and nothing more can follow."""
        return self._matcher.is_stopped() and self.is_satisfied

    def mask(self, logits: Logits, end_tokens: list[int]) -> None:
        """Rule out, in place, every token that cannot come next."""
        is_wrong = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logits)] == 0
        self._check()
        if self._strays:  # llguidance allows forced text only as the tokenizer spells it.
            is_wrong[self._alternatives(self._matcher.compute_ff_tokens()[:1])] = False
        is_wrong[self._banned] = True
        is_wrong[end_tokens] = not self.is_satisfied
        if is_wrong.all():
            raise self._error("no token of this model's can come next")
        np.putmask(logits, is_wrong, -np.inf)

    def forced(self) -> list[int]:
        """The tokens that must follow, up to where the model has another way to spell the text."""
        tokens = self._matcher.compute_ff_tokens()
        if not self._strays:
            return tokens
        tokens = tokens[:_MAX_CHECKED_RUN]
        cuts = (end for end in range(len(tokens)) if self._alternatives(tokens[: end + 1]))
        return tokens[: next(cuts, None)]

    def allowed_part(self, tokens: list[int]) -> list[int]:
        return tokens[: self._matcher.validate_tokens(tokens)]

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def refuse_early_end(self) -> None:
        if not self.is_satisfied:
            raise self._error("the model can write none of the tokens that it allows")

    def _alternatives(self, tokens: list[int]) -> list[int]:
        """The stray tokens that could stand in place of the last of these."""
        start = self._vocabulary.piece(tokens[-1])[:1] if tokens else b""
        return [
            stray
            for stray in self._strays.get(start, ())
            if self._matcher.validate_tokens([*tokens[:-1], stray]) == len(tokens)
        ]

    def _check(self) -> None:
        if self._matcher.is_error():
            raise self._error(" ".join(self._matcher.get_error().split())[:200])

    def _error(self, cause: str) -> PrivateError:
        return PrivateError(f"{self._field}: the reply could not be held to it: {cause}")
