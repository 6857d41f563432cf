"""Anthropic's routes, and a reply as content blocks and the events that build them."""

from collections.abc import Iterator

from fastapi import Request, Response

from puna.api.anthropic.bodies import CountBody, MessagesBody
from puna.api.cache_owners import owned_request
from puna.api.http.json_encode import JsonObject
from puna.api.http.request_body import new_router, offload_if_large, read_body, service_of
from puna.api.http.responses import StreamEncoder, json_response
from puna.api.shared.replies import ReplyEvent, arguments_text, new_id, without_reply
from puna.messages.conversation import ToolCall
from puna.service.inference.count_tokens import count_prompt
from puna.service.inference.request import Done, Started

# Clients drop thinking that has no signature from their history. Puna checks none.
_SIGNATURE = "cHVuYQ=="
_EMPTY_BLOCKS: dict[str, JsonObject] = {
    "text": {"type": "text", "text": ""},
    "thinking": {"type": "thinking", "thinking": "", "signature": ""},
}

router = new_router("/v1/messages")


class MessageEncoder(StreamEncoder[ReplyEvent]):
    def __init__(self, body: MessagesBody) -> None:
        self._body = body
        self._blocks: list[JsonObject] = []
        self._open_block_type = ""
        self._texts: list[str] = []
        self._message: JsonObject = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": body.model,
            "stop_reason": None,
            "stop_sequence": None,
        }

    def encode_event(self, event: ReplyEvent) -> Iterator[JsonObject]:
        if isinstance(event, Started):
            # The cached count is not known yet. The last event corrects both numbers.
            self._message["usage"] = _usage(event.prompt_tokens, cached=0, generated=0)
            yield {"type": "message_start", "message": self.final_response()}
        elif isinstance(event, Done):
            yield from self._finish(event)
        else:
            yield from self._write("thinking", event.thinking)
            yield from self._write("text", event.text)
            for call in event.tool_calls:
                yield from self._call(call)

    def final_response(self) -> JsonObject:
        return self._message | {"content": list(self._blocks)}

    def keep_alive(self) -> JsonObject:
        return {"type": "ping"}

    def _write(self, kind: str, text: str) -> Iterator[JsonObject]:
        if not text:
            return
        if kind != self._open_block_type:
            yield from self._close()
            self._open_block_type = kind
            yield self._event("start", content_block=_EMPTY_BLOCKS[kind])
        self._texts.append(text)
        yield self._event("delta", delta={"type": f"{kind}_delta", kind: text})

    def _close(self) -> Iterator[JsonObject]:
        if not (kind := self._open_block_type):
            return
        block = {"type": kind, kind: "".join(self._texts)}
        self._open_block_type, self._texts = "", []
        if kind == "thinking":
            block["signature"] = _SIGNATURE
            yield self._event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        yield self._event("stop")
        self._blocks.append(block)

    def _call(self, call: ToolCall) -> Iterator[JsonObject]:
        yield from self._close()
        block: JsonObject = {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}
        yield self._event("start", content_block=block)
        delta = {"type": "input_json_delta", "partial_json": arguments_text(call)}
        yield self._event("delta", delta=delta)
        yield self._event("stop")
        self._blocks.append(block | {"input": call.arguments})

    def _finish(self, done: Done) -> Iterator[JsonObject]:
        yield from self._close()
        counts = done.counts
        usage = _usage(counts.prompt, counts.cached, counts.generated)
        reason = self._reason(done, counts.generated)
        sequence = done.stop_string if reason == "stop_sequence" else None
        ending = {"stop_reason": reason, "stop_sequence": sequence}
        self._message |= ending | {"usage": usage}
        yield {"type": "message_delta", "delta": ending, "usage": usage}
        yield {"type": "message_stop"}

    def _reason(self, done: Done, generated: int) -> str:
        if done.reason == "length":
            is_full = generated < self._body.max_tokens
            return "model_context_window_exceeded" if is_full else "max_tokens"
        if any(block["type"] == "tool_use" for block in self._blocks):
            return "tool_use"
        # A model's own stop strings only end its turn.
        is_asked = done.stop_string and done.stop_string in self._body.stop_sequences
        return "stop_sequence" if is_asked else "end_turn"

    def _event(self, name: str, **fields: object) -> JsonObject:
        return {"type": f"content_block_{name}", "index": len(self._blocks), **fields}


def _usage(prompt: int, cached: int, generated: int) -> JsonObject:
    """Unlike OpenAI's, `input_tokens` leaves out what came from the cache."""
    return {
        "input_tokens": prompt - cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached,
        "output_tokens": generated,
    }


@router.post("")
async def create_message(http: Request) -> Response:
    body = await read_body(http, MessagesBody)
    request = await owned_request(
        http, body, lambda it: it.to_request(num_predict=it.max_tokens or 1, stop=it.stop_sequences)
    )
    events = service_of(http).generator.generate(request)
    if not body.max_tokens:
        events = without_reply(events)
    return MessageEncoder(body).respond(events, stream=body.stream)


@router.post("/count_tokens")
async def count_tokens(http: Request) -> Response:
    body = await read_body(http, CountBody)
    request = await offload_if_large(http, body.to_request)
    return json_response({"input_tokens": await count_prompt(request, service_of(http))})
