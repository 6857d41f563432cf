"""A reply to /v1/responses as output items, and the events that build them."""

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from puna.api.http.json_encode import JsonObject, LazyList
from puna.api.http.responses import StreamEncoder
from puna.api.openai.compaction import compaction_item
from puna.api.openai.responses_body import ResponseBody, Toolbox
from puna.api.shared.replies import ReplyEvent, logprob_entry, new_id, without_empty
from puna.messages.conversation import ToolCall
from puna.messages.generate import Delta, Logprob
from puna.service.inference.request import Done, GenerateRequest, Started
from puna.service.inference.summarise import Summary


@dataclass(frozen=True, slots=True)
class ThinkingCount:
    """An event that comes just before `Done`, with the length of the reply's thinking."""

    tokens: int


@dataclass(frozen=True, slots=True)
class _Kind:
    """The names that differ between the two items that hold text: reasoning and a message."""

    type: str
    id_prefix: str
    parts_key: str
    part_event: str
    text_event: str


_REASONING = _Kind(
    "reasoning", "rs_", "summary", "reasoning_summary_part", "reasoning_summary_text"
)
_MESSAGE = _Kind("message", "msg_", "content", "content_part", "output_text")
# For each kind of call: its id's prefix, its text's key, and its text's event.
_CALLS = {
    "function_call": ("fc_", "arguments", "function_call_arguments"),
    "custom_tool_call": ("ctc_", "input", "custom_tool_call_input"),
}


@dataclass(slots=True)
class _OpenItem:
    kind: _Kind
    id: str
    texts: list[str] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)

    def part(self) -> JsonObject:
        text = "".join(self.texts)
        if self.kind is _REASONING:
            return {"type": "summary_text", "text": text}
        logprobs = LazyList(logprob_entry, tuple(self.logprobs))
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    def item(self, status: str) -> JsonObject:
        parts = [] if status == "in_progress" else [self.part()]
        item = {"id": self.id, "type": self.kind.type, self.kind.parts_key: parts}
        if self.kind is _MESSAGE:
            return item | {"role": "assistant", "status": status}
        # Some clients send reasoning back only if it has this. As in Ollama, it is the plain text.
        return item | without_empty({"encrypted_content": "".join(self.texts)})


ResponseEvent = ReplyEvent | ThinkingCount | Summary


class ResponseEncoder(StreamEncoder[ResponseEvent]):
    def __init__(self, body: ResponseBody, request: GenerateRequest, toolbox: Toolbox) -> None:
        self._toolbox = toolbox
        self._numbers = itertools.count()
        self._items: list[JsonObject] = []
        self._open_item: _OpenItem | None = None
        self._thinking_tokens = 0
        self._response = _new_response(body, request)

    def encode_event(self, event: ResponseEvent) -> Iterator[JsonObject]:
        if isinstance(event, Delta):
            if event.thinking:
                yield from self._write(_REASONING, event.thinking, ())
            is_in_message = self._open_item and self._open_item.kind is _MESSAGE
            if event.text or (event.logprobs and is_in_message):
                yield from self._write(_MESSAGE, event.text, event.logprobs)
            for call in event.tool_calls:
                yield from self._call(call)
        elif isinstance(event, Started):
            yield _event("created", response=self.final_response())
            yield self.keep_alive()
        elif isinstance(event, ThinkingCount):
            self._thinking_tokens = event.tokens
        elif isinstance(event, Summary):
            item = compaction_item(event)
            yield self._added(item)
            yield self._done(item)
        else:
            yield from self._finish(event)

    def final_response(self) -> JsonObject:
        return self._response | {"output": list(self._items)}

    def frame(self, line: JsonObject) -> Iterator[bytes]:
        return super().frame(line | {"sequence_number": next(self._numbers)})

    def keep_alive(self) -> JsonObject:
        return _event("in_progress", response=self.final_response())

    def failure(self, body: JsonObject) -> list[JsonObject]:
        """The SDKs raise at an `error`, and Codex reads the cause from the failed response."""
        cause = body["error"]
        error = {"code": cause["code"] or "server_error", "message": cause["message"]}
        response = self.final_response() | {"status": "failed", "error": error}
        return [
            {"type": "error", **error, "param": None, "error": cause | error},
            _event("failed", response=response),
        ]

    def _write(self, kind: _Kind, text: str, logprobs: Sequence[Logprob]) -> Iterator[JsonObject]:
        if not (self._open_item and self._open_item.kind is kind):
            yield from self._open(kind)
        assert self._open_item
        self._open_item.texts.append(text)
        self._open_item.logprobs += logprobs
        extra = {"logprobs": LazyList(logprob_entry, logprobs)} if kind is _MESSAGE else {}
        yield self._about(self._open_item, f"{kind.text_event}.delta", delta=text, **extra)

    def _open(self, kind: _Kind) -> Iterator[JsonObject]:
        yield from self._close()
        open_item = self._open_item = _OpenItem(kind, new_id(kind.id_prefix))
        yield self._added(open_item.item("in_progress"))
        yield self._about(open_item, f"{kind.part_event}.added", part=open_item.part())

    def _close(self, status: str = "completed") -> Iterator[JsonObject]:
        if not (open_item := self._open_item):
            return
        self._open_item, kind, part = None, open_item.kind, open_item.part()
        extra = {"logprobs": part["logprobs"]} if kind is _MESSAGE else {}
        yield self._about(open_item, f"{kind.text_event}.done", text=part["text"], **extra)
        yield self._about(open_item, f"{kind.part_event}.done", part=part)
        yield self._done(open_item.item(status))

    def _call(self, call: ToolCall) -> Iterator[JsonObject]:
        yield from self._close()
        item = self._toolbox.item(call)
        prefix, key, name = _CALLS[item["type"]]
        item |= {"id": new_id(prefix), "call_id": call.id, "status": "completed"}
        place = {"item_id": item["id"], "output_index": len(self._items)}
        yield self._added(item | {key: "", "status": "in_progress"})
        yield _event(f"{name}.delta", **place, delta=item[key])
        yield _event(f"{name}.done", **place, **{key: item[key]}, name=item["name"])
        yield self._done(item)

    def _finish(self, done: Done) -> Iterator[JsonObject]:
        status = "incomplete" if done.reason == "length" else "completed"
        if not (self._items or self._open_item):
            yield from self._open(_MESSAGE)
        yield from self._close(status)
        if status == "completed":
            self._response["completed_at"] = int(time.time())
        else:
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        self._response |= {"status": status, "usage": self._usage(done)}
        yield _event(status, response=self.final_response())

    def _usage(self, done: Done) -> JsonObject:
        prompt, cached, generated = done.counts.prompt, done.counts.cached, done.counts.generated
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": generated,
            "output_tokens_details": {"reasoning_tokens": min(self._thinking_tokens, generated)},
            "total_tokens": prompt + generated,
        }

    def _about(self, open_item: _OpenItem, name: str, **fields: object) -> JsonObject:
        place = {"item_id": open_item.id, "output_index": len(self._items)}
        return _event(name, **place, **{f"{open_item.kind.parts_key}_index": 0}, **fields)

    def _added(self, item: JsonObject) -> JsonObject:
        return _event("output_item.added", output_index=len(self._items), item=item)

    def _done(self, item: JsonObject) -> JsonObject:
        self._items.append(item)
        return _event("output_item.done", output_index=len(self._items) - 1, item=item)


class CompactionEncoder(ResponseEncoder):
    def final_response(self) -> JsonObject:
        response = super().final_response()
        kept = {key: response[key] for key in ("id", "created_at", "output", "usage")}
        return kept | {"object": "response.compaction"}


def _event(name: str, /, **fields: object) -> JsonObject:
    return {"type": f"response.{name}", **fields}


def _new_response(body: ResponseBody, request: GenerateRequest) -> JsonObject:
    choice = body.tool_choice
    named_choice = choice.model_dump(exclude_unset=True) if choice.name or choice.tools else None
    return {
        "id": new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "completed_at": None,
        "model": body.model,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "usage": None,
        "instructions": body.instructions or None,
        "max_output_tokens": body.max_output_tokens,
        "metadata": body.metadata,
        "parallel_tool_calls": body.parallel_tool_calls,
        "previous_response_id": None,
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "store": False,
        "background": False,
        "temperature": request.options.get("temperature"),
        "top_p": request.options.get("top_p"),
        "text": {"format": body.text.format.model_dump(by_alias=True, exclude_none=True)},
        "tool_choice": named_choice or request.tool_choice.mode,
        "tools": body.tools,
        "truncation": body.truncation,
    }
