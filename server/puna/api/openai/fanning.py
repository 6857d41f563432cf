"""Runs several replies for one request: `n` of them to each of its prompts."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace

from puna.api.events import ReplyEvent
from puna.errors import BusyError
from puna.service.requests import Done, GenerateRequest

NumberedEvent = tuple[int, ReplyEvent]


def variations(request: GenerateRequest, count: int) -> list[GenerateRequest]:
    """The first is the request itself. The others must not share its seed, or the model's."""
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
    """Every reply's events, with its number. One fault ends them all.

    The scheduler reads a prompt that they share once. More than it has slots for would only fill
    the queue, ahead of other clients; and where those have filled it, fewer run at once.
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
