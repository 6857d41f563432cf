"""Explains a cache miss, by where a prompt parted from the nearest earlier one of its owner.

A request only leaves a reference to its rendered text. Texts are compared after a large miss.
An explanation has no text of a prompt, and no position finer than a message or a tool.
"""

import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple, Self

from puna.messages.conversation import IMAGE_PLACE, Conversation, Message
from puna.messages.generate import Adapter, TokenCounts
from puna.messages.worker import Weights
from puna.service.inference.prompt import Prompt

MIN_MISSED_TOKENS = 1024  # A miss is explained if it has more than this many.

_MAX_BYTES = 2**25
_MAX_PROMPTS = 256
_MAX_PROMPTS_IN_SCOPE = 32
_REPLY_OPENER_LENGTH = 64  # A chat's next turn may render this many last characters differently.
_REUSE_SLACK = 256  # Reuse ends at a boundary, which may be this many tokens short of a match.
_MAX_FAILED_SEARCHES = 256  # Each of them reads the rest of the prompt.
_ROLES = ("system", "user", "assistant", "tool")


@dataclass(frozen=True, slots=True)
class SentPrompt:
    """What is kept of a prompt. Most later turns of its chat will begin with `stem`."""

    stem: str
    ending: str
    tokens: int
    messages: tuple[int, ...]  # These are hashes of each one's role and content.
    dropped_messages: int
    is_cut: bool
    has_system: bool
    tools: tuple[int, ...]  # These are hashes.
    images: tuple[bytes, ...]  # These are digests.

    @classmethod
    def of(cls, prompt: Prompt, conversation: Conversation) -> Self:
        text = str(prompt.text)
        cut = len(text) - min(_REPLY_OPENER_LENGTH, len(text) // 4)
        return cls(
            text[:cut],
            text[cut:],
            len(prompt.tokens),
            tuple(hash((each.role, each.content.strip())) for each in conversation.messages),
            prompt.dropped_messages,
            prompt.is_cut,
            any(message.role == "system" for message in conversation.messages[:1]),
            tuple(hash(repr(tool)) for tool in conversation.tools),
            tuple(image.layout.digest for image in prompt.images),
        )

    @property
    def text(self) -> str:
        return self.stem + self.ending

    @property
    def size(self) -> int:
        return sys.getsizeof(self.stem) + 64 * len(self.messages + self.tools + self.images)


class Scope(NamedTuple):
    """Only prompts that agree on all this can share a cache."""

    owner: str
    weights: Weights
    adapters: tuple[Adapter, ...]


class PromptHistory:
    """The latest prompt of each recent chat."""

    def __init__(self) -> None:
        self._scopes: dict[Scope, list[SentPrompt]] = {}  # The least recently used is first.
        self._count = self._bytes = 0

    def of(self, scope: Scope) -> Sequence[SentPrompt]:
        """The list is never changed, so a request may keep it until its end."""
        return self._scopes.get(scope, ())

    def add(self, scope: Scope, prompt: SentPrompt) -> None:
        if prompt.size > _MAX_BYTES // 2:
            return
        others = [each for each in self._take(scope) if not prompt.stem.startswith(each.stem)]
        self._put(scope, [*others, prompt][-_MAX_PROMPTS_IN_SCOPE:])
        while self._count > _MAX_PROMPTS or self._bytes > _MAX_BYTES:
            oldest = next(iter(self._scopes))
            prompts = self._take(oldest)
            if oldest == scope:
                self._put(scope, prompts[1:])

    def clear(self, identity: str | None) -> None:
        """Forget the prompts to these weights, or all."""
        for scope in list(self._scopes):
            if identity in (None, scope.weights.identity):
                self._take(scope)

    def _take(self, scope: Scope) -> list[SentPrompt]:
        prompts = self._scopes.pop(scope, [])
        self._count -= len(prompts)
        self._bytes -= sum(each.size for each in prompts)
        return prompts

    def _put(self, scope: Scope, prompts: list[SentPrompt]) -> None:
        self._scopes[scope] = prompts
        self._count += len(prompts)
        self._bytes += sum(each.size for each in prompts)


@dataclass(frozen=True, slots=True)
class Cause:
    summary: str  # It fits in a column of `puna top`.
    clause: str  # It follows "as" in the log.
    repeated: int = 0  # Of the tokens that were computed, the earlier prompt had this many.


CACHE_OFF = Cause("cache off", "the request may not use the cache")
TOKEN_IDS = Cause("token ids", "no cached prompt has the token ids that the request brought")
_FIRST = Cause("first prompt", "no earlier prompt of this client is known")
_LOST = Cause(
    "no longer cached",
    "the cache no longer has the earlier prompt that this one continues, or cannot resume there",
)
_TRUNCATED = Cause(
    "truncated to num_ctx",
    "truncation to num_ctx parted the prompt from the nearest earlier one",
)


def explain_miss(
    prompt: SentPrompt,
    conversation: Conversation,
    earlier: Sequence[SentPrompt],
    counts: TokenCounts,
) -> Cause:
    if not earlier:
        return _FIRST
    text = prompt.text
    # Among equals, the latest is the nearest.
    offset, order = max((_shared_length(text, each.text), n) for n, each in enumerate(earlier))
    nearest = earlier[order]
    cause = _cause(prompt, conversation, nearest, offset, counts.cached)
    # This comes from the cached count, which is rounded, so it does not give the offset away.
    return replace(cause, repeated=max(0, min(nearest.tokens, prompt.tokens) - counts.cached))


def _cause(
    prompt: SentPrompt, conversation: Conversation, nearest: SentPrompt, offset: int, cached: int
) -> Cause:
    text, messages = prompt.text, conversation.messages
    if prompt.is_cut or (nearest.is_cut and offset >= len(nearest.stem)):
        return _TRUNCATED
    edited = (
        None if prompt.dropped_messages else _first_difference(prompt.messages, nearest.messages)
    )
    index, is_inside = _message_at(
        offset, _spans(text, messages, prompt.dropped_messages), messages, edited
    )
    is_in_system = is_inside and _is_system_prompt(index, messages)
    is_continued = offset in (len(text), len(nearest.text)) or (
        offset >= len(nearest.stem) and index >= len(nearest.messages)
    )
    image = _first_difference(prompt.images[: len(nearest.images)], nearest.images)
    if prompt.dropped_messages != nearest.dropped_messages and not (is_in_system or is_continued):
        return _TRUNCATED
    if image is not None and image < len(prompt.images) and not prompt.dropped_messages:
        totals = accumulate(len(each.images) for each in messages)
        holder = next((i for i, total in enumerate(totals) if total > image), index)
        if is_continued or holder < index:
            return _parted(f"an image of {_name_of(holder, messages)}")
    if is_continued:
        if cached < min(nearest.tokens, prompt.tokens) - _REUSE_SLACK:
            return _LOST
        known = len(nearest.messages)
        added = f"from message {known + 1} on" if len(messages) > known else "at its end"
        return Cause(f"new {added}", f"the prompt continues an earlier one, and is new {added}")
    tool = _first_difference(prompt.tools, nearest.tools)
    if tool is not None and not is_inside:
        count = len(prompt.tools)
        return _parted(f"tool {tool + 1} of {count}" if tool < count else "a tool that was removed")
    if not conversation.is_chat and not is_in_system:
        return _parted(
            "the suffix" if conversation.suffix and index >= len(messages) else "its text"
        )
    if index == 0 and prompt.has_system != nearest.has_system:
        return _parted("the system prompt")
    if index >= len(messages) or (index == 0 and not is_inside):
        return _parted("the template's own text")
    return _parted(_name_of(index, messages))


def _parted(place: str) -> Cause:
    clause = f"the prompt parted from the nearest earlier one at {place}"
    return Cause(f"parted at {place}", clause)


def _is_system_prompt(index: int, messages: Sequence[Message]) -> bool:
    return all(each.role == "system" for each in messages[: index + 1])


def _name_of(index: int, messages: Sequence[Message]) -> str:
    if _is_system_prompt(index, messages):
        return "the system prompt"
    role = messages[index].role  # Any other role is the client's own text.
    return f"message {index + 1} of {len(messages)}" + (f" ({role})" if role in _ROLES else "")


def _first_difference(ours: Sequence[object], theirs: Sequence[object]) -> int | None:
    differing = (i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b)
    return next(differing, None if len(ours) == len(theirs) else min(len(ours), len(theirs)))


def _shared_length(first: str, second: str) -> int:
    """A bisection, so that the characters are compared in C."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first.startswith(second[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low


def _message_at(
    offset: int,
    spans: Iterator[tuple[int, int, int]],
    messages: Sequence[Message],
    edited: int | None,
) -> tuple[int, bool]:
    """Return the index of the message at or after this offset, and whether that is in its text.

    A search can take a short text for a part of another. So the first message that the client has
    `edited` is the answer, unless the offset is clearly before it.
    """
    index, latest, is_inside = 0, len(messages) - 1, False
    for found, start, end in spans:
        if offset <= end:
            latest, is_inside = found, start <= offset
            index = found if is_inside else index
            break
        # A message's calls follow its text, and are likelier to differ than the next one's header.
        index = found if messages[found].tool_calls else found + 1
    return edited if edited is not None and edited <= latest else index, is_inside


def _spans(text: str, messages: Sequence[Message], dropped: int) -> Iterator[tuple[int, int, int]]:
    """Yield the index, start and end of each message whose content the template wrote out."""
    position = failures = 0
    for index, message in enumerate(messages):
        if dropped and message.role != "system":  # Truncation drops the oldest of these.
            dropped -= 1
            continue
        content = max(message.content.split(IMAGE_PLACE), key=len).strip()
        if not content:
            continue
        start = text.find(content, position)
        if start < 0:  # Some templates write a tool's result as a JSON string.
            content = json.dumps(content, ensure_ascii=False)[1:-1]
            start = text.find(content, position)
        if start >= 0:
            position = start + len(content)
            yield index, start, position
        elif (failures := failures + 1) > _MAX_FAILED_SEARCHES:
            return
