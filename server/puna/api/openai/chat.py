"""/v1/chat/completions."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from puna.api.http.json_encode import JsonObject, LazyList
from puna.api.openai.bodies import (
    ChoicesBody,
    ContentParts,
    OpenAiToolChoice,
    Reasoning,
    TokenLimit,
    Tools,
    message_of,
)
from puna.api.openai.choices import ChoicesEncoder, ChoiceState
from puna.api.shared.content import (
    Arguments,
    history_flags,
    leave_out_built_in_tools,
    report_strictness,
    with_tool_names,
)
from puna.api.shared.fields import Think, think_for
from puna.api.shared.replies import (
    ReplyEvent,
    arguments_text,
    logprob_entry,
    merge_deltas,
    without_empty,
)
from puna.errors import BadRequestError
from puna.limits import MAX_MESSAGES, MAX_TOOLS, MAX_TOP_LOGPROBS
from puna.messages.conversation import Conversation, Message, ToolCall
from puna.messages.generate import Delta
from puna.service.inference.request import GenerateRequest, Started, ToolChoice
from puna.util.validation import Fields, Integer, in_lower_case


class FunctionCall(Fields):
    name: str
    arguments: Arguments = Field(default_factory=dict)


class ChatToolCall(Fields):
    id: str = ""
    function: FunctionCall


class ChatMessage(Fields):
    # Some templates know roles of their own, such as Granite's "control".
    role: Annotated[str, Field(pattern=r"^[a-z][\w-]{0,63}$"), BeforeValidator(in_lower_case)]
    content: ContentParts = Field(default_factory=list)
    refusal: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    name: str = ""
    tool_calls: list[ChatToolCall] = Field(default_factory=list)
    function_call: FunctionCall | None = None  # Older clients send their one call here.
    tool_call_id: str = ""

    @property
    def own_role(self) -> str:
        return "tool" if self.role == "function" else self.role

    def to_message(self, field: str, *, is_history: bool) -> Message:
        role = self.own_role
        message = message_of(role, self.content, f"{field}.content", is_history=is_history)
        functions = [(call.function, call.id) for call in self.tool_calls]
        if self.function_call and not functions:
            functions = [(self.function_call, "")]
        calls = tuple(
            ToolCall(function.name, function.arguments, call_id, index)
            for index, (function, call_id) in enumerate(functions)
        )
        return replace(
            message,
            content=message.content or self.refusal,
            thinking=self.reasoning or self.reasoning_content,
            tool_calls=calls,
            tool_name=self.name if role == "tool" else "",
            tool_call_id=self.tool_call_id,
        )


class FunctionDefinition(Fields):
    name: str = Field(min_length=1)
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False


class ChatTool(Fields):
    type: str = ""
    function: FunctionDefinition | None = None

    @property
    def is_built_in(self) -> bool:
        return not self.function and self.type not in ("", "function", "custom")


class ChatCompletionBody(ChoicesBody):
    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    # Tools stay as plain dictionaries, so that the template gets them exactly as they were sent.
    tools: list[dict[str, Any]] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: OpenAiToolChoice = Field(default_factory=OpenAiToolChoice)
    parallel_tool_calls: bool = True
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    logprobs: bool = False
    top_logprobs: Integer = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    modalities: list[Literal["text"]] = Field(default_factory=list)
    reasoning: Reasoning = Field(default_factory=Reasoning)
    think: Think = None

    def to_request(self) -> GenerateRequest:
        self.refuse(
            functions="this older form is not supported; send tools",
            audio="Puna writes only text",
            web_search_options="Puna does not search the web",
            moderation="Puna does not moderate",
        )
        is_history = history_flags([message.own_role for message in self.messages])
        messages = with_tool_names(
            message.to_message(f"messages[{index}]", is_history=is_history[index])
            for index, message in enumerate(self.messages)
        )
        choice = self.tool_choice.choice(is_parallel=self.parallel_tool_calls)
        tools = self.tool_choice.allowed(self._functions(choice))
        request = self.request_for(
            Conversation(messages, tools, self._think()),
            self.format_grammar(),
            num_predict=self.max_completion_tokens or self.max_tokens or None,
            repeat_penalty=self.repetition_penalty,
        )
        return replace(
            request,
            top_logprobs=self.top_logprobs if self.logprobs or self.top_logprobs else None,
            tool_choice=choice,
        )

    def _functions(self, choice: ToolChoice) -> Tools:
        functions, built_in = [], []
        for index, entry in enumerate(self.tools):
            tool = ChatTool.read(entry, within=f"tools[{index}]")
            if tool.is_built_in:
                built_in.append(tool.type)
            elif tool.function and "name" in entry.get("function", ()):  # Templates need that case.
                report_strictness(choice, is_strict=tool.function.strict)
                functions.append(entry)
            else:
                raise BadRequestError(f"tools[{index}].function: must be an object with a name")
        leave_out_built_in_tools(built_in, has_others=bool(functions))
        return tuple(functions)

    def _think(self) -> bool | str | None:
        level = think_for(self.reasoning.effort or self.reasoning_effort)
        return self.think if level is None else level


class ChatEncoder(ChoicesEncoder):
    id_prefix = "chatcmpl-"
    chunk_kind = "chat.completion.chunk"
    final_kind = "chat.completion"

    def __init__(self, body: ChatCompletionBody) -> None:
        super().__init__(body)
        self._has_logprobs = body.logprobs or bool(body.top_logprobs)
        self._call_counts = [0] * body.n
        self._unopened = self._choices

    def _streamed(self, choice: ChoiceState, event: ReplyEvent) -> Iterator[JsonObject]:
        entry = self._empty(choice)
        if isinstance(event, Started):
            # All choices open at once and in order, as the SDKs append each new one to their list.
            for each in self._unopened:
                yield self._empty(each) | {"delta": {"role": "assistant", "content": ""}}
            self._unopened = []
        elif isinstance(event, Delta):
            logprobs = _logprobs(event) if event.logprobs else None
            if event.text or event.thinking or logprobs:
                delta = _thinking(event) | {"content": event.text}
                yield entry | {"delta": delta, "logprobs": logprobs}
            for call in event.tool_calls:
                numbered = {"index": self._call_counts[choice.index]} | _call(call)
                self._call_counts[choice.index] += 1
                yield entry | {"delta": {"tool_calls": [numbered]}}
        else:
            yield entry | {"delta": {}, "finish_reason": self._reason(choice)}

    def _empty(self, choice: ChoiceState) -> JsonObject:
        delta = {"content": ""}
        return {"index": choice.index, "delta": delta, "logprobs": None, "finish_reason": None}

    def _final(self, choice: ChoiceState) -> JsonObject:
        reply = merge_deltas(choice.deltas)
        calls = [_call(call) for call in reply.tool_calls]
        message = {"role": "assistant", "content": reply.text or (None if calls else "")}
        return {
            "index": choice.index,
            "message": message | _thinking(reply) | without_empty({"tool_calls": calls}),
            "logprobs": _logprobs(reply) if self._has_logprobs else None,
            "finish_reason": self._reason(choice),
        }

    def _reason(self, choice: ChoiceState) -> str:
        if choice.done and choice.done.reason == "length":
            return "length"
        return "tool_calls" if self._call_counts[choice.index] else "stop"


def _thinking(delta: Delta) -> JsonObject:
    """Send Ollama's field and DeepSeek's, as each has clients that know no other."""
    text = delta.thinking
    return without_empty({"reasoning": text, "reasoning_content": text})


def _call(call: ToolCall) -> JsonObject:
    function = {"name": call.name, "arguments": arguments_text(call)}
    return {"id": call.id, "type": "function", "function": function}


def _logprobs(delta: Delta) -> JsonObject:
    return {"content": LazyList(logprob_entry, delta.logprobs), "refusal": None}
