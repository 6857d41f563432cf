"""What is timed. Each workload gives seconds, and in one round all servers get the same prompts."""

import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from bench.clients import Timing
from bench.servers import Running

_PEOPLE = (
    "ferryman",
    "beekeeper",
    "surveyor",
    "baker",
    "astronomer",
    "shepherd",
    "printer",
    "judge",
)
_DEEDS = ("mended", "counted", "carried", "painted", "sold", "measured", "found", "described")
_THINGS = ("the old bridge", "a box of maps", "the winter stores", "two brass lamps", "her boat")
_TIMES = ("before the rain", "at first light", "during the fair", "late in the autumn", "on Monday")
_PINGS = 40


@dataclass(frozen=True, slots=True)
class Workload:
    name: str
    target: float  # the least ratio to the best peer
    run: Callable[[Running, random.Random], float]


def _document(dice: random.Random, words: int) -> str:
    text: list[str] = []
    while len(text) < words:
        parts = map(dice.choice, (_PEOPLE, _DEEDS, _THINGS, _TIMES))
        text += f"The {' '.join(parts)}.".split()
    return " ".join(text[:words])


def _story(person: str, dice: random.Random) -> str:
    return f"Write a long story about a {person} who {dice.choice(_DEEDS)} {dice.choice(_THINGS)}."


def _whole(server: Running, prompt: str, tokens: int) -> Timing:
    timing = server.chat(prompt, tokens)
    if timing.tokens < tokens // 2:
        raise RuntimeError(f"the reply ended after {timing.tokens} of {tokens} tokens")
    return timing


def _single(server: Running, dice: random.Random) -> float:
    return _whole(server, _story(dice.choice(_PEOPLE), dice), 96).per_token


def _prefill(server: Running, dice: random.Random) -> float:
    return server.chat(f"Summarise this diary.\n\n{_document(dice, 1000)}", 1).first_token


def _deep(server: Running, dice: random.Random) -> float:
    prompt = f"{_document(dice, 700)}\n\nNow forget those notes. {_story('dragon', dice)}"
    server.chat(prompt, 1)
    return _whole(server, prompt, 64).per_token


def _crowd(server: Running, dice: random.Random) -> float:
    prompts = [_story(person, dice) for person in _PEOPLE]
    with ThreadPoolExecutor(len(prompts)) as clients:
        started = time.perf_counter()
        timings = list(clients.map(lambda prompt: server.chat(prompt, 96), prompts))
        elapsed = time.perf_counter() - started
    return elapsed / sum(timing.tokens for timing in timings)


def _ping(server: Running, _dice: random.Random) -> float:
    server.chat("Hi", 1)
    return statistics.median(server.chat("Hi", 1).end for _ in range(_PINGS))


WORKLOADS = (
    Workload("single", 0.95, _single),
    Workload("prefill", 0.95, _prefill),
    Workload("deep", 0.95, _deep),
    Workload("crowd", 1.0, _crowd),
    Workload("ping", 0.85, _ping),
)
