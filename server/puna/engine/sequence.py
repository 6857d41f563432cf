"""A request inside the worker: it turns the logits of each step into tokens, text and events."""

import math
import time
from typing import Literal

import numpy as np

from puna.engine.batching import Run
from puna.engine.constraints import Constraints
from puna.engine.detokenizer import Detokenizer
from puna.engine.grammar.matcher import GrammarMatcher
from puna.engine.job import Job
from puna.engine.speculation.draft import MAX_DRAFT, Draft
from puna.engine.speculation.lookup import NgramProposer
from puna.errors import PunaError
from puna.llama.context import Context, Logits
from puna.llama.sampler import Sampler
from puna.llama.vocabulary import Vocabulary
from puna.messages.generate import (
    CacheUse,
    ContextFull,
    Delta,
    Finish,
    Generation,
    Logprob,
    TokenCounts,
    text_tokens,
)

_Ending = Literal["stop", "length", "full"]

Event = Delta | Finish | ContextFull | PunaError
Events = list[tuple[int, Event]]


def logprob_of(logits: Logits, token: int, alternatives: int, vocabulary: Vocabulary) -> Logprob:
    peak = float(logits.max())
    total = peak + float(np.log(np.exp(logits - peak).sum()))

    def entry(choice: int) -> tuple[bytes, float]:
        logprob = max(float(logits[choice]) - total, -9999.0)  # JSON has no infinity.
        return vocabulary.piece(choice), logprob

    count = min(alternatives, len(logits))
    likeliest = np.argpartition(logits, -count)[-count:].tolist() if count else []
    likeliest.sort(key=lambda choice: -logits[choice])
    return Logprob(*entry(token), tuple(map(entry, likeliest)))


class Sequence:
    """A request's job, with its sampler, constraints, draft proposer and detokenizer.

    It is built off the step loop, because setting up a sampler may take longer than a step.
    """

    def __init__(
        self,
        request_id: int,
        request: Generation,
        vocabulary: Vocabulary,
        matcher: GrammarMatcher | None = None,
    ) -> None:
        self.request = request
        self._vocabulary = vocabulary
        self._end_tokens = vocabulary.special.ending | request.end_tokens
        # A context shift gives it a new job, and the first one tells what the prompt cost.
        self.job = self.first_job = self._new_job(request_id, request.prompt, request.cache_use)
        text = text_tokens(request.prompt) if request.images else request.prompt
        is_drafting = request.draft_limit != 0 and request.max_tokens > 2
        self._proposer = NgramProposer(text) if is_drafting else None
        self._sampler = Sampler(request.sampling, vocabulary, text)
        self._constraints = None
        if matcher or request.thinking_budget:
            self._constraints = Constraints(
                vocabulary, self._end_tokens, matcher, request.thinking_budget
            )
        # A stop string could end the reply before the grammar is satisfied.
        self._detokenizer = (
            Detokenizer(())
            if matcher
            else Detokenizer(request.stop, request.line_limits, request.answer_stops)
        )
        # The key is a position, because a preempted job may score its prompt again.
        self._prompt_logprobs: dict[int, Logprob] = {}
        self._made_ns = time.perf_counter_ns()
        self._started_ns = 0
        self._prefilled_ns = 0

    @property
    def phase_ns(self) -> int:
        """How long its prefill has run, or after that its decoding."""
        return time.perf_counter_ns() - (self._prefilled_ns or self._started_ns or self._made_ns)

    def start(self) -> None:
        self._started_ns = self._started_ns or time.perf_counter_ns()

    def shift(self, prompt: list[int]) -> None:
        """Go on after a shorter prompt. The sampler, the grammar and the text keep their state."""
        old = self.job
        self.job = self._new_job(old.id, prompt, old.cache_use)
        self.job.tokens += old.tokens[old.prompt_length :]
        self.job.drafted, self.job.accepted = old.drafted, old.accepted

    def score_prompt(self, position: int, logits: Logits) -> None:
        """`logits` are those that predict the prompt's token at `position`."""
        token, alternatives = self.job.tokens[position], self.request.top_logprobs or 0
        self._prompt_logprobs[position] = logprob_of(logits, token, alternatives, self._vocabulary)

    def sample(self, context: Context, index: int, logits: Logits) -> list[Event]:
        """Sample the next token from a batch entry, and append any forced tokens after it.

        A `Finish` or a `ContextFull` is always the last event. Raises PunaError if the grammar
        fails.
        """
        self._prefilled_ns = self._prefilled_ns or time.perf_counter_ns()
        alternatives = self.request.top_logprobs
        if alternatives is None:
            ending = self._append(*self._pick(context, index, logits))
            while not ending and (token := self._take_forced()) is not None:
                ending = self._append(token, is_forced=True)
        else:  # A forced token needs logits of its own, so only one token is taken.
            own = logits.copy() if self._constraints else logits
            token, is_forced = self._pick(context, index, logits)
            ending = self._append(
                token, is_forced, logprob_of(own, token, alternatives, self._vocabulary)
            )
        if ending and ending != "full":
            return self.finish(ending)
        delta = self._detokenizer.take() if self.request.stream else None
        return [each for each in (delta, ending and ContextFull(self.job.generated)) if each]

    def propose_draft(self) -> None:
        left = self.request.max_tokens - self.job.generated
        if limit := self.request.context_limit:
            left = min(left, limit.tokens - len(self.job.tokens))
        room, self.job.left = min(MAX_DRAFT, left - 1), left
        cap = self.request.draft_limit or MAX_DRAFT
        self.job.draft = self._proposer.propose(room, cap) if self._proposer else Draft(room=room)

    def counts(self, computed: int = 0) -> TokenCounts:
        """`computed` is how far the prefill has come, for a sequence that has generated nothing."""
        job, first = self.job, self.first_job
        prefilled = max(0, (first.prompt_length if job.generated else computed) - first.cached)
        return TokenCounts(
            prefilled, first.cached, first.source, job.generated, job.drafted, job.accepted
        )

    def finish(self, reason: Literal["stop", "length", "memory"]) -> list[Event]:
        self._detokenizer.close()
        delta = self._detokenizer.take()
        finish = Finish(
            reason,
            self._detokenizer.tokens,
            self.counts(),
            queue_ns=self._started_ns - self._made_ns,
            # Clients divide by these two.
            prefill_ns=max(1, self._prefilled_ns - self._started_ns),
            decode_ns=max(1, time.perf_counter_ns() - self._prefilled_ns),
            stop_string=self._detokenizer.stop_string,
            prompt_logprobs=tuple(self._prompt_logprobs.values()),
        )
        return [delta, finish] if delta else [finish]

    def _new_job(self, request_id: int, prompt: list[int], cache_use: CacheUse) -> Job:
        request = self.request
        caps = (request.draft_limit, request.model_draft_limit)
        return Job(
            request_id,
            list(prompt),
            request.chunk_limit or len(prompt) + request.max_tokens,
            cache_use,
            [end for end, token in enumerate(prompt, 1) if token in self._end_tokens],
            request.is_warmup,
            scores_prompt=request.scores_prompt,
            adapters=request.adapters,
            owner=request.cache_owner,
            tools_end=request.tools_end,
            guess_limit=min((cap for cap in caps if cap is not None), default=None),
        )

    def _pick(self, context: Context, index: int, logits: Logits) -> tuple[int, bool]:
        """Returns the next token, and whether it was forced."""
        if (token := self._take_forced()) is not None:
            return token, True
        if self._constraints:
            self._constraints.mask(logits)
        return self._sampler.sample(context, index), False

    def _take_forced(self) -> int | None:
        token = self._constraints.take_forced() if self._constraints else None
        if token is not None:
            self._sampler.accept(token)
        return token

    def _append(
        self, token: int, is_forced: bool, logprob: Logprob | None = None
    ) -> _Ending | None:
        """Returns the reason, if the reply ends or pauses at this token."""
        constraints, piece = self._constraints, self._vocabulary.piece(token)
        self.job.tokens.append(token)
        if token in self._end_tokens and not is_forced:
            if constraints:
                constraints.accept_end()
            return "stop"
        self._detokenizer.feed(token, piece, logprob)
        if constraints:
            constraints.accept(token, piece)
        if self._detokenizer.stop_string or (constraints and constraints.is_finished):
            return "stop"
        if self._proposer:
            self._proposer.observe(token)
        if self.job.generated >= self.request.max_tokens:
            return "length"
        limit = self.request.context_limit
        return "full" if limit and len(self.job.tokens) >= limit.tokens else None


class NotFiniteError(Exception):
    """The logits have a NaN or an infinity, which another job may have caused."""


class RunOutputs:
    """The logits of one run. They are valid until the context computes again."""

    def __init__(self, context: Context, run: Run, last_entry: int) -> None:
        self._context = context
        self._run = run
        # Adding this to a position gives its batch entry.
        self._to_entry = last_entry + 1 - run.end

    def score_prompt(self, sequence: Sequence) -> None:
        run = self._run
        for position in range(run.end - run.outputs, min(run.end, run.job.prompt_length - 1)):
            sequence.score_prompt(position + 1, self._logits(position + self._to_entry))

    def sample(self, sequence: Sequence, events: Events) -> Finish | ContextFull | PunaError | None:
        """Sample for as long as the picks agree with the draft. Returns the ending event, if any.

        Every token is the sampler's own pick, so a draft changes nothing but the time.
        """
        run, job = self._run, self._run.job
        draft_end = min(run.end, len(job.tokens) + len(job.draft.tokens))  # The rest is padding.
        job.drafted += draft_end - len(job.tokens)
        while True:
            known = len(job.tokens)
            logits = self._logits(entry := known - 1 + self._to_entry)
            try:
                new_events = sequence.sample(self._context, entry, logits)
            except PunaError as error:
                new_events = [error]
            events += [(job.id, event) for event in new_events]
            agreed_end = run.agreed_end
            job.accepted += max(0, min(agreed_end, draft_end) - known)
            if new_events and not isinstance(last := new_events[-1], Delta):
                return last
            if agreed_end < len(job.tokens):
                return None

    def _logits(self, entry: int) -> Logits:
        logits = self._context.logits(entry)
        if not math.isfinite(logits.max()):
            raise NotFiniteError
        return logits


def not_finite(job: Job) -> PunaError:
    return PunaError(
        f"the model produced NaN or infinite logits at position {len(job.tokens) - 1} "
        f"(after {job.generated} generated tokens); likely causes are a damaged or badly quantised "
        "model file, an overflow of 16-bit weights or KV cache, or a fault in the GPU backend"
    )
