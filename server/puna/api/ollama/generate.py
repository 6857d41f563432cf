"""/api/generate and /api/chat."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace

from fastapi import Request, Response

from puna.api.cache_owners import owned_request
from puna.api.http.json_encode import JsonObject, LazyList
from puna.api.http.request_body import new_router, read_body, service_of
from puna.api.http.responses import Framing, StreamResponse
from puna.api.ollama.bodies import ChatBody, GenerateBody, OllamaBody, to_messages
from puna.api.shared.content import decode_images
from puna.api.shared.fields import read_tool_choice, schema_grammar
from puna.api.shared.replies import logprob_entry, merge_deltas, timestamp, without_empty
from puna.errors import BadRequestError
from puna.messages.conversation import Conversation, Message, ToolCall
from puna.messages.generate import Delta, Logprob
from puna.service.inference.request import Done, GenerateRequest, Started

router = new_router()


@router.post("/api/generate")
async def generate(http: Request) -> Response:
    body = await read_body(http, GenerateBody)
    return _respond(http, await owned_request(http, body, _generate_request), _response)


@router.post("/api/chat")
async def chat(http: Request) -> Response:
    body = await read_body(http, ChatBody)
    return _respond(http, await owned_request(http, body, _chat_request), _message)


def _generate_request(body: GenerateBody) -> GenerateRequest:
    images = decode_images(body.images, "images")
    if body.raw and (body.system or body.template or body.context or body.suffix):
        raise BadRequestError("raw mode does not support template, system, suffix or context")
    messages = [Message("system", body.system)] if body.system else []
    question = Message("user", body.prompt, images=images)
    messages = [*messages, question] if body.prompt or body.suffix or images else []
    conversation = Conversation(tuple(messages), (), body.think, body.suffix, is_chat=False)
    return replace(
        _request(body, conversation),
        template=body.template,
        raw=body.raw,
        splits_raw=body.think is not False,
        context=body.context,
    )


def _chat_request(body: ChatBody) -> GenerateRequest:
    messages = to_messages(body.messages)
    request = _request(body, Conversation(messages, tuple(body.tools), body.think))
    choice = read_tool_choice(body.tool_choice, is_parallel=body.parallel_tool_calls)
    return replace(request, tool_choice=choice)


def _response(delta: Delta) -> JsonObject:
    return {"response": delta.text} | without_empty({"thinking": delta.thinking})


def _message(delta: Delta) -> JsonObject:
    parts = {"thinking": delta.thinking, "tool_calls": [_call(each) for each in delta.tool_calls]}
    return {"message": {"role": "assistant", "content": delta.text} | without_empty(parts)}


def _call(call: ToolCall) -> JsonObject:
    function = {"index": call.index, "name": call.name, "arguments": call.arguments}
    return {"id": call.id, "function": function}


def _request(body: OllamaBody, conversation: Conversation) -> GenerateRequest:
    constraints, options = body.split_options(body.options)
    schema = None if body.format is None else schema_grammar(body.format, "format")
    return GenerateRequest(
        body.model,
        body.with_switches(conversation),
        options=options,
        keep_alive=body.keep_alive,
        truncate=body.truncate,
        shift=body.shift,
        top_logprobs=body.top_logprobs if body.logprobs else None,
        stream=body.stream,
        render_only=body.render_only,
        grammar=constraints.to_grammar(schema),
        thinking_budget=constraints.thinking_limit,
        may_drop_thinking=body.think is None,
    )


class _ReplyFraming(Framing):
    """Its keep-alive is a line with no text, such as Ollama itself sends."""

    def __init__(self, line: Callable[[Delta], JsonObject]) -> None:
        self._line = line

    def keep_alive(self) -> JsonObject:
        return self._line(Delta(""))


def _respond(
    http: Request, request: GenerateRequest, wrap: Callable[[Delta], JsonObject]
) -> Response:
    # As in Ollama, a load or a render is answered with one JSON object, even if it asks to stream.
    stream = request.stream and bool(request.conversation.messages) and not request.render_only

    def line(delta: Delta) -> JsonObject:
        fields = {"model": request.model, "created_at": timestamp()} | wrap(delta)
        if delta.logprobs:
            fields["logprobs"] = LazyList(_logprob, delta.logprobs)
        return fields | {"done": False}

    async def lines() -> AsyncGenerator[JsonObject]:
        unsent: list[Delta] = []
        async with aclosing(service_of(http).generator.generate(request)) as events:
            async for event in events:
                if isinstance(event, Done):
                    yield line(merge_deltas(unsent)) | _final_fields(event, request)
                elif isinstance(event, Started):
                    continue
                elif stream:
                    yield line(event)
                else:
                    unsent.append(event)

    return StreamResponse(lines(), stream=stream, framing=_ReplyFraming(line))


def _final_fields(done: Done, request: GenerateRequest) -> JsonObject:
    fields: JsonObject = {"done": True}
    if done.reason == "render":
        fields["_debug_info"] = {"rendered_template": done.rendered}
    else:
        fields["done_reason"] = done.reason
    has_context = not (request.conversation.is_chat or request.raw)
    fields |= without_empty({"context": has_context and done.tokens, "warnings": done.warnings})
    if not (durations := done.durations):
        return fields
    return fields | {
        "total_duration": durations.total_ns,
        "load_duration": durations.load_ns,
        "prompt_eval_count": done.counts.prompt,
        "prompt_eval_cached_count": done.counts.cached,
        "prompt_eval_duration": durations.prefill_ns,
        "eval_count": done.counts.generated,
        "eval_duration": durations.decode_ns,
        "draft_count": done.counts.drafted,
        "draft_accepted_count": done.counts.accepted,
    }


def _logprob(entry: Logprob) -> JsonObject:
    fields = logprob_entry(entry)
    if not entry.top:
        del fields["top_logprobs"]
    return fields
