"""Puna's templates for Ollama's renderers, against the prompts that Ollama 0.24 wrote."""

import json
from functools import cache

import pytest

from puna.chat import renderers
from puna.chat.inspection import find_end_of_turn, inspect
from puna.chat.output.learning import learn_format
from puna.chat.output.output_parser import ExpectedOutput
from puna.chat.output.tool_schemas import tools_by_name
from puna.chat.rendering import SpecialTexts, render, render_as_is
from puna.chat.templates import Template
from puna.messages.conversation import Conversation, Message, SpecialTokens, ToolCall
from puna.service.inference.multimodal import PromptImages
from tests.chat.output.families import TOOLS, split, tool
from tests.support.renderer_chats import (
    REFERENCE,
    RENDERERS,
    chat_request,
    fingerprint,
    model_reply,
)

ENDS = (
    *("<|im_end|>", "<turn|>", "<end_of_turn>", "<|user|>", "</assistant>", "<|eot|>"),
    *("<\uff5cend\u2581of\u2581sentence\uff5c>", "<|END_OF_TURN_TOKEN|>"),
)
SPECIAL = SpecialTokens("", "", {end: i for i, end in enumerate(ENDS)}, {}, frozenset(range(8)))
QUESTION = Message("user", "Hi")
WITH_TOOLS = [
    name for name in renderers.names() if not name.startswith("olmo3") or "think" not in name
]
NEWER = sorted(set(renderers.names()) - set(RENDERERS))


def template(renderer):
    return Template(
        renderers.find("gemma4-small" if renderer == "gemma4" else renderer), "renderer"
    )


def message(given):
    calls = tuple(
        ToolCall(call["function"]["name"], call["function"]["arguments"], call.get("id", ""))
        for call in given.get("tool_calls", ())
    )
    return Message(**given | {"tool_calls": calls, "images": tuple(given.get("images", ()))})


def prompt(renderer, *messages, tools=(), think=None):
    images = PromptImages({b"": None}, _secret=str(2**127))
    conversation = images.mark(Conversation(messages, tuple(tools), think))
    return images.readable(render(template(renderer), conversation, SpecialTexts()).prompt).text


@cache
def learned(renderer):
    own = template(renderer)
    return learn_format(own, inspect(own).capabilities, SPECIAL, find_end_of_turn(own, SPECIAL))


def read_back(renderer, text, tools, think):
    form, start = learned(renderer), prompt(renderer, QUESTION, tools=tools, think=think)
    is_thinking = bool(form.thinking) and start.rstrip().endswith(form.thinking.opener)
    thinking, content, calls = split(ExpectedOutput(form, tools_by_name(tools), is_thinking), text)
    return [thinking.strip(), content.strip(), list(map(list, calls))]


@pytest.mark.parametrize("renderer", RENDERERS)
def test_prompts_are_ollamas_byte_for_byte(renderer):
    expected = json.loads(REFERENCE.read_text())[renderer].split()
    assert expected.count("-") < len(expected) / 2  # A dash marks a difference that the docs list.
    for seed, wanted in enumerate(expected):
        request = chat_request(renderer, seed)
        messages = map(message, request.pop("messages"))
        assert wanted in ("-", fingerprint(prompt(renderer, *messages, **request))), seed


@pytest.mark.parametrize("renderer", RENDERERS)
def test_a_model_can_do_what_its_parser_in_ollama_can(renderer):
    traits = inspect(template(renderer))
    assert traits.capabilities == set(RENDERERS[renderer][1].split()) - {"vision"}
    assert find_end_of_turn(template(renderer), SPECIAL)


@pytest.mark.parametrize("renderer", RENDERERS)
def test_thinking_text_and_calls_are_read_back(renderer):
    for seed in range(12):
        request, text, meant = model_reply(renderer, seed)
        assert read_back(renderer, text, request["tools"], request["think"]) == meant, text


@pytest.mark.parametrize("renderer", NEWER)
def test_a_renderer_that_is_newer_than_the_reference_reads_back_its_own_turns(renderer):
    calls = [["book", {"code": "A\nB", "extras": ["cot"], "nights": 3}], ["book.list-all", {}]]
    for meant in (["Hm.", "", calls], ["Hm.", "Done.", []]):
        answer = Message("assistant", meant[1], meant[0], tuple(ToolCall(*c) for c in meant[2]))
        chat = Conversation((QUESTION, answer), TOOLS, think=True)
        whole = render_as_is(template(renderer), chat, SpecialTexts(), open_reply=False)
        start = prompt(renderer, QUESTION, tools=TOOLS, think=True)
        text = (
            whole.removeprefix(start) if whole.startswith(start) else whole[whole.rindex("Hm.") :]
        )
        for end in ENDS:
            text = text.partition(end)[0]
        assert read_back(renderer, text, TOOLS, think=True) == meant


@pytest.mark.parametrize("renderer", WITH_TOOLS)
def test_the_parts_of_a_schema_that_ollama_cuts_stay(renderer):
    offered = tool(
        "file",
        description={"type": "string", "pattern": "zq-pattern"},
        level={"type": "integer", "enum": [7001], "default": 7002},
        owner={"anyOf": [{"$ref": "#/$defs/zq-user"}, {"type": "null"}]},
        rows={"type": "array", "items": {"properties": {"type": {"const": "zq-const"}}}},
    )
    offered["function"]["parameters"] |= {"$defs": {"zq-user": {"title": "zq-title"}}}
    text = prompt(renderer, QUESTION, tools=[offered])
    wanted = ("zq-pattern", "7001", "7002", "#/$defs/zq-user", "zq-const", "zq-title")
    assert [each for each in wanted if each not in text] == []


@pytest.mark.parametrize("renderer", WITH_TOOLS)
def test_what_ollama_would_drop_or_garble_reaches_the_model(renderer):
    call = ToolCall("book", {"nights": 12345678, "note": None})
    text = prompt(
        renderer,
        *(QUESTION, Message("developer", "zq-rule"), Message("tool", "zq-orphan"), QUESTION),
        *(Message("assistant", tool_calls=(call,)), Message("tool", "ok")),
        tools=TOOLS,
    )
    assert [each for each in ("zq-rule", "zq-orphan", "12345678") if each not in text] == []
    assert "<nil>" not in text


@pytest.mark.parametrize(
    ("name", "parameters", "variant"),
    [
        ("gemma4:latest", 8e9, "gemma4-small"),
        ("gemma4:E4B", 20e9, "gemma4-small"),
        ("gemma4:12b", 11.9e9, "gemma4-large"),
        ("mine:latest", 26e9, "gemma4-large"),
    ],
)
def test_gemma4s_form_follows_its_name_and_then_its_size(name, parameters, variant):
    assert renderers.gemma4_variant(name, parameters) == variant
