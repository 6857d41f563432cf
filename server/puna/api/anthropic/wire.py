"""The bodies of Anthropic's requests."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from puna.api.agents import CompatBody, Effort, think_for
from puna.api.anthropic.blocks import AnthropicMessage, Blocks, messages_of
from puna.api.ollama.constraints import schema_grammar
from puna.api.tools import function_tool, leave_out_built_in_tools, report_strictness
from puna.errors import BadRequestError
from puna.limits import MOST_MESSAGES, MOST_TOOLS
from puna.options import Stops
from puna.service.requests import GenerateRequest, ToolChoice
from puna.types import Conversation
from puna.validation import Fields, Integer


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
    messages: list[AnthropicMessage] = Field(min_length=1, max_length=MOST_MESSAGES)
    tools: list[AnthropicTool] = Field(default_factory=list, max_length=MOST_TOOLS)
    tool_choice: AnthropicToolChoice = Field(default_factory=AnthropicToolChoice)
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # the older place of output_config.format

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
            may_drop_thinking=True,  # clients ask it of every model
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
    max_tokens: Integer = Field(ge=0)  # with 0, the prompt is only read into the cache
    stop_sequences: Stops = Field(default_factory=list)
