"""What one request's reply may hold. The parser and the grammar both go by it."""

from dataclasses import dataclass, field

from puna.chat.output.reply_format import ReplyFormat
from puna.chat.output.tool_schemas import ToolSchema


@dataclass(frozen=True, slots=True)
class ExpectedOutput:
    format: ReplyFormat
    tools: dict[str, ToolSchema] = field(default_factory=dict)
    is_thinking: bool = False  # The prompt ends inside an open thinking block.
    may_think: bool = True  # If this is false, a grammar allows no new thinking block.
    is_constrained: bool = False  # A grammar constrains the reply.
    is_parallel: bool = True
    used_ids: frozenset[str] = frozenset()
    takes_other_tools: bool = False  # A call counts even if its tool was not offered.
