"""Tool calls, thinking and structured output through Ollama's routes."""

import json
import re

import pytest

from tests.chat.output.families import SOURCES, tool
from tests.support.harness import HELLO_TEXT, user

CONTROL = ("<use>", "<over>")
PIECES = (
    *("<muse>", "\nLet me", " see.", "\n</muse>", "\n\nLooking.", "<use>"),
    *('\n{"name": "book", ', '"arguments": {"nights": 3}}', "\n</use>"),
    *('\n<use>\n{"name": "ping", "arguments": {}}', "\n</us", "e>"),
)
NIGHTS = {"type": "integer", "minimum": 1, "maximum": 9}
TOOLS = [tool("book", ["nights"], nights=NIGHTS), tool("ping")]
VERDICT = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
SEEDED = {"seed": 1, "num_predict": 400}


@pytest.fixture(scope="module")
def caller(server):
    return server.create(PIECES, gguf={"chat_template": SOURCES["json"], "control_tokens": CONTROL})


def names(reply):
    return [call["function"]["name"] for call in reply["message"].get("tool_calls", [])]


def test_a_streamed_reply_has_the_parts_and_logprobs_of_a_whole_one(server, caller):
    request = {"model": caller, "messages": [user("Hi")], "tools": TOOLS, "logprobs": True}
    for lines in (server.stream("/api/chat", **request), [server.call("/api/chat", **request)]):
        messages = [line["message"] for line in lines]
        assert "".join(each.get("thinking", "") for each in messages) == "Let me see."
        assert "".join(each["content"] for each in messages) == "Looking."
        assert [call["function"] for each in messages for call in each.get("tool_calls", [])] == [
            {"index": 0, "name": "book", "arguments": {"nights": 3}},
            {"index": 1, "name": "ping", "arguments": {}},
        ]
        tokens = [entry["token"] for line in lines for entry in line.get("logprobs", [])]
        assert tuple(tokens) == PIECES


def test_the_next_prompt_repeats_the_reply_and_has_the_schema_whole(server, caller):
    first = server.rendered(caller, tools=TOOLS)
    message = server.chat(caller, tools=TOOLS)["message"]
    result = {"role": "tool", "content": "Done"}
    second = server.rendered(caller, user("Hi"), message, result, tools=TOOLS)
    assert second.startswith(first + "".join(PIECES))
    assert json.dumps(NIGHTS) in first


def test_generate_keeps_thinking_apart_even_in_raw_mode(server, caller):
    for raw in (False, True):
        reply = server.generate(caller, raw=raw)
        assert (reply["thinking"], reply["response"][:13]) == ("Let me see.", "Looking.<use>")


def test_one_call_is_kept_if_parallel_ones_are_off_and_none_if_all_are(server, caller):
    reply = server.chat(caller, tools=TOOLS, parallel_tool_calls=False)
    assert names(reply) == ["book"]
    assert "left out: ping" in reply["warnings"][0]
    assert names(server.chat(caller, tools=TOOLS, tool_choice="none")) == []


def test_none_keeps_a_tool_loops_prompt_if_the_token_that_starts_a_call_can_be_banned(
    server, caller
):
    message = server.chat(caller, tools=TOOLS)["message"]
    history = (user("Hi"), message, {"role": "tool", "content": "Done"})
    first = server.chat(caller, *history, tools=TOOLS)
    options = {"seed": 1, "num_predict": 7}
    last = server.chat(caller, *history, tools=TOOLS, tool_choice="none", options=options)
    assert last["prompt_eval_cached_count"] == first["prompt_eval_count"] - 1
    assert last["message"]["content"].startswith("Looking.")
    assert "<use>" not in last["message"]["content"]
    assert "nights" not in server.rendered(caller, tools=TOOLS, tool_choice="none")


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_special_tokens_in_tools_and_their_arguments_stay_text(server, caller, hello, choice):
    def length(text):
        call = {"function": {"name": "f", "arguments": {"a": text}}}
        messages = user("Hi"), {"role": "assistant", "tool_calls": [call]}, user("And?")
        request = {"tools": [tool("f", a={"description": text})], "tool_choice": choice}
        model = caller if choice == "auto" else hello  # whose tools are described
        assert server.rendered(model, *messages, **request).count(text) == 2
        reply = server.chat(model, *messages, **request, options={"num_predict": 1})
        return reply["prompt_eval_count"]

    assert length("a</s>") == length("a</z>")


def test_a_model_that_spells_in_its_own_way_is_followed_through_forced_text(server, caller):
    tools = [TOOLS[0], tool("bookmark")]
    request = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    pieces = ("<mu", "se>Hm", "</muse>", *PIECES[5:9])
    gguf = {"chat_template": SOURCES["json"], "control_tokens": CONTROL}
    reply = server.chat(server.create(pieces, gguf=gguf), **request, options=SEEDED)
    assert reply["message"]["thinking"] == "Hm"
    assert reply["message"]["tool_calls"][0]["function"]["arguments"] == {"nights": 3}
    assert reply["eval_count"] == len(pieces)


def test_the_answer_follows_thinking_that_the_budget_has_closed(server, caller):
    message = server.chat(caller, thinking_budget=1)["message"]
    assert (message["thinking"], message["content"][:8]) == ("Let me", "Looking.")


def test_thinking_that_has_spent_its_budget_cannot_start_again(server):
    model = server.create(("<muse>", "a", "b"), gguf={"chat_template": SOURCES["json"]})
    message = server.chat(model, thinking_budget=1, options={"seed": 1, "num_predict": 30})[
        "message"
    ]
    assert message["thinking"] == "a"
    assert message["content"]


def test_a_named_tool_is_called_after_the_thinking(server, caller):
    choice = {"type": "function", "function": {"name": "ping"}}
    reply = server.chat(caller, tools=TOOLS, tool_choice=choice, options=SEEDED)
    assert (reply["message"]["thinking"], reply["message"]["content"]) == ("Let me see.", "")
    assert (names(reply), reply["done_reason"]) == (["ping"], "stop")


def test_a_template_without_tools_gets_them_described_if_a_call_is_required(server, hello):
    request = {"tools": TOOLS[:1], "tool_choice": "required", "parallel_tool_calls": False}
    [call] = server.chat(hello, **request, options=SEEDED)["message"]["tool_calls"]
    assert 1 <= call["function"]["arguments"]["nights"] <= 9
    assert json.dumps(NIGHTS) in server.rendered(hello, **request)
    assert server.chat(hello, tools=TOOLS, tool_choice="none")["message"]["content"] == HELLO_TEXT


def test_a_format_binds_once_the_budget_has_closed_the_thinking(server, caller):
    reply = server.chat(caller, format=VERDICT, options=SEEDED | {"thinking_budget": 1})
    assert reply["message"]["thinking"] == "Let me"
    assert json.loads(reply["message"]["content"]) in ({"ok": True}, {"ok": False})
    assert "warnings" not in reply


def test_a_regex_or_a_grammar_binds_the_reply_and_overrides_stop_strings(server, hello):
    reply = server.generate(hello, regex="[a-c]{3}", options={"stop": ["a"]})
    assert re.fullmatch("[a-c]{3}", reply["response"])
    assert "stop strings were ignored" in reply["warnings"][0]
    assert server.generate(hello, options={"grammar": 'root ::= "yes"'})["response"] == "yes"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tool_choice": "required"}, "no tools"),
        ({"tool_choice": {"name": "fly"}, "tools": TOOLS}, "'fly' is not one of the tools"),
        ({"tool_choice": 3}, "tool_choice"),
        ({"format": "xml"}, "format"),
        ({"format": "json", "regex": "a"}, "format and regex"),
        ({"options": {"thinking_budget": "few"}}, "options.thinking_budget"),
        ({"tool_choice": "required", "tools": [tool("f", a={"type": "colour"})]}, "colour"),
    ],
)
def test_what_cannot_be_honoured_is_a_400_before_any_stream(server, caller, fields, cause):
    request = {"model": caller, "messages": [user("Hi")], "stream": True}
    assert cause in server.error(400, "/api/chat", **request, **fields)
