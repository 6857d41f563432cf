"""The fields that several of OpenAI's requests have."""

from functools import partial
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from puna.api.shared.content import (
    Parts,
    as_parts,
    decode_image,
    message_from_parts,
    read_or_leave_out,
)
from puna.api.shared.fields import CompatBody, Effort, schema_grammar
from puna.errors import BadRequestError
from puna.messages.conversation import Message
from puna.messages.generate import Grammar
from puna.options import Amount
from puna.service.inference.request import ToolChoice
from puna.util.validation import Fields, Integer

Tools = tuple[dict[str, Any], ...]

_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
# These are vLLM's. A client that sends one will parse the reply, so it must not get free text.
_VLLM_CONSTRAINTS = (
    "guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs",
)  # fmt: skip
_NESTED = ("function", "json_schema")


def _url(value: object) -> object:
    return value.get("url") if isinstance(value, dict) else value


class ContentPart(Fields):
    type: str = "text"
    text: str = ""
    refusal: str = ""
    image_url: Annotated[str, BeforeValidator(_url)] = ""
    file_id: str = ""

    def content(self, field: str) -> Parts:
        if self.type in _TEXT_TYPES:
            return [self.text or self.refusal]
        if self.type not in ("image_url", "input_image"):
            raise BadRequestError(f"{field}.type: must be text or an image, not {self.type[:64]!r}")
        if self.file_id:
            raise BadRequestError(f"{field}.file_id: Puna stores no files; send a data: URL")
        return [decode_image(self.image_url, f"{field}.image_url")]


ContentParts = Annotated[list[ContentPart], BeforeValidator(as_parts)]


def message_of(role: str, parts: list[ContentPart], field: str, *, is_history: bool) -> Message:
    contents: Parts = []
    for index, part in enumerate(parts):
        read = partial(part.content, f"{field}[{index}]")
        contents += read_or_leave_out(read, is_history=is_history)
    return message_from_parts("system" if role == "developer" else role, contents)


class Reasoning(Fields):
    effort: Effort | None = None


class Variant(Fields):
    """Chat nests an object's fields under the name of its type, and Responses does not."""

    @model_validator(mode="before")
    @classmethod
    def _flattened(cls, data: Any) -> Any:
        if isinstance(data, str):
            data = {"type": data}
        if not isinstance(data, dict):
            return data
        # Ollama requires no type, and Go clients send an empty one when they have none.
        kind = data.get("type") or next((key for key in _NESTED if data.get(key)), None)
        nested = data.get(str(kind))
        fields = nested if isinstance(nested, dict) else data
        return {key: value for key, value in (fields | {"type": kind}).items() if value is not None}


class ResponseFormat(Variant):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    shape: dict[str, Any] | None = Field(default=None, alias="schema")

    def grammar(self, field: str) -> Grammar | None:
        if self.type == "text":
            return None
        if self.type == "json_object" and self.shape is None:
            return schema_grammar({"type": "object"}, field)
        if self.shape is None:
            raise BadRequestError(f"{field}: json_schema needs a schema")
        return schema_grammar(self.shape, field)


def qualified(namespace: str, name: str) -> str:
    """Return the single name by which the model knows a tool in a namespace."""
    return f"{namespace.rstrip('_')}__{name.lstrip('_')}" if namespace else name


class ToolName(Variant):
    type: str
    name: str = ""
    namespace: str = ""


class OpenAiToolChoice(ToolName):
    """`tool_choice`."""

    type: Literal["auto", "none", "required", "any", "function", "custom", "allowed_tools"] = "auto"
    mode: Literal["auto", "required"] = "auto"
    tools: list[ToolName] = Field(default_factory=list)

    def choice(self, *, is_parallel: bool) -> ToolChoice:
        match self.type:
            case "allowed_tools":
                return ToolChoice(self.mode, is_parallel=is_parallel)
            case "function" | "custom":
                if not self.name:
                    raise BadRequestError("tool_choice: the tool's name is missing")
                # Unlike "required", which is one call or more, this is exactly one.
                return ToolChoice("required", qualified(self.namespace, self.name), False)
            case "any":  # Mistral's clients say this for "required".
                return ToolChoice("required", is_parallel=is_parallel)
            case mode:
                return ToolChoice(mode, is_parallel=is_parallel)

    def allowed(self, tools: Tools) -> Tools:
        if self.type != "allowed_tools":
            return tools
        names = {qualified(tool.namespace, tool.name) for tool in self.tools}
        return tuple(tool for tool in tools if tool["function"]["name"] in names)


TokenLimit = Annotated[Integer, Field(ge=-2)]  # As in Ollama, 0 is unset and less is unlimited.


class StreamOptions(Fields):
    include_usage: bool = False


class ChoicesBody(CompatBody):
    """What chat and text completions have in common."""

    n: Integer = Field(1, ge=1, le=128)
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    response_format: ResponseFormat = Field(default_factory=ResponseFormat)
    repetition_penalty: Amount | None = None  # This is vLLM's name for repeat_penalty.

    def format_grammar(self) -> Grammar | None:
        self.refuse(**dict.fromkeys(_VLLM_CONSTRAINTS, "send response_format, grammar or regex"))
        return self.response_format.grammar("response_format")
