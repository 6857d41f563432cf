"""What the front asks of a model that generates, and the events that it hears back."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from puna.messages.conversation import ToolCall

CacheUse = Literal["all", "read-only", "off"]
CacheSource = Literal["a slot", "RAM", "disk"]

FIRST_IMAGE_TOKEN = 2**31  # in a prompt, ids from here on stand for the cells of an image


@dataclass(frozen=True, slots=True)
class Sampling:
    """How to pick each token. The defaults pick the likeliest one, with no penalty."""

    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    typical_p: float = 1
    seed: int = -1
    repeat_penalty: float = 1
    repeat_last_n: int = 0
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: tuple[tuple[int, float], ...] = ()
    mirostat: int = 0
    mirostat_tau: float = 5
    mirostat_eta: float = 0.1
    dry_multiplier: float = 0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = 0
    dry_sequence_breakers: tuple[str, ...] = ()
    xtc_probability: float = 0
    xtc_threshold: float = 0.1


@dataclass(frozen=True, slots=True)
class Grammar:
    """What a reply must match. Its text may spell out any token but one that ends the reply."""

    syntax: Literal["json", "lark", "regex"]  # a JSON Schema; Lark or GBNF; a pattern
    source: str
    field: str  # of the request, to name in an error
    parts: tuple[tuple[str, "Grammar"], ...] = ()  # that a Lark source calls as @name


@dataclass(frozen=True, slots=True)
class ThinkingBudget:
    """Thinking that has taken `tokens` without coming to `closer` has `closing` written for it."""

    tokens: int
    opener: str  # empty if the prompt leaves the thinking open
    closer: str
    closing: str
    reopener: str = ""  # what would open more thinking, straight after `closer`


@dataclass(frozen=True, slots=True)
class ImageLayout:
    digest: bytes  # of its file
    size: tuple[int, int]
    tokens: list[int]  # that it takes in a prompt


@dataclass(frozen=True, slots=True)
class PlacedImage:
    start: int  # of its tokens in the prompt
    layout: ImageLayout
    data: bytes


@dataclass(frozen=True, slots=True)
class Adapter:
    path: Path
    digest: str


@dataclass(frozen=True, slots=True)
class ContextLimit:
    """A reply that brings its sequence to `tokens` sends `ContextFull`, and waits for a `Shift`."""

    tokens: int
    key: str  # The `Shift` names the reply by this, as on a cluster it is sent to every replica.


@dataclass(frozen=True, slots=True)
class ContextFull:
    generated: int


@dataclass(frozen=True, slots=True)
class Shift:
    """A shorter prompt for a reply that has filled the context. Without one, the reply ends."""

    key: str
    prompt: list[int] | None = None
    images: tuple[PlacedImage, ...] = ()


@dataclass(frozen=True, slots=True)
class Generation:
    """A request as the engine sees it."""

    prompt: list[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    stop: tuple[str, ...] = ()
    end_tokens: frozenset[int] = frozenset()  # besides the vocabulary's own
    top_logprobs: int | None = None  # None for no log-probabilities at all
    scores_prompt: bool = False  # log-probabilities for the prompt's tokens too
    grammar: Grammar | None = None
    thinking_budget: ThinkingBudget | None = None
    chunk_limit: int | None = None  # most prompt tokens in one step
    threads: int | None = None
    draft_limit: int | None = 0  # most guessed tokens in one step; None for as many as pay
    cache_use: CacheUse = "all"
    cache_owner: str = ""  # Only requests that agree on this reuse each other's prompts.
    is_lasting: bool = False  # the prompt is there only to be saved
    stream: bool = True
    images: tuple[PlacedImage, ...] = ()
    adapters: tuple[Adapter, ...] = ()
    context_limit: ContextLimit | None = None  # Without one, `max_tokens` is sure to fit.


@dataclass(frozen=True, slots=True)
class Logprob:
    piece: bytes
    logprob: float
    # The same two of the likeliest tokens. Plain tuples, as a reply can have half a million.
    top: tuple[tuple[bytes, float], ...] = ()


@dataclass(frozen=True, slots=True)
class Delta:
    """The next part of a reply. The engine gives only text, which the service then splits."""

    text: str
    logprobs: tuple[Logprob, ...] = ()
    thinking: str = ""  # comes before `text`
    tool_calls: tuple[ToolCall, ...] = ()  # whole ones, which come after it


@dataclass(frozen=True, slots=True)
class TokenCounts:
    """The tokens that a request cost. For one that was cancelled, this is all that is reported."""

    prefilled: int = 0
    cached: int = 0
    cached_from: CacheSource = "a slot"
    generated: int = 0
    drafted: int = 0
    accepted: int = 0

    @property
    def prompt(self) -> int:
        return self.prefilled + self.cached


@dataclass(frozen=True, slots=True)
class Finish:
    """How a reply ended. "memory" is a cut: the KV cache was full and could not grow."""

    reason: Literal["stop", "length", "memory"]
    tokens: list[int]  # of the text that was shown
    counts: TokenCounts
    queue_ns: int
    prefill_ns: int
    decode_ns: int
    stop_string: str = ""  # that ended it
    prompt_logprobs: tuple[Logprob, ...] = ()  # for all of the prompt's tokens but the first


@dataclass(frozen=True, slots=True)
class SlotState:
    id: int
    state: Literal["idle", "reading", "generating", "unresponsive"]
    kv_tokens: int
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    node: str = ""  # on a cluster


@dataclass(frozen=True, slots=True)
class KvDemand:
    """KV cells that a step asks for: `wanted` keeps idle sequences too, `essential` does not."""

    capacity: int
    essential: int
    wanted: int


def text_tokens(prompt: list[int]) -> list[int]:
    """Without those that stand for images."""
    return [token for token in prompt if token < FIRST_IMAGE_TOKEN]
