"""One request's way from logits to events."""

import time
from typing import Literal

import numpy as np

from puna.engine.drafts import LONGEST_DRAFT, Drafter
from puna.engine.job import Job
from puna.engine.text import ReplyText
from puna.llama.context import Context, Logits
from puna.llama.sampler import Sampler
from puna.llama.vocabulary import Vocabulary
from puna.types import Delta, Finish, Generation, Logprob


class Reply:
    """Can be made on any thread, as setting up a sampler may take longer than a step."""

    def __init__(self, request_id: int, request: Generation, vocabulary: Vocabulary) -> None:
        self.request = request
        self._vocabulary = vocabulary
        self._end_tokens = vocabulary.special.ending | request.end_tokens
        self.job = Job(
            request_id,
            list(request.prompt),
            request.chunk_limit or len(request.prompt),
            request.cache_use,
            [end for end, token in enumerate(request.prompt, 1) if token in self._end_tokens],
            request.is_lasting,
        )
        is_drafting = request.draft_limit != 0 and request.max_tokens > 2
        self._drafter = Drafter(request.prompt) if is_drafting else None
        self._sampler = Sampler(request.sampling, vocabulary, request.prompt)
        self._text = ReplyText(request.stop)
        self._started_ns = 0
        self._prompt_read_ns = 0

    def start(self) -> None:
        self._started_ns = self._started_ns or time.perf_counter_ns()

    def extend(self, context: Context, index: int, logits: Logits) -> list[Delta | Finish]:
        """Sample the next token from a batch entry. A `Finish` comes last, if the reply ended."""
        self._prompt_read_ns = self._prompt_read_ns or time.perf_counter_ns()
        token = self._sampler.sample(context, index)
        self.job.tokens.append(token)
        if token in self._end_tokens:
            return self.finish("stop")
        self._text.feed(token, self._vocabulary.piece(token), self._logprob(logits, token))
        if self._text.has_stopped:
            return self.finish("stop")
        if self.job.generated >= self.request.max_tokens:
            return self.finish("length")
        if self._drafter:
            self._drafter.observe(token)
        delta = self._text.take() if self.request.stream else None
        return [delta] if delta else []

    def guess(self) -> None:
        """Offer a draft for the next step."""
        if self._drafter:
            left = self.request.max_tokens - self.job.generated
            limit = min(self.request.draft_limit or LONGEST_DRAFT, LONGEST_DRAFT)
            self.job.draft = self._drafter.propose(min(limit, left - 1))

    def finish(self, reason: Literal["stop", "length", "memory"]) -> list[Delta | Finish]:
        self._text.close()
        delta = self._text.take()
        finish = Finish(
            reason,
            self._text.tokens,
            cached_count=self.job.cached,
            cached_from=self.job.source,
            eval_count=self.job.generated,
            # Clients divide by these two.
            prompt_eval_ns=max(1, self._prompt_read_ns - self._started_ns),
            eval_ns=max(1, time.perf_counter_ns() - self._prompt_read_ns),
        )
        return [delta, finish] if delta else [finish]

    def _logprob(self, logits: Logits, token: int) -> Logprob | None:
        """The model's own probabilities, before any sampling option has changed them."""
        if self.request.top_logprobs is None:
            return None
        peak = float(logits.max())
        total = peak + float(np.log(np.exp(logits - peak).sum()))

        def entry(choice: int, top: tuple[Logprob, ...] = ()) -> Logprob:
            logprob = max(float(logits[choice]) - total, -9999.0)  # JSON has no infinity
            return Logprob(self._vocabulary.piece(choice), logprob, top)

        count = min(self.request.top_logprobs, len(logits))
        rivals = np.argpartition(logits, -count)[-count:].tolist() if count else []
        rivals.sort(key=lambda rival: -logits[rival])
        return entry(token, tuple(map(entry, rivals)))
