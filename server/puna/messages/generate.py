"""What the front asks of a model that generates, and the events that it hears back."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from puna.messages.base import Call, Inference, RunnerSetup
from puna.messages.conversation import ToolCall

CacheUse = Literal["all", "read-only", "off"]
CacheSource = Literal["a slot", "RAM", "disk"]

FIRST_IMAGE_TOKEN = 2**31  # In a prompt, ids from here on stand for the cells of an image.


@dataclass(frozen=True, slots=True)
class GenerateSetup(RunnerSetup):
    has_slots = True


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
    """What a reply must match. It may spell out any token but one that ends the reply."""

    syntax: Literal["json", "lark", "regex"]  # "json" is a JSON Schema; "lark" includes GBNF.
    source: str
    field: str  # Errors name this field of the request.
    parts: tuple[tuple[str, "Grammar"], ...] = ()  # A Lark source refers to these as @name.


@dataclass(frozen=True, slots=True)
class CompileGrammar(Call[None]):
    """Get a grammar ready for a `Generation`. It fails if the grammar cannot be enforced."""

    grammar: Grammar


@dataclass(frozen=True, slots=True)
class ThinkingBudget:
    """If thinking takes `tokens` without reaching `closer`, the engine ends it with `closing`."""

    tokens: int
    opener: str  # It is empty if the prompt has opened the thinking.
    closer: str
    closing: str
    reopener: str = ""  # Straight after `closer`, this would open more thinking.


@dataclass(frozen=True, slots=True)
class AnswerStops:
    """Stop strings that count only once the thinking is over."""

    stops: tuple[str, ...]
    opener: str
    closer: str
    is_open: bool  # The prompt has opened the thinking.
    headers: tuple[str, ...] = ()  # These may come before a part of the reply, and are not shown.


@dataclass(frozen=True, slots=True)
class LineLimits:
    """Where a completion in an editor ends. Its `Finish` then has a newline as `stop_string`."""

    indent: int = 0  # It ends at a line that begins with fewer spaces and tabs.
    seconds: float = math.inf  # It ends at the first line break after this much decoding.


@dataclass(frozen=True, slots=True)
class ImageLayout:
    digest: bytes
    size: tuple[int, int]
    tokens: list[int]  # These stand for the image in a prompt.


@dataclass(frozen=True, slots=True)
class LayOutImages(Call[list[ImageLayout]]):
    files: list[bytes]


@dataclass(frozen=True, slots=True)
class PlacedImage:
    start: int  # Its tokens begin at this index of the prompt.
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
class Shift(Call[None]):
    """A shorter prompt for a reply that has sent `ContextFull`. Without one, the reply ends."""

    key: str
    prompt: list[int] | None = None
    images: tuple[PlacedImage, ...] = ()


@dataclass(frozen=True, slots=True)
class Logprob:
    piece: bytes
    logprob: float
    # These are the likeliest tokens. They are plain tuples, as a reply can have half a million.
    top: tuple[tuple[bytes, float], ...] = ()


@dataclass(frozen=True, slots=True)
class Delta:
    """The next part of a reply. The engine sends only text, which the service then splits."""

    text: str
    logprobs: tuple[Logprob, ...] = ()
    thinking: str = ""  # It comes before `text`.
    tool_calls: tuple[ToolCall, ...] = ()  # They are complete, and come after `text`.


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
    """How a reply ended. "memory" means that the KV cache was full and could not grow."""

    reason: Literal["stop", "length", "memory"]
    tokens: list[int]  # These make up the text that was shown.
    counts: TokenCounts
    queue_ns: int
    prefill_ns: int
    decode_ns: int
    stop_string: str = ""
    prompt_logprobs: tuple[Logprob, ...] = ()  # The prompt's first token has none.
    warning: str = ""  # The model's draft has failed since it was loaded.


@dataclass(frozen=True, slots=True)
class Generation(Inference[Delta | ContextFull | Finish]):
    """A request as the engine sees it. Its last answer is a `Finish`."""

    prompt: list[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    stop: tuple[str, ...] = ()
    end_tokens: frozenset[int] = frozenset()  # These add to the vocabulary's own.
    top_logprobs: int | None = None  # None asks for no log-probabilities at all.
    scores_prompt: bool = False  # The prompt's tokens get log-probabilities too.
    grammar: Grammar | None = None
    thinking_budget: ThinkingBudget | None = None
    chunk_limit: int | None = None  # A step prefills at most this many of its tokens.
    threads: int | None = None
    draft_limit: int | None = 0  # It caps the draft of a step. None drafts as much as pays.
    model_draft_limit: int | None = None  # It caps only a draft model or MTP heads.
    cache_use: CacheUse = "all"
    cache_owner: str = ""  # Only requests that agree on this reuse each other's prompts.
    is_warmup: bool = False  # The prompt is being warmed, and is there only to be saved.
    stream: bool = True
    images: tuple[PlacedImage, ...] = ()
    adapters: tuple[Adapter, ...] = ()
    context_limit: ContextLimit | None = None  # Without one, `max_tokens` is sure to fit.
    line_limits: LineLimits | None = None
    answer_stops: AnswerStops | None = None
    tools_end: int = 0  # An agent's other chats start with this many of the prompt's tokens.
    ticket: int = 0  # Its `SlotState` has this number, by which the front knows the request.


@dataclass(frozen=True, slots=True)
class SlotState:
    id: int
    state: Literal["idle", "reading", "generating", "unresponsive"]
    kv_tokens: int
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    node: str = ""  # It is empty except on a cluster.
    ticket: int = 0
    phase_ns: int = 0  # Its request has been in this state for so long.


@dataclass(frozen=True, slots=True)
class KvDemand:
    """KV cells that a step asks for: `wanted` keeps idle sequences too, `essential` does not."""

    capacity: int
    essential: int
    wanted: int
    longest: int = 0  # One reply needs this many by itself, so taking turns would not help.
    failures: int = 0  # This many earlier grants for this demand could not be allocated.


def text_tokens(prompt: list[int]) -> list[int]:
    """Leave out the tokens that stand for images."""
    return [token for token in prompt if token < FIRST_IMAGE_TOKEN]
