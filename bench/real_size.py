"""The workloads of the real-size models, which show what the kernels and the drafts do.

Each gives a whole request's seconds for each of its tokens, so that a prompt which a server failed
to cache counts against it.
"""

import random
from dataclasses import replace

from bench.clients import Chat
from bench.servers import Running
from bench.workloads import PEOPLE, document, story, together

_DEEP_WORDS = 3500  # This makes about 4,000 tokens.
_PROGRAMS = (
    "a class for a queue of fixed size, with methods to add, remove and count items",
    "a function that merges two sorted lists into one, with a docstring and three tests",
    "a class for a bank account, with deposits, withdrawals and a history of both",
)
_QUESTIONS = ("why the sea has tides", "how a refrigerator stays cold", "why bread rises")


def single(server: Running, dice: random.Random) -> float:
    return _after_caching(server, [_sampled(story(dice.choice(PEOPLE), dice), 48, dice)])


def prefill(server: Running, dice: random.Random) -> float:
    timing = server.chat(_sampled(f"{document(dice, 400)}\n\nSummarise this diary.", 1, dice))
    return timing.first_token / timing.prompt_tokens


def crowd(server: Running, dice: random.Random) -> float:
    return _after_caching(server, [_sampled(story(person, dice), 24, dice) for person in PEOPLE])


def deep(server: Running, dice: random.Random) -> float:
    # All turns have one prompt, as a peer takes minutes to read it.
    diary = document(random.Random("deep"), _DEEP_WORDS)
    return _after_caching(server, [_sampled(f"{diary}\n\nGo on with this diary.", 48, dice)])


def draft(server: Running, dice: random.Random) -> float:
    code = f"Write Python code for {dice.choice(_PROGRAMS)}."
    explanation = f"Explain in detail {dice.choice(_QUESTIONS)}."
    return sum(_after_caching(server, [_greedy(prompt)]) for prompt in (code, explanation)) / 2


def repeat(server: Running, dice: random.Random) -> float:
    return _after_caching(server, [_greedy(story(dice.choice(PEOPLE), dice))])


def _sampled(prompt: str, tokens: int, dice: random.Random) -> Chat:
    """A model with random weights repeats itself when greedy, which would flatter drafts."""
    return Chat((prompt,), tokens, num_ctx=None, seed=dice.randrange(2**31))


def _greedy(prompt: str) -> Chat:
    return Chat((prompt,), 96, num_ctx=None)


def _after_caching(server: Running, chats: list[Chat]) -> float:
    together(server, [replace(chat, tokens=1) for chat in chats])
    server.settle()
    elapsed, timings = together(server, chats)
    tokens, wanted = sum(each.tokens for each in timings), sum(chat.tokens for chat in chats)
    if tokens < wanted / 2:
        raise RuntimeError(f"the replies ended after {tokens} of {wanted} tokens")
    return elapsed / tokens
