"""The body of /v1/responses. Puna keeps no state between requests, as OpenAI does."""

from dataclasses import dataclass, replace
from itertools import groupby, takewhile
from operator import attrgetter
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from puna.api.http.json_encode import JsonObject
from puna.api.openai.bodies import (
    ContentPart,
    ContentParts,
    OpenAiToolChoice,
    Reasoning,
    ResponseFormat,
    TokenLimit,
    Variant,
    message_of,
    qualified,
)
from puna.api.openai.compaction import read_compaction
from puna.api.shared.content import (
    Arguments,
    function_tool,
    history_flags,
    leave_out_built_in_tools,
    message_from_parts,
    report_strictness,
    warn_once,
    with_tool_names,
)
from puna.api.shared.fields import CompatBody, think_for
from puna.api.shared.replies import arguments_text, without_empty
from puna.errors import BadRequestError
from puna.limits import MAX_MESSAGES, MAX_TOOLS, MAX_TOP_LOGPROBS, over_limit
from puna.messages.conversation import Conversation, Message, ToolCall
from puna.service.inference.request import GenerateRequest
from puna.util.validation import Fields, Integer

INPUT = "input"  # A custom tool takes free text as this one argument.

_NOT_STORED = "Puna stores no responses; send the whole conversation in input, with store false"
_OPENAI_CIPHER = "gAAAAA"  # Reasoning that begins with this can be read only by OpenAI.


class InputFormat(Fields):
    syntax: str = ""
    definition: str = ""


class ResponseTool(Variant):
    type: str
    name: str = ""
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False
    format: InputFormat = Field(default_factory=InputFormat)
    tools: list["ResponseTool"] = Field(default_factory=list)  # A namespace has these.

    def schema_of_arguments(self) -> dict[str, Any] | None:
        if self.type == "function":
            return self.parameters
        about = "The tool's whole input, as plain text."
        if self.format.definition:
            about += f" It must match this {self.format.syntax} grammar:\n{self.format.definition}"
        properties = {INPUT: {"type": "string", "description": about}}
        return {"type": "object", "properties": properties, "required": [INPUT]}


@dataclass(frozen=True, slots=True)
class _Offer:
    namespace: str
    tool: ResponseTool


class Toolbox:
    """A request's tools. Every kind of tool is shown to the model as a function."""

    def __init__(self, declared: dict[str, list[dict[str, Any]]]) -> None:
        """`declared` has each list of tools, by the name of its field."""
        self._offers: dict[str, _Offer] = {}
        built_in = []
        entries = (
            (f"{name}[{index}]", entry)
            for name, tools in declared.items()
            for index, entry in enumerate(tools)
        )
        for field, entry in entries:
            outer = ResponseTool.read(entry, within=field)
            is_group = outer.type == "namespace"
            for tool in outer.tools if is_group else [outer]:
                if tool.type in ("function", "custom"):
                    self._add(_Offer(outer.name if is_group else "", tool), field)
                else:
                    built_in.append(tool.type)
        if len(self._offers) > MAX_TOOLS:  # This count includes the tools inside namespaces.
            raise BadRequestError(f"tools: {over_limit(len(self._offers), MAX_TOOLS)}")
        leave_out_built_in_tools(built_in, has_others=bool(self._offers))

    @property
    def is_strict(self) -> bool:
        return any(offer.tool.strict for offer in self._offers.values())

    def functions(self) -> tuple[dict[str, Any], ...]:
        return tuple(
            function_tool(name, offer.tool.description, offer.tool.schema_of_arguments())
            for name, offer in self._offers.items()
        )

    def item(self, call: ToolCall) -> JsonObject:
        """Return the fields of an output item that say what was called, and with what."""
        offer = self._offers.get(call.name) or _Offer(
            "", ResponseTool(type="function", name=call.name)
        )
        names = {"name": offer.tool.name} | without_empty({"namespace": offer.namespace})
        if offer.tool.type == "function":
            return {"type": "function_call", **names, "arguments": arguments_text(call)}
        text = call.arguments.get(INPUT)
        # Arguments of another shape go to the client too, which tells the model what is wrong.
        text = text if isinstance(text, str) else arguments_text(call)
        return {"type": "custom_tool_call", **names, "input": text}

    def _add(self, offer: _Offer, field: str) -> None:
        if not offer.tool.name:
            raise BadRequestError(f"{field}.name: Field required")
        name = qualified(offer.namespace, offer.tool.name)
        if self._offers.setdefault(name, offer) != offer:
            raise BadRequestError(f"{field}: another tool has the name {name[:100]!r}")


class _MessageItem(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: ContentParts = Field(default_factory=list)


class _ReasoningItem(Fields):
    summary: list[ContentPart] = Field(default_factory=list)
    content: ContentParts = Field(default_factory=list)
    encrypted_content: str = ""

    def text(self) -> str:
        shown = "\n\n".join(part.text for part in self.content or self.summary)
        is_readable = not self.encrypted_content.startswith(_OPENAI_CIPHER)
        return shown or (self.encrypted_content if is_readable else "")


class _CallItem(Fields):
    call_id: str = ""
    name: str
    namespace: str = ""
    arguments: Arguments = Field(default_factory=dict)
    input: str = ""


class _OutputItem(Fields):
    call_id: str = ""
    output: ContentParts = Field(default_factory=list)


class _MoreTools(Fields):
    tools: list[dict[str, Any]] = Field(max_length=MAX_TOOLS)


def _role(item: dict[str, Any]) -> str:
    return "tool" if str(item.get("type")).endswith("_output") else str(item.get("role"))


def _kind(item: dict[str, Any]) -> object:
    return item.get("type") or ("message" if item.keys() != {"id"} else "item_reference")


def _stand_in(reference: dict[str, Any]) -> Message:
    """Some clients send an earlier reply back as its ids, and would do so at every later turn."""
    warn_once(f"An item_reference in a history is left out: {_NOT_STORED}")
    is_thinking = str(reference.get("id")).startswith("rs_")
    return Message("assistant", "" if is_thinking else "[An earlier reply was left out here.]")


def _message(item: dict[str, Any], field: str, *, is_history: bool) -> Message:
    match kind := _kind(item):
        case "message":
            said = _MessageItem.read(item, within=field)
            return message_of(said.role, said.content, f"{field}.content", is_history=is_history)
        case "reasoning":
            return Message("assistant", thinking=_ReasoningItem.read(item, within=field).text())
        case "function_call" | "custom_tool_call":
            call = _CallItem.read(item, within=field)
            name = qualified(call.namespace, call.name)
            arguments = call.arguments if kind == "function_call" else {INPUT: call.input}
            return Message("assistant", tool_calls=(ToolCall(name, arguments, call.call_id),))
        case "function_call_output" | "custom_tool_call_output":
            result = _OutputItem.read(item, within=field)
            message = message_of("tool", result.output, f"{field}.output", is_history=True)
            return replace(message, tool_call_id=result.call_id)
        case "additional_tools" | "compaction_trigger":  # `ResponseBody` acts on these itself.
            return Message("assistant")
        case str() if kind.endswith(("_call", "_output")):  # The history may have begun at OpenAI.
            warn_once(f"Puna has no built-in tools, so {kind[:64]!r} items are left out")
            return Message("assistant")
        case "item_reference":
            raise BadRequestError(f"{field}: {_NOT_STORED}")
    raise BadRequestError(f"{field}.type: Puna cannot read an item of type {str(kind)[:64]!r}")


def _in_turns(messages: list[Message]) -> list[Message]:
    """Join an assistant turn's thinking, text and calls, which arrive as separate items."""
    turns: list[Message] = []
    said = (message for message in messages if message != Message("assistant"))
    for role, run in groupby(said, attrgetter("role")):
        items = list(run)
        turns += [_as_one_turn(items)] if role == "assistant" else items
    return turns


def _as_one_turn(items: list[Message]) -> Message:
    calls = (call for item in items for call in item.tool_calls)
    return Message(
        "assistant",
        "\n\n".join(item.content for item in items if item.content),
        "\n\n".join(item.thinking for item in items if item.thinking),
        tuple(replace(call, index=index) for index, call in enumerate(calls)),
        images=tuple(image for item in items for image in item.images),
    )


def _with_one_system(messages: list[Message]) -> list[Message]:
    """Codex opens with two system messages, and many templates take only one."""
    opening = list(takewhile(lambda each: each.role == "system" and not each.images, messages))
    if len(opening) < 2:
        return messages
    joined = message_from_parts("system", (each.content for each in opening))
    return [joined, *messages[len(opening) :]]


def _as_items(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class TextConfig(Fields):
    format: ResponseFormat = Field(default_factory=ResponseFormat)


class ResponseBody(CompatBody):
    input: Annotated[
        list[dict[str, Any]], Field(max_length=MAX_MESSAGES), BeforeValidator(_as_items)
    ] = Field(default_factory=list)
    instructions: str = ""
    tools: list[dict[str, Any]] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: OpenAiToolChoice = Field(default_factory=OpenAiToolChoice)
    parallel_tool_calls: bool = True
    max_output_tokens: TokenLimit | None = None
    reasoning: Reasoning = Field(default_factory=Reasoning)
    text: TextConfig = Field(default_factory=TextConfig)
    include: list[str] = Field(default_factory=list)
    top_logprobs: Integer = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    metadata: dict[str, Any] = Field(default_factory=dict)

    @property
    def asks_to_compact(self) -> bool:
        """Codex asks with an item of the input, where other clients use /responses/compact."""
        return any(item.get("type") == "compaction_trigger" for item in self.input)

    def toolbox(self) -> Toolbox:
        """For some models, Codex sends its tools as an item of the input."""
        declared = {"tools": self.tools}
        for index, item in enumerate(self.input):
            if item.get("type") == "additional_tools":
                field = f"input[{index}]"
                declared[f"{field}.tools"] = _MoreTools.read(item, within=field).tools
        return Toolbox(declared)

    def to_request(self, toolbox: Toolbox) -> GenerateRequest:
        self.refuse(
            previous_response_id=_NOT_STORED,
            conversation=_NOT_STORED,
            background="Puna stores no responses, so it has none to fetch later",
            prompt="Puna stores no prompts; send instructions",
            moderation="Puna does not moderate",
        )
        choice = self.tool_choice.choice(is_parallel=self.parallel_tool_calls)
        report_strictness(choice, is_strict=toolbox.is_strict)
        tools = self.tool_choice.allowed(toolbox.functions())
        conversation = Conversation(self._messages(), tools, think_for(self.reasoning.effort))
        grammar = self.text.format.grammar("text.format")
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        return replace(
            self.request_for(conversation, grammar, num_predict=self.max_output_tokens or None),
            top_logprobs=self.top_logprobs if has_logprobs else None,
            tool_choice=choice,
            may_drop_thinking=True,  # Codex asks every model to think.
        )

    def _messages(self) -> tuple[Message, ...]:
        messages = [Message("system", self.instructions)] if self.instructions else []
        is_history = history_flags(list(map(_role, self.input)))
        for index, item in enumerate(self.input):
            field = f"input[{index}]"
            if item.get("type") == "compaction":
                messages += read_compaction(item, field)
            elif _kind(item) == "item_reference" and any(m.role == "user" for m in messages):
                messages.append(_stand_in(item))
            else:
                messages.append(_message(item, field, is_history=is_history[index]))
        if not (turns := _in_turns(messages)):
            raise BadRequestError("input: must have a message")
        return with_tool_names(_with_one_system(turns))
