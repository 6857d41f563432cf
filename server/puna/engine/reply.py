"""One request's way from logits to events."""

import time
from collections.abc import Sequence
from typing import Literal

from puna.engine.drafts import LONGEST_DRAFT, Draft, Drafter
from puna.engine.grammar.matcher import Matcher
from puna.engine.guide import Guide
from puna.engine.job import Job
from puna.engine.logprobs import score
from puna.engine.text import ReplyText
from puna.llama.context import Context, Logits
from puna.llama.sampler import Sampler
from puna.llama.vocabulary import Vocabulary
from puna.types import CacheUse, ContextFull, Delta, Finish, Generation, Logprob, text_tokens

_Ending = Literal["stop", "length", "full"]


class Reply:
    """Can be made on any thread, as setting up a sampler may take longer than a step."""

    def __init__(
        self,
        request_id: int,
        request: Generation,
        vocabulary: Vocabulary,
        matcher: Matcher | None = None,
    ) -> None:
        self.request = request
        self._vocabulary = vocabulary
        self._end_tokens = vocabulary.special.ending | request.end_tokens
        # A context shift gives it a new job, and the first one tells what the prompt cost.
        self.job = self.first_job = self._new_job(request_id, request.prompt, request.cache_use)
        text = text_tokens(request.prompt) if request.images else request.prompt
        is_drafting = request.draft_limit != 0 and request.max_tokens > 2
        self._drafter = Drafter(text) if is_drafting else None
        self._sampler = Sampler(request.sampling, vocabulary, text)
        self._guide = None
        if matcher or request.thinking_budget:
            self._guide = Guide(vocabulary, self._end_tokens, matcher, request.thinking_budget)
        # A stop string could end the reply before the grammar is satisfied.
        self._text = ReplyText(() if matcher else request.stop)
        self._prompt_logprobs: dict[int, Logprob] = {}  # by position, as a job may start again
        self._made_ns = time.perf_counter_ns()
        self._started_ns = 0
        self._prompt_read_ns = 0

    def start(self) -> None:
        self._started_ns = self._started_ns or time.perf_counter_ns()

    def shift(self, prompt: list[int]) -> None:
        """Go on after a shorter prompt. The sampler, the grammar and the text keep their state."""
        old = self.job
        self.job = self._new_job(old.id, prompt, old.cache_use)
        self.job.tokens += old.tokens[old.prompt_length :]
        self.job.drafted, self.job.accepted = old.drafted, old.accepted

    def score_prompt(self, position: int, logits: Logits) -> None:
        """`logits` are those that foretell the prompt's token at `position`."""
        token, rivals = self.job.tokens[position], self.request.top_logprobs or 0
        self._prompt_logprobs[position] = score(logits, token, rivals, self._vocabulary)

    def extend(
        self, context: Context, index: int, logits: Logits
    ) -> Sequence[Delta | Finish | ContextFull]:
        """Take the next token from a batch entry, and any that must follow it.

        A `Finish` or a `ContextFull` comes last. Raises PunaError if its grammar failed.
        """
        self._prompt_read_ns = self._prompt_read_ns or time.perf_counter_ns()
        rivals = self.request.top_logprobs
        if rivals is None:
            ending = self._append(*self._pick(context, index, logits))
            while not ending and (token := self._take_forced()) is not None:
                ending = self._append(token, is_forced=True)
        else:  # each token needs logits of its own
            own = logits.copy() if self._guide else logits
            token, is_forced = self._pick(context, index, logits)
            ending = self._append(token, is_forced, score(own, token, rivals, self._vocabulary))
        if ending and ending != "full":
            return self.finish(ending)
        delta = self._text.take() if self.request.stream else None
        return [each for each in (delta, ending and ContextFull(self.job.generated)) if each]

    def guess(self) -> None:
        """Offer a draft for the next step."""
        left = self.request.max_tokens - self.job.generated
        if limit := self.request.context_limit:
            left = min(left, limit.tokens - len(self.job.tokens))
        room = min(LONGEST_DRAFT, left - 1)
        most = self.request.draft_limit or LONGEST_DRAFT
        self.job.draft = self._drafter.propose(room, most) if self._drafter else Draft(room=room)

    def finish(self, reason: Literal["stop", "length", "memory"]) -> list[Delta | Finish]:
        self._text.close()
        delta = self._text.take()
        finish = Finish(
            reason,
            self._text.tokens,
            cached_count=self.first_job.cached,
            cached_from=self.first_job.source,
            eval_count=self.job.generated,
            # Clients divide by these two.
            prompt_eval_ns=max(1, self._prompt_read_ns - self._started_ns),
            eval_ns=max(1, time.perf_counter_ns() - self._prompt_read_ns),
            queue_ns=self._started_ns - self._made_ns,
            drafted_count=self.job.drafted,
            accepted_count=self.job.accepted,
            stop_string=self._text.stop_string,
            prompt_logprobs=tuple(self._prompt_logprobs.values()),
        )
        return [delta, finish] if delta else [finish]

    def _new_job(self, request_id: int, prompt: list[int], cache_use: CacheUse) -> Job:
        request = self.request
        return Job(
            request_id,
            list(prompt),
            request.chunk_limit or len(prompt) + request.max_tokens,
            cache_use,
            [end for end, token in enumerate(prompt, 1) if token in self._end_tokens],
            request.is_lasting,
            scores_prompt=request.scores_prompt,
            adapters=request.adapters,
            owner=request.cache_owner,
        )

    def _pick(self, context: Context, index: int, logits: Logits) -> tuple[int, bool]:
        """A token, and whether it was forced."""
        if (token := self._take_forced()) is not None:
            return token, True
        if self._guide:
            self._guide.mask(logits)
        return self._sampler.sample(context, index), False

    def _take_forced(self) -> int | None:
        token = self._guide.take_forced() if self._guide else None
        if token is not None:
            self._sampler.accept(token)
        return token

    def _append(
        self, token: int, is_forced: bool, logprob: Logprob | None = None
    ) -> _Ending | None:
        """Gives the reason, if the reply ends here."""
        guide, piece = self._guide, self._vocabulary.piece(token)
        self.job.tokens.append(token)
        if token in self._end_tokens and not is_forced:
            if guide:
                guide.accept_end()
            return "stop"
        self._text.feed(token, piece, logprob)
        if guide:
            guide.accept(token, piece)
        if self._text.stop_string or (guide and guide.is_finished):
            return "stop"
        if self._drafter:
            self._drafter.observe(token)
        if self.job.generated >= self.request.max_tokens:
            return "length"
        limit = self.request.context_limit
        return "full" if limit and len(self.job.tokens) >= limit.tokens else None
