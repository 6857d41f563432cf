"""From each API's body to the one request."""

import base64
import json
import random

import pytest

from puna.api.anthropic.bodies import MessagesBody
from puna.api.openai.chat import ChatCompletionBody
from puna.api.openai.choices import variations
from puna.api.openai.completions import CompletionBody
from puna.api.openai.responses_body import ResponseBody
from puna.api.shared.content import decode_image
from puna.errors import BadRequestError
from puna.messages.conversation import IMAGE_PLACE, Message, ToolCall
from puna.service.inference.request import ToolChoice

HI = [{"role": "user", "content": "Hi"}]
IMAGE = b"\x89PNG\xfb\xff\xfe."
ENCODED = base64.b64encode(IMAGE).decode()
DATA_URL = f"data:image/png;base64,{ENCODED}"
SCHEMA = {"$defs": {"N": {"type": "integer"}}, "properties": {"Z": {"$ref": "#/$defs/N"}, "a": {}}}
LS = {"name": "ls", "description": "", "parameters": SCHEMA}
LS_TOOL = {"type": "function", "function": LS}


def chat(**fields):
    return ChatCompletionBody.read({"messages": HI} | fields).to_request()


def completion(**fields):
    return CompletionBody.read({"prompt": "Hi"} | fields).to_requests("")[0]


def response(**fields):
    body = ResponseBody.read({"input": "Hi"} | fields)
    return body.to_request(body.toolbox())


def message(**fields):
    return MessagesBody.read({"messages": HI, "max_tokens": 9} | fields).to_request()


def text(words, kind="text", **fields):
    return {"type": kind, "text": words, **fields}


def said(role, *content):
    return {"role": role, "content": list(content)}


CLAUDE_CODE = {
    "system": [
        text("x-anthropic-billing-header: cc_version=2; cch=1a2b;"),
        text("You code.", cache_control={"type": "ephemeral"}),
        text("Be brief."),
    ],
    "messages": [
        said("user", text("A reminder."), text("List.")),
        said(
            "assistant",
            {"type": "thinking", "thinking": "Hm.", "signature": "x"},
            {"type": "redacted_thinking", "data": "x"},
            text("On it."),
            {"type": "tool_use", "id": "a", "name": "ls", "input": {"Z": None}},
        ),
        said(
            "user",
            text("Go on."),
            {
                "type": "tool_result",
                "tool_use_id": "a",
                "is_error": True,
                "content": [
                    text("No."),
                    {"type": "image", "source": {"type": "base64", "data": ENCODED}},
                ],
            },
        ),
        {"role": "system", "content": "The date changed."},
    ],
    "tools": [{"name": "ls", "input_schema": SCHEMA}, {"type": "web_search_20250305"}],
    "thinking": {"type": "adaptive"},
    "output_config": {"effort": "xhigh"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    "metadata": {"user_id": "ann"},
}
CODEX = {
    "instructions": "You code.",
    "input": [
        {"type": "message", **said("developer", text("No network.", "input_text"))},
        said("user", text("Fix.", "input_text"), {"type": "input_image", "image_url": DATA_URL}),
        {"type": "reasoning", "summary": [text("Hm.", "summary_text")], "content": None},
        {"type": "message", **said("assistant", text("On it.", "output_text"))},
        {"type": "custom_tool_call", "call_id": "a", "name": "patch", "input": "+x"},
        {"type": "function_call", "call_id": "b", "namespace": "fs", "name": "ls", "arguments": ""},
        {"type": "function_call_output", "call_id": "b", "output": [text("x.py", "input_text")]},
        {"type": "custom_tool_call_output", "call_id": "a", "output": "Done."},
    ],
    "tools": [
        {"type": "custom", "name": "patch", "format": {"syntax": "lark", "definition": "start: A"}},
        {"type": "namespace", "name": "fs", "tools": [{"type": "function", **LS}]},
        {"type": "web_search"},
    ],
    "reasoning": {"effort": "minimal", "summary": "auto"},
    "include": ["reasoning.encrypted_content"],
    "store": False,
    "prompt_cache_key": "k",
}
OPENCODE = {
    "messages": [
        {"role": "developer", "content": "You code."},
        said("user", text("A"), {"type": "image_url", "image_url": {"url": DATA_URL}}, text("B")),
        {
            "role": "assistant",
            "content": None,
            "reasoning_content": "Hm.",
            "tool_calls": [{"id": "a", "function": {"name": "ls", "arguments": '{"Z": 1}'}}],
        },
        {"role": "tool", "tool_call_id": "a", "content": [text("x.py")]},
    ],
    "tools": [LS_TOOL],
    "tool_choice": {"type": "function", "function": {"name": "ls"}},
    "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}},
    "stream_options": {"include_usage": True},
    "stop": "x",
    "n": 2,
}


def test_a_request_like_claude_codes_keeps_all_but_what_changes_at_every_turn():
    request = message(**CLAUDE_CODE)
    assert request.conversation.messages == (
        Message("system", "You code.\n\nBe brief."),
        Message("user", "A reminder.\n\nList."),
        Message("assistant", "On it.", "Hm.", (ToolCall("ls", {"Z": None}, "a"),)),
        Message("tool", f"Error: No.{IMAGE_PLACE}", "", (), "ls", "a", (IMAGE,)),
        Message("user", "Go on."),
        Message("user", "The date changed."),
    )
    assert (request.conversation.tools, request.conversation.think) == ((LS_TOOL,), "xhigh")
    assert (request.may_drop_thinking, request.truncate) == (True, False)


def test_a_request_like_codexs_becomes_turns_and_functions():
    conversation = response(**CODEX).conversation
    calls = (ToolCall("patch", {"input": "+x"}, "a"), ToolCall("fs__ls", {}, "b", 1))
    assert conversation.messages == (
        Message("system", "You code.\n\nNo network."),
        Message("user", f"Fix.{IMAGE_PLACE}", images=(IMAGE,)),
        Message("assistant", "On it.", "Hm.", calls),
        Message("tool", "x.py", tool_name="fs__ls", tool_call_id="b"),
        Message("tool", "Done.", tool_name="patch", tool_call_id="a"),
    )
    patch, ls = (tool["function"] for tool in conversation.tools)
    assert "start: A" in patch["parameters"]["properties"]["input"]["description"]
    assert (ls, conversation.think) == (LS | {"name": "fs__ls"}, "minimal")


def test_codexs_tools_may_come_as_an_item_and_its_past_searches_are_left_out():
    offer = {"type": "additional_tools", "role": "developer", "tools": CODEX["tools"]}
    items = [offer, *CODEX["input"], {"type": "web_search_call", "status": "completed"}]
    moved = response(**CODEX | {"input": items, "tools": None})
    assert moved.conversation == response(**CODEX).conversation


def test_a_chat_has_its_parts_joined_and_its_schemas_whole():
    request = chat(**OPENCODE)
    assert request.conversation.messages == (
        Message("system", "You code."),
        Message("user", f"A{IMAGE_PLACE}B", images=(IMAGE,)),
        Message("assistant", "", "Hm.", (ToolCall("ls", {"Z": 1}, "a"),)),
        Message("tool", "x.py", tool_name="ls", tool_call_id="a"),
    )
    assert (request.conversation.tools, request.grammar.source) == ((LS_TOOL,), json.dumps(SCHEMA))


def test_a_call_in_the_older_form_stays_in_the_history():
    called = {"role": "assistant", "function_call": {"name": "ls", "arguments": "{}"}}
    result = {"role": "function", "name": "ls", "content": "x.py"}
    assert chat(messages=[called, result]).conversation.messages == (
        Message("assistant", tool_calls=(ToolCall("ls", {}),)),
        Message("tool", "x.py", tool_name="ls"),
    )


def test_a_field_beats_the_same_option_and_one_that_is_absent_leaves_the_models():
    options = {"Temperature": 1, "num_ctx": 99}
    limits = {"max_tokens": 5, "max_completion_tokens": 7}
    request = chat(temperature=0, top_k=3, top_p=None, stop=[], options=options, **limits)
    assert request.options == {"temperature": 0, "num_ctx": 99, "top_k": 3, "num_predict": 7}


def test_a_chats_limit_of_0_is_not_set_as_go_clients_send_it_for_none():
    assert chat(max_tokens=0).options == {}
    assert chat(max_tokens=5, max_completion_tokens=0).options == {"num_predict": 5}


@pytest.mark.parametrize(
    ("translate", "choice", "expected"),
    [
        (chat, "none", ToolChoice("none")),
        (chat, "required", ToolChoice("required")),
        (chat, OPENCODE["tool_choice"], ToolChoice("required", "ls", False)),
        (response, {"type": "function", "name": "ls"}, ToolChoice("required", "ls", False)),
        (message, {"type": "tool", "name": "ls"}, ToolChoice("required", "ls")),
        (
            message,
            {"type": "any", "disable_parallel_tool_use": True},
            ToolChoice("required", is_parallel=False),
        ),
    ],
)
def test_each_tool_choice_is_understood(translate, choice, expected):
    assert translate(tool_choice=choice).tool_choice == expected


@pytest.mark.parametrize(
    ("translate", "fields", "expected"),
    [
        (chat, {"response_format": {"type": "json_object"}}, ("json", '{"type": "object"}')),
        (completion, {"regex": "a+"}, ("regex", "a+")),
        (response, {"options": {"grammar": 'root ::= "a"'}}, ("lark", 'root ::= "a"')),
        (
            message,
            {"output_config": {"format": {"type": "json_schema", "schema": {}}}},
            ("json", "{}"),
        ),
    ],
)
def test_each_way_to_bind_a_reply_is_understood(translate, fields, expected):
    grammar = translate(**fields).grammar
    assert (grammar.syntax, grammar.source) == expected


def test_allowed_tools_are_the_only_ones_offered():
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "ls"}}]}
    request = chat(
        tools=[{"type": "function", "function": {"name": "rm"}}, LS_TOOL],
        tool_choice={"type": "allowed_tools", "allowed_tools": allowed},
    )
    assert (request.conversation.tools, request.tool_choice.mode) == ((LS_TOOL,), "required")


@pytest.mark.parametrize(
    ("translate", "fields", "think", "budget"),
    [
        (chat, {}, None, None),
        (chat, {"reasoning_effort": "none"}, False, None),
        (chat, {"reasoning": {"effort": "high"}, "thinking_budget": 9}, "high", 9),
        (chat, {"chat_template_kwargs": {"enable_thinking": False}}, False, None),
        (chat, {"chat_template_kwargs": {"reasoning_effort": "low"}}, "low", None),
        (message, {"thinking": {"type": "enabled", "budget_tokens": 9}}, True, 9),
        (
            message,
            {"thinking": {"type": "disabled"}, "output_config": {"effort": "low"}},
            False,
            None,
        ),
    ],
)
def test_each_way_to_ask_for_thinking_is_understood(translate, fields, think, budget):
    request = translate(**fields)
    assert (request.conversation.think, request.thinking_budget) == (think, budget)


@pytest.mark.parametrize(("seed", "seeds"), [(7, [7, 8, 9]), (None, [None, -1, -1])])
def test_no_two_choices_share_a_seed_not_even_the_models(seed, seeds):
    assert [each.options.get("seed") for each in variations(chat(seed=seed), 3)] == seeds


def calling(arguments):
    return [
        {"role": "assistant", "tool_calls": [{"function": {"name": "ls", "arguments": arguments}}]}
    ]


def showing(part):
    return {"messages": [said("user", part)]}


@pytest.mark.parametrize(
    ("translate", "fields", "named"),
    [
        (chat, {"temperature": "hot"}, "temperature"),
        (chat, {"logit_bias": {"word": 1}}, "logit_bias"),
        (chat, {"regex": "a+", "response_format": "json_object"}, "response_format and regex"),
        (chat, {"n": 0}, "n"),
        (chat, {"max_tokens": -3}, "max_tokens"),
        (chat, {"modalities": ["audio"]}, "modalities[0]"),
        (chat, {"web_search_options": {}}, "web_search_options"),
        (chat, {"functions": [LS]}, "functions"),
        (completion, {"guided_choice": ["yes", "no"]}, "guided_choice"),
        (chat, {"tools": [{"type": "function"}]}, "tools[0].function"),
        (chat, {"tool_choice": "sometimes"}, "tool_choice.type"),
        (chat, {"response_format": {"type": "json_schema"}}, "response_format"),
        (chat, showing({"type": "input_audio"}), "messages[0].content[0].type"),
        (
            chat,
            showing({"type": "image_url", "image_url": "http://localhost/a.png"}),
            "messages[0].content[0].image_url",
        ),
        (completion, {"prompt": []}, "prompt"),
        (completion, {"prompt": [1, "a"]}, "prompt"),
        (completion, {"prompt": ["a"] * 100, "n": 100}, "prompt"),
        (completion, {"best_of": 2}, "best_of"),
        (completion, {"suffix": "x", "echo": True}, "suffix"),
        (response, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (response, {"background": True}, "background"),
        (response, {"input": []}, "input"),
        (response, {"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]"),
        (response, {"tools": [{"type": "web_search"}]}, "tools"),
        (response, {"tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        (message, {"max_tokens": None}, "max_tokens"),
        (message, {"mcp_servers": [{}]}, "mcp_servers"),
        (message, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools"),
        (
            message,
            showing({"type": "document", "source": {"type": "base64"}}),
            "messages[0].content[0].source",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(translate, fields, named):
    with pytest.raises(BadRequestError) as refusal:
        translate(**fields)
    assert str(refusal.value).startswith(f"{named}: ")


def damaged(value, rng):
    if rng.random() < 0.03:
        return rng.choice([None, True, -1, 0.5, "", "text", [], [[]], [1], {}, {"type": []}])
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if rng.random() > 0.02}
        return {k.upper() if rng.random() < 0.02 else k: damaged(v, rng) for k, v in kept.items()}
    return [damaged(item, rng) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize(
    ("translate", "body"), [(chat, OPENCODE), (response, CODEX), (message, CLAUDE_CODE)]
)
def test_a_damaged_body_is_read_or_refused_and_never_breaks_the_reader(translate, body):
    rng, refusals = random.Random(0), 0
    for _ in range(200):
        try:
            translate(**{key: damaged(value, rng) for key, value in body.items()})
        except BadRequestError:
            refusals += 1
    assert 0 < refusals < 200


@pytest.mark.parametrize(
    "sent",
    [ENCODED, DATA_URL, ENCODED.rstrip("="), f"{ENCODED[:4]}\r\n{ENCODED[4:]}\n", "iVBOR_v__i4="],
)
def test_an_image_is_read_in_any_usual_base64(sent):
    assert decode_image(sent, "image") == IMAGE


@pytest.mark.parametrize("sent", ["", "file:///a.png", "a.png", "é", "AAAAA"])
def test_anything_else_is_not_an_image(sent):
    with pytest.raises(BadRequestError, match=r"^image: "):
        decode_image(sent, "image")


@pytest.mark.parametrize("count", [65, 300])
def test_dry_sequence_breakers_have_one_limit(count):
    assert len(chat(dry_sequence_breakers=["a"] * 64).options["dry_sequence_breakers"]) == 64
    with pytest.raises(BadRequestError, match=f"{count} items, which is over the limit of 64$"):
        chat(dry_sequence_breakers=["a"] * count)


@pytest.mark.parametrize("text", ['{"plant": "fe', "[1]", "[" * 9999], ids=range(3))
def test_broken_arguments_in_the_history_reach_the_model_as_text(text):
    [call] = chat(messages=calling(text)).conversation.messages[0].tool_calls
    assert call.arguments == {"malformed_arguments": text}


def test_a_reply_that_comes_back_as_its_ids_does_not_end_the_chat():
    references = [{"type": "item_reference", "id": "rs_1"}, {"id": "msg_1"}]
    _, reply, _ = response(input=[*HI, *references, *HI]).conversation.messages
    assert reply == Message("assistant", "[An earlier reply was left out here.]")
