"""Truncates a conversation to fit a context, counting the tokens of only a few candidates."""

import math
from bisect import bisect_left
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise

from puna.messages.conversation import Message

Messages = tuple[Message, ...]
Count = Callable[[Messages], Awaitable[int]]  # It counts the tokens of the messages' prompt.

# A longer chat is measured from its end, so messages that cannot fit are never rendered.
_FIRST_WINDOW_MESSAGES = 256
_MESSAGE_OVERHEAD = 16  # A template adds about this many characters to a message.
_MAX_CHARACTERS_PER_TOKEN = 16  # This only sets the starting point of a search.


@dataclass(frozen=True, slots=True)
class Fitted:
    messages: Messages
    dropped_messages: int = 0
    dropped_characters: int = 0  # These were cut from the messages that were kept.
    shortened_roles: tuple[str, ...] = ()


async def fit_messages(messages: Messages, count: Count, *, budget: int, limit: int) -> Fitted:
    """A chat within `limit` tokens is left alone. Any other loses old messages, down to `budget`.

    Texts are cut only to get within `limit`. If no cut would be enough, they are left whole.
    """
    if await _fits_whole(messages, count, limit):
        return Fitted(messages)
    fitted = await drop_old_messages(messages, count, budget=budget)
    is_too_long = await count(fitted.messages) > limit
    return await _shorten(fitted, count, budget, limit) if is_too_long else fitted


async def drop_old_messages(
    messages: Messages, count: Count, *, budget: int, reply_length: int = 0
) -> Fitted:
    """Drop enough to get within `budget` tokens with the reply so far, or else all that can go."""
    cuts = _cut_points(messages)

    async def fits(kept: int) -> bool:
        return await count(_kept_from(messages, cuts[-kept])) + reply_length <= budget

    kept = await _largest_fit(fits, len(cuts), _first_guess(messages, cuts))
    cut = cuts[-max(1, kept)]
    if kept and cut:
        tokens = await count(_kept_from(messages, cut))
        cut = _round_up(messages, cuts, cut, tokens_kept=tokens, budget=budget)
    rest = _kept_from(messages, cut)
    return Fitted(rest, len(messages) - len(rest))


def has_old_turns(messages: Messages) -> bool:
    """Whether any message could be dropped."""
    return len(_kept_from(messages, _cut_points(messages)[-1])) < len(messages)


async def _fits_whole(messages: Messages, count: Count, limit: int) -> bool:
    """Measure ever longer endings of the chat, and stop at the first that is too long."""
    cuts = _cut_points(messages)
    kept = _first_guess(messages, cuts)
    while await count(_kept_from(messages, cuts[-kept])) <= limit:
        if kept == len(cuts):
            return True
        kept = min(2 * kept, len(cuts))
    return False


def _first_guess(messages: Messages, cuts: list[int]) -> int:
    return max(1, len(cuts) - bisect_left(cuts, len(messages) - _FIRST_WINDOW_MESSAGES))


def _cut_points(messages: Messages) -> list[int]:
    """A truncated chat may start at a user message, or at a round of calls after the last one."""
    users = [index for index, message in enumerate(messages) if message.role == "user"]
    last_user = users[-1] if users else -1
    rounds = [
        index
        for index in range(last_user + 2, len(messages))
        if messages[index].role == "assistant"
    ]
    return sorted({0, *users, *rounds})


def _kept_from(messages: Messages, cut: int) -> Messages:
    """Keep the messages from `cut` on, the question that they answer, and all system messages."""
    question = None
    if cut and messages[cut].role != "user":
        question = next((i for i in range(cut, -1, -1) if messages[i].role == "user"), None)
    pinned = (
        message
        for index, message in enumerate(messages[:cut])
        if message.role == "system" or index == question
    )
    return (*pinned, *messages[cut:])


def _round_up(
    messages: Messages, cuts: list[int], cut: int, *, tokens_kept: int, budget: int
) -> int:
    """Move a cut on to the next milestone, so that later turns are cut there too and stay cached.

    Milestones lie a quarter to a half of the free budget apart, counted from the chat's start.
    Their spacing is a power of two, which a slightly different estimate seldom changes.
    """
    offsets = [0, *accumulate(map(_size, messages))]
    kept = _kept_from(messages, cut)
    capacity = sum(map(_size, kept)) * budget / max(1, tokens_kept)
    pinned = sum(_size(message) for message in kept if message.role == "system")
    spacing = 2 ** math.floor(math.log2(max(2, (capacity - pinned) / 2)))
    for before, candidate in pairwise(cuts):
        if candidate >= cut and offsets[before] // spacing != offsets[candidate] // spacing:
            # A distant milestone would cost a large message, which is worth more than a cache hit.
            return candidate if offsets[candidate] - offsets[cut] <= 1.5 * spacing else cut
    return cut


def _size(message: Message) -> int:
    calls = sum(len(call.name) + len(str(call.arguments)) for call in message.tool_calls)
    return _MESSAGE_OVERHEAD + len(message.content) + calls


async def _shorten(fitted: Fitted, count: Count, budget: int, limit: int) -> Fitted:
    """Cut the longest messages to one length, sparing the system prompt and the last if it can."""
    messages = fitted.messages
    everything = set(range(len(messages)))
    earlier = everything - {len(messages) - 1}
    alone = await count(_capped(messages, earlier, 0)) if earlier else limit + 1
    candidates = everything if alone > limit else earlier
    if budget <= alone <= limit:  # The reply gets half of what the last message leaves.
        budget = (alone + limit) // 2

    async def fits(indices: set[int], length: int) -> bool:
        return await count(_capped(messages, indices, length)) <= budget

    for indices in ({i for i in candidates if messages[i].role != "system"}, candidates):
        longest = max((len(messages[index].content) for index in indices), default=0)
        guess = budget * _MAX_CHARACTERS_PER_TOKEN
        if length := await _largest_fit(partial(fits, indices), longest, guess):
            long = [messages[i] for i in sorted(indices) if len(messages[i].content) > length]
            return replace(
                fitted,
                messages=_capped(messages, indices, length),
                dropped_characters=sum(len(message.content) - length for message in long),
                shortened_roles=tuple(dict.fromkeys(message.role for message in long)),
            )
    return fitted


def _capped(messages: Messages, indices: set[int], length: int) -> Messages:
    """A system message keeps its start, and any other its end."""

    def cap(message: Message) -> Message:
        start = 0 if message.role == "system" else max(0, len(message.content) - length)
        return replace(message, content=message.content[start : start + length])

    return tuple(cap(each) if index in indices else each for index, each in enumerate(messages))


async def _largest_fit(fits: Callable[[int], Awaitable[bool]], maximum: int, guess: int) -> int:
    """Return the largest size up to `maximum` that fits, or 0. No try is far above the answer."""
    low, high = 0, min(max(1, guess), maximum)
    while low < high and await fits(high):
        low, high = high, min(2 * high, maximum)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if await fits(middle) else (low, middle)
    return low
