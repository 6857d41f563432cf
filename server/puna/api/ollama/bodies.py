"""The bodies of Ollama's requests."""

from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, Field

from puna.api.shared.content import Arguments, decode_images
from puna.api.shared.fields import (
    ConstraintFields,
    KeepAlive,
    NamedBody,
    OllamaFormat,
    TemplateFields,
    Think,
)
from puna.limits import MAX_FILES, MAX_MESSAGES, MAX_TOOLS, MAX_TOP_LOGPROBS
from puna.messages.conversation import Message, ToolCall
from puna.util.images import MAX_IMAGES
from puna.util.validation import Fields, Integer, listed


class OllamaFunction(Fields):
    name: str = ""
    arguments: Arguments = Field(default_factory=dict)
    index: Integer = 0


class OllamaToolCall(Fields):
    id: str = ""
    function: OllamaFunction


class OllamaMessage(Fields):
    role: str = ""
    content: str = ""
    thinking: str = ""
    images: list[str] = Field(default_factory=list, max_length=MAX_IMAGES)
    tool_calls: list[OllamaToolCall] = Field(default_factory=list)
    tool_name: str = ""
    tool_call_id: str = ""

    def to_message(self, field: str) -> Message:
        calls = tuple(
            ToolCall(call.function.name, call.function.arguments, call.id, call.function.index)
            for call in self.tool_calls
        )
        return Message(
            self.role.lower(),
            self.content,
            self.thinking,
            calls,
            self.tool_name,
            self.tool_call_id,
            decode_images(self.images, f"{field}.images"),
        )


def to_messages(messages: list[OllamaMessage]) -> tuple[Message, ...]:
    return tuple(each.to_message(f"messages[{index}]") for index, each in enumerate(messages))


class OllamaBody(NamedBody, ConstraintFields, TemplateFields):
    """What generate and chat have in common."""

    stream: bool = True
    options: dict[str, Any] = Field(default_factory=dict)
    keep_alive: KeepAlive = None
    format: OllamaFormat = None
    think: Think = None
    truncate: bool = True
    shift: bool = True
    logprobs: bool = False
    top_logprobs: Integer = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    render_only: bool = Field(False, alias="_debug_render_only")


class GenerateBody(OllamaBody):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: str = ""
    raw: bool = False
    images: list[str] = Field(default_factory=list, max_length=MAX_IMAGES)
    context: list[Integer] = Field(default_factory=list)


class ChatBody(OllamaBody):
    messages: list[OllamaMessage] = Field(default_factory=list, max_length=MAX_MESSAGES)
    tools: list[dict[str, Any]] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True


class ShowBody(NamedBody):
    verbose: bool = False


class CopyBody(Fields):
    source: str
    destination: str


class CreateBody(NamedBody):
    base: str = Field("", alias="from")
    files: dict[str, str] = Field(default_factory=dict, max_length=MAX_FILES)
    adapters: dict[str, str] = Field(default_factory=dict, max_length=MAX_FILES)
    draft: str = ""
    draft_files: dict[str, str] = Field(default_factory=dict, max_length=MAX_FILES)
    draft_quantize: str = ""
    template: str = ""
    system: str = ""
    license: Annotated[list[str], BeforeValidator(listed)] = Field(default_factory=list)
    parameters: dict[str, Any] = Field(default_factory=dict)
    messages: list[OllamaMessage] = Field(default_factory=list, max_length=MAX_MESSAGES)
    quantize: str = Field("", validation_alias=AliasChoices("quantize", "quantization"))
    renderer: str = ""
    parser: str = ""
    requires: str = ""
    stream: bool = True


class TransferBody(NamedBody):
    insecure: bool = False
    stream: bool = True
