"""The one request type that every API translates to, and the events around its reply."""

from dataclasses import dataclass, field
from typing import Any, Literal

from puna.messages.conversation import Conversation
from puna.messages.generate import Grammar, LineLimits, Logprob, TokenCounts


@dataclass(frozen=True, slots=True)
class ToolChoice:
    mode: Literal["auto", "none", "required"] = "auto"
    name: str = ""  # With "required", this tool must be called. If it is empty, any will do.
    is_parallel: bool = True  # A turn may have several calls.


@dataclass(frozen=True, slots=True)
class EditorContext:
    """What /infill sends beside the texts before and after the gap."""

    files: tuple[tuple[str, str], ...] = ()  # Each has a name and a text. The oldest is first.
    line_start: str = ""  # It stands between the prefix and the gap.


@dataclass(frozen=True, slots=True)
class GenerateRequest:
    model: str
    conversation: Conversation  # With no messages, the request only loads or unloads the model.
    options: dict[str, Any] = field(default_factory=dict)
    keep_alive: float | None = None
    template: str = ""
    raw: bool = False
    splits_raw: bool = False  # Thinking is parsed out of the reply even though the prompt is raw.
    context: list[int] = field(default_factory=list)
    truncate: bool = True
    shift: bool = True  # Old turns may go when the reply fills the context, if `truncate` allows.
    cache_owner: str = ""  # Only requests that agree on this reuse each other's prompts.
    top_logprobs: int | None = None
    stream: bool = True
    render_only: bool = False
    grammar: Grammar | None = None
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    thinking_budget: int | None = None
    may_drop_thinking: bool = False  # If the model cannot think, that is logged and not refused.
    takes_other_tools: bool = False  # A call to a tool that was not offered is a call, not content.
    scores_prompt: bool = False
    editor: EditorContext | None = None  # With it, the model fills a gap even if no suffix follows.
    line_limits: LineLimits | None = None


@dataclass(frozen=True, slots=True)
class Started:
    """The engine has accepted the request. From here on, any error is the server's."""

    prompt_tokens: int


@dataclass(frozen=True, slots=True)
class Durations:
    total_ns: int
    load_ns: int
    prefill_ns: int
    decode_ns: int


@dataclass(frozen=True, slots=True)
class Done:
    reason: Literal["stop", "length", "load", "unload", "render"]
    warnings: list[str] = field(default_factory=list)
    counts: TokenCounts = field(default_factory=TokenCounts)
    durations: Durations | None = None  # It is None if nothing was generated.
    tokens: list[int] = field(default_factory=list)  # These are the prompt and then the reply.
    rendered: str = ""
    stop_string: str = ""
    prompt_logprobs: tuple[Logprob, ...] = ()
    is_prompt_cut: bool = False  # Tokens were removed from it, to fit the context.
