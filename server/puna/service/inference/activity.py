"""The replies that are under way, and the latest cache misses, for `puna top` and the log."""

import asyncio
import itertools
import logging
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from puna.catalog.model import Model
from puna.errors import PunaError
from puna.ipc.link import Inbox
from puna.messages.generate import Generation, SlotState, TokenCounts
from puna.messages.worker import ListSlots
from puna.pool.worker_client import WorkerClient
from puna.service.inference import cache_misses
from puna.service.inference.cache_misses import Cause, PromptHistory, SentPrompt, explain_miss
from puna.service.inference.prompt import Prompt
from puna.service.inference.request import GenerateRequest
from puna.tracing import Trace, current_trace

log = logging.getLogger(__name__)

_MISSES_KEPT = 32


@dataclass(frozen=True, slots=True)
class Miss:
    at: float
    model: str
    owner: str
    counts: TokenCounts
    cause: Cause


class Activity:
    def __init__(self) -> None:
        self.requests: dict[int, Tracked] = {}  # The oldest is first.
        self.misses: deque[Miss] = deque(maxlen=_MISSES_KEPT)  # The latest is first.
        self.history = PromptHistory()
        self.reports: set[asyncio.Task[None]] = set()  # The loop holds its tasks only weakly.
        self._tickets = itertools.count(1)

    @contextmanager
    def track(self, request: GenerateRequest, model: Model) -> Iterator["Tracked"]:
        ticket = next(self._tickets)
        self.requests[ticket] = Tracked(self, ticket, request, model)
        try:
            yield self.requests[ticket]
        finally:
            del self.requests[ticket]


@dataclass(slots=True)
class Tracked:
    """One reply. How far it has come is known only to its worker, which is asked by `ticket`."""

    _activity: Activity
    ticket: int
    request: GenerateRequest
    model: Model
    started_at: float = field(default_factory=time.monotonic)
    worker: WorkerClient | None = None  # It is set once the request has been submitted.
    prompt_tokens: int = 0
    _events: Inbox[Any] | None = None
    _prompt: SentPrompt | Cause = cache_misses.CACHE_OFF  # A cause is known beforehand.
    _earlier: Sequence[SentPrompt] = ()

    @property
    def is_computed(self) -> bool:
        """Whether the worker is done with it, though its client may still be reading."""
        return bool(self._events and self._events.is_complete)

    @contextmanager
    def submitted(
        self, prompt: Prompt, generation: Generation, worker: WorkerClient, events: Inbox[Any]
    ) -> Iterator[None]:
        """Leave this before `events`, as a request that they have cancelled has no slot to ask."""
        self.worker, self._events, self.prompt_tokens = worker, events, len(prompt.tokens)
        self._remember(prompt, generation, worker)
        try:
            yield
        finally:
            if self._may_miss and not events.is_complete:
                with suppress(PunaError):
                    slots = worker.child.open(ListSlots())
                    report = asyncio.create_task(self._cancelled(slots))
                    self._activity.reports.add(report)
                    report.add_done_callback(self._activity.reports.discard)

    async def finished(self, counts: TokenCounts) -> None:
        await self._report(counts, "were", current_trace())

    async def _cancelled(self, slots: Inbox[list[SlotState]]) -> None:
        """A slow turn is the one that gets cancelled, so its whole miss is reported."""
        assert self._events
        with suppress(PunaError), slots:
            for slot in await slots.next():
                # Until a token is computed, more of the prompt may yet be restored.
                is_settled = slot.kv_tokens > slot.cached_tokens
                is_shifted = slot.prompt_tokens != self.prompt_tokens
                if slot.ticket == self.ticket and is_settled and not is_shifted:
                    cached = slot.cached_tokens
                    counts = TokenCounts(self.prompt_tokens - cached, cached)
                    verb = "were" if slot.generated_tokens else "were to be"
                    await self._report(counts, verb, self._events.trace)

    def _remember(self, prompt: Prompt, generation: Generation, worker: WorkerClient) -> None:
        if generation.cache_use == "off" or generation.scores_prompt:
            return
        if self.request.context:
            self._prompt = cache_misses.TOKEN_IDS
            return
        history = self._activity.history
        scope = cache_misses.Scope(generation.cache_owner, worker.load.weights, generation.adapters)
        self._prompt = SentPrompt.of(prompt, self.request.conversation)
        self._earlier = history.of(scope) if self._may_miss else ()
        if generation.cache_use == "all":
            history.add(scope, self._prompt)

    async def _report(self, counts: TokenCounts, verb: str, trace: Trace | None) -> None:
        if counts.prefilled <= cache_misses.MIN_MISSED_TOKENS:
            return
        cause, request, name = self._prompt, self.request, self.model.name
        if isinstance(cause, SentPrompt):
            cause = await asyncio.to_thread(
                explain_miss, cause, request.conversation, self._earlier, counts
            )
        self._activity.misses.appendleft(
            Miss(time.time(), name, request.cache_owner, counts, cause)
        )
        computed = "computed again" if cause.repeated >= counts.prefilled else "computed"
        if 0 < cause.repeated < counts.prefilled:
            computed += f", {cause.repeated} of them again"
        fields = {"computed_tokens": counts.prefilled, "miss": cause.summary}
        log.info(
            "%s: cache miss: %d of %d tokens %s %s, as %s",
            *(name, counts.prefilled, counts.prompt, verb, computed, cause.clause),
            extra={"fields": fields, "trace": trace},
        )

    @property
    def _may_miss(self) -> bool:
        return self.prompt_tokens > cache_misses.MIN_MISSED_TOKENS
