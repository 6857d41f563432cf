"""The choices of a completion: `n` replies to each prompt, run together and sent as one."""

import asyncio
import time
from abc import abstractmethod
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field, replace

from puna.api.http.json_encode import JsonObject
from puna.api.http.responses import StreamEncoder
from puna.api.openai.bodies import ChoicesBody
from puna.api.shared.replies import ReplyEvent, new_id
from puna.errors import BusyError
from puna.messages.generate import Delta
from puna.service.inference.request import Done, GenerateRequest

NumberedEvent = tuple[int, ReplyEvent]


def variations(request: GenerateRequest, count: int) -> list[GenerateRequest]:
    """Return the request and copies of it, which must not share its seed or the Modelfile's."""
    seed = request.options.get("seed")
    seeds: list[float] = [-1] * (count - 1)
    if isinstance(seed, int | float) and seed != -1:
        seeds = [seed + number for number in range(1, count)]
    # The first scores the prompt for all of them.
    others = (replace(request, options=request.options | {"seed": each}) for each in seeds)
    return [request, *(replace(other, scores_prompt=False) for other in others)]


async def run_concurrently(
    reply: Callable[[GenerateRequest], AsyncGenerator[ReplyEvent]],
    requests: list[GenerateRequest],
    *,
    at_once: int,
) -> AsyncGenerator[NumberedEvent]:
    """Yield every reply's events with the reply's number. One error ends them all.

    The scheduler prefills a shared prompt once. Submitting more than it has slots for would only
    fill the queue ahead of other clients. If the queue is full, fewer run at once.
    """
    if len(requests) == 1:
        async with aclosing(reply(requests[0])) as events:
            async for event in events:
                yield 0, event
        return
    waiting = deque(enumerate(requests))
    arrivals: asyncio.Queue[NumberedEvent | Exception] = asyncio.Queue()
    working = min(at_once, len(requests))

    async def work() -> None:
        nonlocal working
        try:
            while waiting:
                number, request = waiting.popleft()
                async with aclosing(reply(request)) as events:
                    async for event in events:
                        arrivals.put_nowait((number, event))
        except Exception as error:
            if isinstance(error, BusyError) and working > 1:
                waiting.appendleft((number, request))
            else:
                arrivals.put_nowait(error)
        working -= 1

    workers = [asyncio.create_task(work()) for _ in range(working)]
    try:
        left = len(requests)
        while left:
            arrival = await arrivals.get()
            if isinstance(arrival, Exception):
                raise arrival
            left -= isinstance(arrival[1], Done)
            yield arrival
    finally:
        for worker in workers:
            worker.cancel()


@dataclass(slots=True)
class ChoiceState:
    index: int
    deltas: list[Delta] = field(default_factory=list)
    done: Done | None = None


class ChoicesEncoder(StreamEncoder[NumberedEvent]):
    """The envelope of chat and text completions."""

    ending = b"data: [DONE]\n\n"
    id_prefix: str
    chunk_kind: str
    final_kind: str

    def __init__(self, body: ChoicesBody, prompts: int = 1) -> None:
        self._n = body.n
        self._choices = [ChoiceState(index) for index in range(prompts * body.n)]
        self._unfinished = len(self._choices)
        self._streams_usage = body.stream_options.include_usage
        self._head = {
            "id": new_id(self.id_prefix),
            "object": self.chunk_kind,
            "created": int(time.time()),
            "model": body.model,
            "system_fingerprint": "fp_ollama",
        }

    @abstractmethod
    def _streamed(self, choice: ChoiceState, event: ReplyEvent) -> Iterator[JsonObject]:
        """Yield entries for `choices`, one per chunk. `choice` already includes the event."""

    @abstractmethod
    def _final(self, choice: ChoiceState) -> JsonObject: ...

    @abstractmethod
    def _empty(self, choice: ChoiceState) -> JsonObject: ...

    def encode_event(self, event: NumberedEvent) -> Iterator[JsonObject]:
        number, reply_event = event
        choice = self._choices[number]
        if isinstance(reply_event, Delta):
            choice.deltas.append(reply_event)
        elif isinstance(reply_event, Done):
            choice.done = reply_event
            self._unfinished -= 1
        yield from map(self._chunk, self._streamed(choice, reply_event))
        if self._streams_usage and not self._unfinished:
            yield self._head | {"choices": [], "usage": self._usage()}

    def final_response(self) -> JsonObject:
        choices = [self._final(choice) for choice in self._choices]
        return self._head | {"object": self.final_kind, "choices": choices, "usage": self._usage()}

    def keep_alive(self) -> JsonObject:
        unfinished = (choice for choice in self._choices if not choice.done)
        return self._chunk(self._empty(next(unfinished, self._choices[0])))

    def _chunk(self, entry: JsonObject) -> JsonObject:
        chunk = self._head | {"choices": [entry]}
        return chunk | {"usage": None} if self._streams_usage else chunk

    def _usage(self) -> JsonObject:
        """A prompt counts once. A token counts as cached only if no choice had to prefill it."""
        counts = [choice.done.counts for choice in self._choices if choice.done]
        groups = [counts[start : start + self._n] for start in range(0, len(counts), self._n)]
        prompt = sum(group[0].prompt for group in groups)
        cached = sum(min(each.cached for each in group) for group in groups)
        completion = sum(each.generated for each in counts)
        accepted = sum(each.accepted for each in counts)
        rejected = sum(each.drafted for each in counts) - accepted
        drafts = {"accepted_prediction_tokens": accepted, "rejected_prediction_tokens": rejected}
        return ({"completion_tokens_details": drafts} if accepted or rejected else {}) | {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
