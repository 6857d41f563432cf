"""The small model's workloads, which show what the scheduler and the cache do.

Each gives seconds, and in one turn all servers get the same prompts.
"""

import json
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from bench.clients import Chat, Timing
from bench.servers import Running

PEOPLE = (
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
_ENOUGH_TOKENS = 32  # to give a time per token
_FUNCTION = """def summarise_{things}({things}, limit):
    total = 0
    skipped = []
    for entry in {things}:
        if entry.weight > limit:
            skipped.append(entry.name)
            continue
        total += entry.weight * entry.count
    print("Skipped:", ", ".join(skipped))
    return total, len({things}) - len(skipped)"""
_FIELDS = {
    "occupation_of_the_person": {"type": "string", "maxLength": 20},
    "number_of_people_involved": {"type": "integer", "minimum": 0, "maximum": 99},
    "happened_during_the_daytime": {"type": "boolean"},
    "overall_mood_of_the_sentence": {"enum": ["cheerful", "neutral", "gloomy"]},
    "should_be_kept_in_the_archive": {"type": "boolean"},
}


@dataclass(frozen=True, slots=True)
class Workload:
    name: str
    target: float  # the least ratio to the best peer
    run: Callable[[Running, random.Random], float]
    is_long: bool = False  # some peer takes many times as long as for the others
    turns: int = 1  # in each round; more where the servers differ by less than the noise


def document(dice: random.Random, words: int) -> str:
    text: list[str] = []
    while len(text) < words:
        parts = map(dice.choice, (PEOPLE, _DEEDS, _THINGS, _TIMES))
        text += f"The {' '.join(parts)}.".split()
    return " ".join(text[:words])


def story(person: str, dice: random.Random) -> str:
    return f"Write a long story about a {person} who {dice.choice(_DEEDS)} {dice.choice(_THINGS)}."


def together(server: Running, chats: list[Chat]) -> tuple[float, list[Timing]]:
    with ThreadPoolExecutor(len(chats)) as clients:
        started = time.perf_counter()
        timings = list(clients.map(server.chat, chats))
        return time.perf_counter() - started, timings


def first_turn(server: Running, dice: random.Random, words: int) -> Chat:
    """Has a chat about a new diary, and gives the request for its second turn's first token."""
    opening = f"{document(dice, words)}\n\nSummarise this diary."
    follow_up = f"And what did the {dice.choice(PEOPLE)} do {dice.choice(_TIMES)}?"
    return Chat((opening, server.ask(opening, 12).text, follow_up), 1)


def _whole(server: Running, prompt: str, tokens: int) -> Timing:
    timing = server.ask(prompt, tokens)
    if timing.tokens < _ENOUGH_TOKENS:
        raise RuntimeError(f"the reply ended after {timing.tokens} of {tokens} tokens")
    return timing


def _single(server: Running, dice: random.Random) -> float:
    return _whole(server, story(dice.choice(PEOPLE), dice), 96).per_token


def _prefill(server: Running, dice: random.Random) -> float:
    return server.ask(f"Summarise this diary.\n\n{document(dice, 1000)}", 1).first_token


def _deep(server: Running, dice: random.Random) -> float:
    prompt = f"{document(dice, 700)}\n\nNow forget those notes. {story('dragon', dice)}"
    server.ask(prompt, 1)
    return _whole(server, prompt, 64).per_token


def _crowd(server: Running, dice: random.Random) -> float:
    prompts = [story(person, dice) for person in PEOPLE]
    elapsed, timings = together(server, [Chat((prompt,), 96) for prompt in prompts])
    return elapsed / sum(timing.tokens for timing in timings)


def _ping(server: Running, _dice: random.Random) -> float:
    server.ask("Hi", 1)
    return statistics.median(server.ask("Hi", 1).end for _ in range(_PINGS))


def _shared(server: Running, dice: random.Random) -> float:
    system = f"You know these notes by heart. {document(dice, 700)}"
    return together(server, [Chat((story(person, dice),), 24, system) for person in PEOPLE])[0]


def _rotate(server: Running, dice: random.Random) -> float:
    chats = [first_turn(server, dice, 350) for _ in range(4)]
    return sum(server.chat(chat).end for chat in chats)


def _resume(server: Running, dice: random.Random) -> float:
    chat = first_turn(server, dice, 1400)
    server.stop()
    server.start()
    return server.loading_seconds + server.chat(chat).first_token


def _switch(server: Running, dice: random.Random) -> float:
    chat = Chat((f"{document(dice, 350)}\n\nWho is named first?",), 1)
    server.chat(chat)
    seconds = sum(server.chat(replace(chat, num_ctx=size)).end for size in (2048, 8192) * 2)
    server.ask("Hi", 1)  # so that Ollama's reload at the usual size falls in no other workload
    return seconds


def _embed(server: Running, dice: random.Random) -> float:
    return server.embed([document(dice, dice.randint(10, 70)) for _ in range(256)])


def _edit(server: Running, dice: random.Random) -> float:
    function = _FUNCTION.format(things=dice.choice(("parcels", "crates", "samples", "orders")))
    name = dice.choice(("weigh", "tally", "measure"))
    order = f"Write this function out again. Change only its name, to `{name}`."
    prompt = f"```python\n{function}\n```\n{order}"
    server.ask(prompt, 1)
    return _whole(server, prompt, 96).per_token


def _json(server: Running, dice: random.Random) -> float:
    schema = {
        "type": "object",
        "properties": _FIELDS,
        "required": list(_FIELDS),
        "additionalProperties": False,
    }
    prompts = [f"Describe this as JSON: {document(dice, 9)}" for _ in range(3)]
    replies = [server.chat(Chat((prompt,), 200, schema=schema)) for prompt in prompts]
    if any(json.loads(reply.text).keys() != _FIELDS.keys() for reply in replies):
        raise RuntimeError("a reply does not have the schema's fields")
    return sum(reply.end for reply in replies)


SMALL_WORKLOADS = (
    Workload("single", 1.1, _single, turns=3),
    Workload("prefill", 2.2, _prefill),
    Workload("deep", 1.3, _deep),
    Workload("crowd", 2, _crowd),
    Workload("ping", 0.85, _ping, turns=3),
    Workload("shared", 2.5, _shared, is_long=True),
    Workload("rotate", 1.3, _rotate, is_long=True),
    Workload("switch", 0.9, _switch, is_long=True),
    Workload("edit", 1.3, _edit),
    Workload("json", 3.5, _json),
    Workload("resume", 10, _resume, is_long=True, turns=3),
)
EMBED = Workload("embed", 1.1, _embed, turns=3)
