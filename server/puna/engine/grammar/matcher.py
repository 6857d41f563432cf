"""One reply's place in its grammar."""

from typing import TYPE_CHECKING

import numpy as np

from puna.errors import PunaError
from puna.llama.context import Logits

if TYPE_CHECKING:  # most workers never need it, and start sooner without
    from llguidance import LLMatcher


class Matcher:
    """Its methods raise PunaError if the grammar proves too complex on the way."""

    def __init__(self, matcher: "LLMatcher", field: str, banned: list[int]) -> None:
        self._matcher = matcher
        self._field = field
        self._banned = np.array(banned, np.intp)

    @property
    def is_satisfied(self) -> bool:
        return self._matcher.is_accepting()

    @property
    def is_finished(self) -> bool:
        """Nothing more can follow."""
        return self._matcher.is_stopped() and self.is_satisfied

    def mask(self, logits: Logits, end_tokens: list[int]) -> None:
        """Rule out, in place, every token that cannot come next."""
        is_wrong = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logits)] == 0
        self._check()
        is_wrong[self._banned] = True
        is_wrong[end_tokens] = not self.is_satisfied
        if is_wrong.all():
            raise self._fault("no token of this model's can come next")
        np.putmask(logits, is_wrong, -np.inf)

    def forced(self) -> list[int]:
        return self._matcher.compute_ff_tokens()

    def allowed_part(self, tokens: list[int]) -> list[int]:
        return tokens[: self._matcher.validate_tokens(tokens)]

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def refuse_early_end(self) -> None:
        if not self.is_satisfied:
            raise self._fault("the model can write none of the tokens that it allows")

    def _check(self) -> None:
        if self._matcher.is_error():
            raise self._fault(" ".join(self._matcher.get_error().split())[:200])

    def _fault(self, cause: str) -> PunaError:
        return PunaError(f"{self._field}: the reply could not be held to it: {cause}")
