"""The bodies of Anthropic's requests, and the messages that their content blocks make."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from puna.api.shared.content import (
    Arguments,
    as_parts,
    decode_image,
    function_tool,
    history_flags,
    leave_out_built_in_tools,
    message_from_parts,
    read_or_leave_out,
    report_strictness,
    warn_once,
    with_tool_names,
)
from puna.api.shared.fields import CompatBody, Effort, schema_grammar, think_for
from puna.errors import BadRequestError
from puna.limits import MAX_MESSAGES, MAX_TOOLS
from puna.messages.conversation import Conversation, Message, ToolCall
from puna.options import Stops
from puna.service.inference.request import GenerateRequest, ToolChoice
from puna.util.validation import Fields, Integer, in_lower_case

# Claude Code opens its system prompt with this line, for Anthropic's billing. It differs at every
# turn, so nothing after it would ever be found in the cache.
_ATTRIBUTION = re.compile(r"\Ax-anthropic-[a-z-]+:[^\n]*\n*")
_TEXT_SOURCES = ("text", "content")
_NOT_CONTENT = ("thinking", "redacted_thinking")
_BUILT_IN_TOOL_SUFFIXES = ("_tool_use", "_tool_result")


def _as_source(value: object) -> object:
    """A search result's source is only an address."""
    return {"type": "url", "url": value} if isinstance(value, str) else value


class BlockSource(Fields):
    type: str = ""
    data: str = ""
    url: str = ""
    content: "Blocks" = Field(default_factory=list)


class ContentBlock(Fields):
    type: str
    text: str = ""
    thinking: str = ""
    source: Annotated[BlockSource, BeforeValidator(_as_source)] | None = None
    title: str = ""
    context: str = ""
    id: str = ""
    name: str = ""
    input: Arguments = Field(default_factory=dict)
    tool_use_id: str = ""
    tool_name: str = ""
    is_error: bool = False
    content: "Blocks" = Field(default_factory=list)


Blocks = Annotated[list[ContentBlock], BeforeValidator(as_parts)]


class AnthropicMessage(Fields):
    role: Annotated[Literal["user", "assistant", "system"], BeforeValidator(in_lower_case)]
    content: Blocks


def messages_of(system: list[ContentBlock], turns: list[AnthropicMessage]) -> tuple[Message, ...]:
    parts = _contents(system, "system")
    opening = message_from_parts(
        "system", (_ATTRIBUTION.sub("", p) if isinstance(p, str) else p for p in parts)
    )
    messages = [opening] if opening.content else []
    has_begun, is_history = False, history_flags([turn.role for turn in turns])
    for index, turn in enumerate(turns):
        has_begun = has_begun or turn.role != "system"
        # Templates move a later system message to the top, where it would change the whole prompt.
        role = "user" if turn.role == "system" and has_begun else turn.role
        messages += _messages(role, turn.content, f"messages[{index}].content", is_history[index])
    return with_tool_names(messages)


def _messages(
    role: str, blocks: list[ContentBlock], field: str, is_history: bool
) -> Iterator[Message]:
    """Each tool result becomes a message of its own, ahead of the rest of the turn."""
    results, calls, parts = [], list[ToolCall](), list[str | bytes]()
    for index, block in enumerate(blocks):
        if block.type == "tool_result":
            results.append(_result(block, f"{field}[{index}].content"))
        elif block.type == "tool_use":
            if not block.name:
                raise BadRequestError(f"{field}[{index}].name: Field required")
            calls.append(ToolCall(block.name, block.input, block.id, len(calls)))
        elif block.type.endswith(_BUILT_IN_TOOL_SUFFIXES):
            warn_once(f"Puna has no built-in tools, so {block.type[:64]!r} blocks are left out")
        elif block.type not in _NOT_CONTENT:
            read = partial(_content, block, f"{field}[{index}]")
            parts += read_or_leave_out(read, is_history=is_history)
    yield from results
    if parts or calls or not results:
        thinking = "\n\n".join(block.thinking for block in blocks if block.thinking)
        yield replace(message_from_parts(role, parts), thinking=thinking, tool_calls=tuple(calls))


def _result(block: ContentBlock, field: str) -> Message:
    reads = (partial(_content, each, field) for each in block.content)
    parts = (part for read in reads for part in read_or_leave_out(read, is_history=True))
    message = message_from_parts("tool", parts)
    text = f"Error: {message.content}" if block.is_error else message.content
    return replace(message, content=text, tool_call_id=block.tool_use_id)


def _contents(blocks: list[ContentBlock], field: str) -> list[str | bytes]:
    numbered = enumerate(blocks)
    return [part for index, block in numbered for part in _content(block, f"{field}[{index}]")]


def _content(block: ContentBlock, field: str) -> list[str | bytes]:
    source = block.source or BlockSource()
    match block.type, source.type:
        case "text", _:
            return [block.text]
        case "tool_reference", _:
            return [f"The tool {block.tool_name} is available."]
        case "image", "base64":
            return [decode_image(source.data, f"{field}.source.data")]
        case "image", _:
            raise BadRequestError(f"{field}.source: Puna fetches no URL or file; send base64")
        case "document", kind if kind in _TEXT_SOURCES:
            inner = _contents(source.content, f"{field}.source.content")
            return [block.title, block.context, source.data, *inner]
        case "document", _:
            raise BadRequestError(f"{field}.source: Puna reads no PDF, URL or file; send the text")
        case "search_result", _:
            return [block.title, source.url, *_contents(block.content, f"{field}.content")]
    raise BadRequestError(f"{field}.type: Puna cannot read a block of type {block.type[:64]!r}")


class AnthropicTool(Fields):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: dict[str, Any] | None = None
    strict: bool = False

    @property
    def is_built_in(self) -> bool:
        return self.type != "custom" and self.input_schema is None


class AnthropicToolChoice(Fields):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def choice(self) -> ToolChoice:
        is_parallel = not self.disable_parallel_tool_use
        match self.type:
            case "tool":
                if not self.name:
                    raise BadRequestError("tool_choice.name: Field required")
                return ToolChoice("required", self.name, is_parallel)
            case "any":
                return ToolChoice("required", is_parallel=is_parallel)
            case mode:
                return ToolChoice(mode, is_parallel=is_parallel)


class ThinkingConfig(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Integer | None = Field(None, ge=0)


class OutputFormat(Fields):
    type: Literal["json_schema"]
    shape: dict[str, Any] = Field(alias="schema")


class OutputConfig(Fields):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountBody(CompatBody):
    """All that makes the prompt."""

    system: Blocks = Field(default_factory=list)
    messages: list[AnthropicMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: list[AnthropicTool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: AnthropicToolChoice = Field(default_factory=AnthropicToolChoice)
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # This is output_config.format's older name.

    def to_request(self, **options: object) -> GenerateRequest:
        self.refuse(
            mcp_servers="Puna connects to no MCP server; offer its tools in tools",
            container="Puna runs no code",
        )
        wanted = self.output_config.format or self.output_format
        field = "output_config.format" if self.output_config.format else "output_format"
        request = self.request_for(
            Conversation(messages_of(self.system, self.messages), self._tools(), self._think()),
            schema_grammar(wanted.shape, field) if wanted else None,
            **options,
        )
        budget = self.thinking.budget_tokens if self.thinking else None
        choice = self.tool_choice.choice()
        report_strictness(choice, is_strict=any(tool.strict for tool in self.tools))
        return replace(
            request,
            tool_choice=choice,
            thinking_budget=request.thinking_budget if budget is None else budget,
            may_drop_thinking=True,  # These clients ask every model to think.
        )

    def _tools(self) -> tuple[dict[str, Any], ...]:
        for index, tool in enumerate(self.tools):
            if not (tool.name or tool.is_built_in):
                raise BadRequestError(f"tools[{index}].name: Field required")
        own = [tool for tool in self.tools if not tool.is_built_in]
        built_in = [tool.type for tool in self.tools if tool.is_built_in]
        leave_out_built_in_tools(built_in, has_others=bool(own))
        return tuple(function_tool(tool.name, tool.description, tool.input_schema) for tool in own)

    def _think(self) -> bool | str | None:
        level = think_for(self.output_config.effort)
        if not self.thinking:
            return level
        return self.thinking.type != "disabled" and (level or True)


class MessagesBody(CountBody):
    max_tokens: Integer = Field(ge=0)  # With 0, the prompt is only prefilled into the cache.
    stop_sequences: Stops = Field(default_factory=list)
