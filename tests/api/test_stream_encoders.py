"""From the one stream of events to each API's, checked against the official clients' types."""

import asyncio
import json
import random
from types import SimpleNamespace

import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from puna.api.anthropic.bodies import MessagesBody
from puna.api.anthropic.routes import MessageEncoder
from puna.api.http import json_encode, responses
from puna.api.openai.chat import ChatCompletionBody, ChatEncoder
from puna.api.openai.responses_body import ResponseBody
from puna.api.openai.responses_stream import ResponseEncoder
from puna.messages.conversation import ToolCall
from puna.messages.generate import Delta, Logprob, TokenCounts
from puna.service.inference.request import Done, Started

HI = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9}
TOOLS = [
    {"type": "custom", "name": "patch"},
    {
        "type": "namespace",
        "name": "fs",
        "description": "Files",
        "tools": [{"type": "function", "name": "ls"}],
    },
]
CALLS = (ToolCall("patch", {"input": "+é\n"}, "a"), ToolCall("fs__ls", {"all": True}, "b"))
DONE = Done("stop", counts=TokenCounts(prefilled=10, cached=20, generated=5))
CHAT, RESPONSES, MESSAGES = PATHS = ("/v1/chat/completions", "/v1/responses", "/v1/messages")
EVENT_TYPES = {
    CHAT: TypeAdapter(ChatCompletionChunk),
    RESPONSES: TypeAdapter(ResponseStreamEvent),
    MESSAGES: TypeAdapter(RawMessageStreamEvent),
}


def transcript_for(path):
    if path == CHAT:
        return ChatEncoder(ChatCompletionBody.read(HI))
    if path == MESSAGES:
        return MessageEncoder(MessagesBody.read(HI))
    body = ResponseBody.read({"model": "m", "input": "Hi", "tools": TOOLS})
    return ResponseEncoder(body, body.to_request(body.toolbox()), body.toolbox())


def serve(path, events, *, stream=True):
    """The body that is sent. An item of `events` may be a function, to await with the replies."""
    replies, sent = responses.OpenReplies(), []

    async def source():
        for event in events:
            if callable(event):
                await event(replies, sent)
            else:
                yield (0, event) if path == CHAT else event

    async def send(message):
        sent.append(message.get("body", b""))

    scope = {
        "type": "http",
        "path": path,
        "app": SimpleNamespace(state=SimpleNamespace(replies=replies)),
    }
    response = transcript_for(path).respond(source(), stream=stream)
    asyncio.run(response(scope, asyncio.Event().wait, send))
    return b"".join(sent).decode()


def data_of(body):
    return [json.loads(line[6:]) for line in body.split("\n") if line.startswith("data: {")]


def chat_parts(deltas):
    calls = [call["function"] for delta in deltas for call in delta.get("tool_calls", [])]
    texts = ["".join(delta.get(key) or "" for delta in deltas) for key in ("reasoning", "content")]
    return *texts, "".join(call["arguments"] for call in calls)


def streamed_parts(path, lines):
    """The thinking, the text and the arguments."""
    if path == CHAT:
        return chat_parts([line["choices"][0]["delta"] for line in lines])
    if path == MESSAGES:
        deltas = [line["delta"] for line in lines if line["type"] == "content_block_delta"]
        keys = ("thinking", "text", "partial_json")
        return tuple("".join(delta.get(key, "") for delta in deltas) for key in keys)
    endings = ("summary_text.delta", "output_text.delta", ("arguments.delta", "input.delta"))
    return tuple("".join(e["delta"] for e in lines if e["type"].endswith(end)) for end in endings)


def compact(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def whole_parts(path, whole):
    if path == CHAT:
        return chat_parts([ChatCompletion.model_validate(whole).choices[0].message.to_dict()])
    if path == MESSAGES:
        blocks = Message.model_validate(whole).to_dict()["content"]
        texts = ["".join(block.get(key, "") for block in blocks) for key in ("thinking", "text")]
        return *texts, "".join(compact(block["input"]) for block in blocks if "input" in block)
    items = whole["output"]
    thinking = "".join(part["text"] for item in items for part in item.get("summary", []))
    arguments = "".join(item.get("arguments", item.get("input", "")) for item in items)
    return thinking, Response.model_validate(whole).output_text, arguments


@pytest.mark.parametrize("path", PATHS)
def test_any_reply_is_valid_and_the_same_whole_or_streamed(path):
    rng = random.Random(0)
    words = ["", "", "a", "\n\ndata: ", "é\u2028"]
    for _ in range(15):
        deltas = [
            Delta(rng.choice(words), (), rng.choice(words), CALLS[: rng.choice([0, 0, 1, 2])])
            for _ in range(rng.randrange(5))
        ]
        events = [Started(30), *deltas, DONE]
        lines = data_of(serve(path, events))
        for line in lines:
            EVENT_TYPES[path].validate_python(line)
        parts = streamed_parts(path, lines)
        assert parts == whole_parts(path, json.loads(serve(path, events, stream=False)))
        assert parts[:2] == ("".join(d.thinking for d in deltas), "".join(d.text for d in deltas))
        assert bool(parts[2]) == any(delta.tool_calls for delta in deltas)


def test_choices_are_opened_in_order_whichever_starts_first():
    chunks = ChatEncoder(ChatCompletionBody.read(HI | {"n": 3})).encode_event((2, Started(30)))
    assert [chunk["choices"][0]["index"] for chunk in chunks] == [0, 1, 2]


def test_a_call_comes_back_as_the_kind_of_tool_that_was_offered():
    body = serve(RESPONSES, [Started(30), Delta("", tool_calls=CALLS), DONE], stream=False)
    patch, ls = json.loads(body)["output"]
    assert (patch["type"], patch["name"], patch["input"]) == ("custom_tool_call", "patch", "+é\n")
    assert (ls["type"], ls["namespace"], ls["name"]) == ("function_call", "fs", "ls")


def test_a_response_that_was_cut_is_incomplete():
    cut = Done("length", counts=DONE.counts)
    last = data_of(serve(RESPONSES, [Started(30), Delta("a"), cut]))[-1]
    assert last["type"] == "response.incomplete"
    assert last["response"]["incomplete_details"] == {"reason": "max_output_tokens"}


@pytest.mark.parametrize("path", PATHS)
def test_a_silent_stream_is_kept_alive_by_events_that_change_nothing(path, monkeypatch):
    monkeypatch.setattr(responses, "KEEP_ALIVE_SECONDS", 0.001)

    async def long_prompt(_replies, sent):
        before = len(sent)
        while len(sent) < before + 3:
            await asyncio.sleep(0.001)

    lines = data_of(serve(path, [Started(30), long_prompt, Delta("a"), DONE]))
    assert streamed_parts(path, lines) == ("", "a", "")
    for line in lines:
        assert line == {"type": "ping"} or EVENT_TYPES[path].validate_python(line)
    if path == RESPONSES:
        assert [line["sequence_number"] for line in lines] == list(range(len(lines)))


@pytest.mark.parametrize("stream", [False, True])
def test_others_get_turns_while_many_logprobs_are_written_and_no_event_is_overtaken(
    stream, monkeypatch
):
    monkeypatch.setattr(responses, "KEEP_ALIVE_SECONDS", 0.001)
    monkeypatch.setattr(json_encode, "TURN_SECONDS", 0)
    entries = tuple(Logprob(b"a", -number, ((b"b", -1.5),)) for number in range(2000))
    turns = []

    def take_turns():
        turns.append(asyncio.get_running_loop().call_soon(take_turns))

    async def another_request(_replies, _sent):
        take_turns()

    events = [Started(30), Delta("a" * 2000, entries), another_request, DONE]
    body = serve(RESPONSES, events, stream=stream)
    lines = data_of(body)
    whole = lines[-1]["response"] if stream else json.loads(body)
    written = whole["output"][0]["content"][0]["logprobs"]
    assert [entry["logprob"] for entry in written] == [entry.logprob for entry in entries]
    assert written[-1]["top_logprobs"] == [{"token": "b", "logprob": -1.5, "bytes": [98]}]
    assert [line["sequence_number"] for line in lines] == list(range(len(lines)))
    assert len(turns) > 20


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", PATHS)
def test_a_shutdown_ends_a_reply_with_its_dialects_error(path, stream):
    async def shut_down(replies, _sent):
        replies.cut()
        await asyncio.Event().wait()

    body = serve(path, [Started(30), Delta("a"), shut_down], stream=stream)
    last = data_of(body)[-1] if stream else json.loads(body)
    assert last.get("response", last)["error"]["message"] == "the server is shutting down"
    assert "[DONE]" not in body
    if path == MESSAGES:
        assert (last["type"], last["error"]["type"]) == ("error", "overloaded_error")
