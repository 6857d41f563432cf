"""What real models write where they stray from their templates."""

import json
import random
import re
from functools import cache

import pytest

from puna.chat import renderers
from puna.chat.inspection import inspect
from puna.chat.output.cursor import Cursor
from puna.chat.output.expected import ExpectedOutput
from puna.chat.output.learning import learn_format
from puna.chat.output.output_parser import OutputParser
from puna.chat.output.tool_schemas import tools_by_name
from puna.chat.templates import Template
from puna.messages.conversation import Message, ToolCall
from puna.messages.generate import Delta
from tests.chat.output.families import HARMONY, SOURCES, SPECIAL, learned, split, tool, written

TEXT = {"type": "string"}
TOOLS = tools_by_name(
    [
        tool("water", ["plant"], plant=TEXT),
        tool("label", ["pot", "text"], pot=TEXT, text=TEXT, note=TEXT),
    ]
)
WATER, LABEL = ("water", {"plant": "fern"}), ("label", {"pot": "blue", "text": "mint"})
AS_JSON = '{"name": "water", "parameters": {"plant": "fern"}}'
FUNCTION = "<function=water>\n<parameter=plant>\nfern\n</parameter>\n</function>"
CALL = f"<tool_call>\n{FUNCTION}\n</tool_call>"
UNCLOSED = (
    "<tool_call>\n<function=label>\n<parameter=pot>\nblue\n"
    "<parameter=text>\nmint\n</parameter>\n</function>\n</tool_call>"
)
UNOPENED = "<tool_call>water<arg_key>plant</arg_key>fern</arg_value></tool_call>"
FINAL = "<|start|>assistant<|channel|>final<|message|>All watered."
STRAY = "<|channel|>commentary to=assistant"
families = pytest.mark.parametrize("name", SOURCES)


@cache
def format_of(name):
    if source := renderers.find(name):
        template = Template(source, "renderer")
        return learn_format(template, inspect(template).capabilities, SPECIAL, "<|im_end|>")
    return learned(SOURCES.get(name, HARMONY))


def read(name, text, tools=TOOLS, **more):
    expected = ExpectedOutput(format_of(name), tools, name in ("glm-4.7", "qwen3.5"), **more)
    thinking, content, calls = split(expected, text)
    return thinking.strip(), content.strip(), calls


def calling(name, *calls):
    return written(
        SOURCES[name], Message("assistant", tool_calls=tuple(ToolCall(*c) for c in calls))
    )


@pytest.mark.parametrize(
    ("name", "text", "parts"),
    [
        ("qwen3-coder", UNCLOSED, ("", "", [LABEL])),
        ("qwen3-coder", CALL.replace("</parameter>\n", "") + CALL, ("", "", [WATER, WATER])),
        ("python", '<py>[label(pot="blue, text="mint")]</py>', ("", "", [LABEL])),
        ("glm-4.7", f"Dry soil.</think>{UNOPENED}", ("Dry soil.", "", [WATER])),
        ("headed", '[RUN]water[REF]1{"plant": "fern"}', ("", "", [WATER])),
        ("json", f"<use>{AS_JSON[:-1]}\n</use>", ("", "", [WATER])),
        ("qwen3-coder", f"Dry.\n\n{FUNCTION}\n</tool_call>", ("", "Dry.", [WATER])),
        (
            "glm-4.7",
            "</think>Dry.\nwater<arg_key>plant</arg_key><arg_value>fern</arg_value></tool_call>",
            ("", "Dry.", [WATER]),
        ),
        ("qwen3-coder", FUNCTION, ("", "", [WATER])),
        ("qwen3-coder", AS_JSON, ("", "", [WATER])),
        ("json", f"Dry.\n{AS_JSON}\n</use>", ("", "Dry.", [WATER])),
        ("python", '[water(plant="fern")]', ("", "", [WATER])),
        ("bare", f"<|python_tag|>{AS_JSON}", ("", "", [WATER])),
        ("bare", f"Dry.\n<|python_tag|>{AS_JSON}", ("", "Dry.", [WATER])),
        (
            "bare",
            "<|python_tag|>" + AS_JSON.replace("plant", "tree"),
            ("", "", [("water", {"tree": "fern"})]),
        ),
        (
            "glm-4.7",
            "</think><tool_call>waterplant</arg_key><arg_value>fern</arg_value></tool_call>",
            ("", "", [WATER]),
        ),
        ("json", f"<tools>\n{AS_JSON}\n</tools>", ("", "", [WATER])),
        ("qwen3.5", f"Dry soil.\n{CALL}\n</think>", ("Dry soil.", "", [WATER])),
        (
            "harmony",
            f"{STRAY}<|channel|>analysis<|message|>Note.<|end|>{FINAL}",
            ("Note.", "All watered.", []),
        ),
        ("harmony", f"<|channel|>analysis<|message|>Note.{FINAL}", ("Note.", "All watered.", [])),
        ("harmony", f"{STRAY}<|message|>All watered.", ("", "All watered.", [])),
        (
            "harmony",
            f'{STRAY}<|channel|>commentary to=functions.water<|message|>{{"plant": "fern"}}',
            ("", "", [WATER]),
        ),
        (
            "harmony",
            '<|channel|>commentary to=functions.water<|message|>[{"plant": "fern"}]',
            ("", "", [WATER]),
        ),
    ],
    ids=lambda value: value if value in (*SOURCES, *renderers.names(), "harmony") else "",
)
def test_a_slip_is_mended(name, text, parts):
    assert read(name, text) == parts


def test_an_unclosed_value_is_mended_though_the_schema_requires_nothing():
    tools = tools_by_name(
        [{"name": "label", "parameters": {"properties": {"pot": TEXT, "text": TEXT}}}]
    )
    assert read("qwen3-coder", UNCLOSED, tools)[2] == [LABEL]


@pytest.mark.parametrize(
    "quoted",
    [
        CALL,
        f"Write\n{CALL}\n{CALL}\nto water twice.",
        "a\n</parameter>\n</function>\n</tool_call>\nb",
        "a\n</parameter>\n<parameter=pot>\nred",
        "a\n<parameter=pot>\nred",
        "a\nb\n<parameter=note>\nc",
        "Open with <parameter=note> and go on",
        "Close with </function>, and open with <tool_call>\n<function=water>",
    ],
    ids=range(8),
)
def test_a_file_may_quote_the_markers_of_a_call(quoted):
    text = UNCLOSED.replace("blue\n", "blue\n</parameter>\n").replace("mint", quoted)
    label = ("label", {"pot": "blue", "text": quoted})
    assert read("qwen3-coder", text + CALL) == ("", "", [label, WATER])


def test_a_file_that_is_cut_short_after_a_quoted_call_is_no_call():
    text = UNCLOSED.replace("blue\n", "blue\n</parameter>\n").partition("mint")[0] + CALL + " and"
    parser = OutputParser(ExpectedOutput(format_of("qwen3-coder"), TOOLS))
    parts = parser.feed(Delta(text)) + parser.close(is_cut=True)
    assert "".join(part.text for part in parts) == text


@families
def test_a_call_to_another_tool_is_one_only_where_the_api_can_answer_it(name):
    text = calling(name, other := ("prune", {"plant": "fern"}))
    assert read(name, text, takes_other_tools=True) == ("", "", [other])
    assert read(name, text) == ("", text.strip(), [])


@families
def test_a_missing_marker_never_yields_wrong_arguments(name):
    chance = random.Random(name)
    for _ in range(6):
        calls = chance.sample([WATER, LABEL], chance.randint(1, 2))
        text = calling(name, *calls)
        markers = list(re.finditer(r"<[^\s<>]+>|\[/?[A-Z]+\]", text))
        for lost in chance.sample(markers, min(2, len(markers))):
            found = read(name, text[: lost.start()] + text[lost.end() :])[2]
            assert [call for call in found if call not in calls] == []


@families
def test_prose_that_mentions_a_call_never_becomes_one(name):
    chance, text = random.Random(name), calling(name, WATER)
    bare = re.sub(r"^\s*(?:<[^\s<>=]+>|\[[A-Z]+\])\s*", "", text)
    mentions = [json.dumps({"name": "water"}), AS_JSON, FUNCTION, "water(plant='fern')", bare]
    for mention in mentions[: 4 + (bare != text)]:
        before, after = chance.choice(
            [("Write `", "`."), ("So:\n```\n", "\n```"), ("As\n", "\nshows")]
        )
        prose = before + mention + after
        assert read(name, prose, takes_other_tools=True) == ("", prose, [])


@pytest.mark.parametrize(
    "prose",
    [
        f"Write `{CALL}`.",
        f"Write:\n```xml\n{CALL}\n{CALL}\n```",
        f"Write ``{CALL}``.",
        f"Write `reply = {CALL}`.",
        f"Write:\n~~~\n{CALL}\n~~~",
        f"Write:\n````md\n```\n{CALL}\n```\n````",
    ],
    ids=range(6),
)
def test_a_whole_call_that_is_shown_as_code_is_content(prose):
    assert read("qwen3-coder", prose) == ("", prose, [])
    assert read("qwen3-coder", f"{prose}\n{CALL}") == ("", prose, [WATER])


@pytest.mark.parametrize(
    "prose", ["A stray ` tick.\n", "Run `ls ~`.", "So ~~~ it is.\n", "A ``b`c``."]
)
def test_a_call_after_backticks_that_open_no_code_counts(prose):
    assert read("qwen3-coder", f"{prose}{CALL}Done.")[2] == [WATER]


@pytest.mark.parametrize(
    ("name", "pair", "call"),
    [
        (
            "qwen3-coder",
            "<parameter={}>\n{}\n",
            "<tool_call>\n<function=run>\n{}</parameter>\n</function>",
        ),
        ("glm-4.7", "<arg_key>{}</arg_key><arg_value>{}", "</think><tool_call>run{}</arg_value>"),
    ],
)
@pytest.mark.parametrize(
    "arguments", [{"command": "ls", "about": "Lists"}, {"command": "cd\nls", "timeout": 5}]
)
def test_an_unclosed_value_does_not_swallow_an_optional_key(name, pair, call, arguments):
    run = tool("run", ["command"], command=TEXT, about=TEXT, timeout={"type": "integer"})
    text = call.format("".join(pair.format(*each) for each in arguments.items())) + "</tool_call>"
    assert read(name, text, tools_by_name([run]))[2] == [("run", arguments)]


def test_a_lead_token_hides_no_call_to_another_tool_and_makes_none_of_prose():
    text = "<|python_tag|>" + AS_JSON.replace("water", "prune")
    assert read("bare", text, takes_other_tools=True)[2] == [("prune", {"plant": "fern"})]
    assert read("bare", text) == ("", text, [])
    prose = f"Write <|python_tag|>{AS_JSON} to water."
    assert read("bare", prose) == ("", prose, [])


@pytest.mark.parametrize(
    ("rest", "more"), [('about:<|"|>Lists<|"|>', {"about": "Lists"}), ("timeout:5", {"timeout": 5})]
)
def test_an_unclosed_quotation_does_not_swallow_an_optional_key(rest, more):
    run = tool("run", ["command"], command=TEXT, about=TEXT, timeout={"type": "integer"})
    text = f'<|tool_call>call:run{{command:<|"|>ls,{rest}}}<tool_call|>'
    assert read("gemma4-large", text, tools_by_name([run]))[2] == [
        ("run", {"command": "ls"} | more)
    ]


def test_a_call_in_the_thinking_is_a_draft_if_an_answer_follows():
    assert read("qwen3.5", f"{CALL}\n</think>No.") == (CALL, "No.", [])
    assert read("qwen3.5", f"{CALL}\n</think>{UNCLOSED}") == (CALL, "", [LABEL])


@pytest.mark.parametrize(
    "piece",
    [
        f"{CALL} so",
        "<tool_call>\n<function=water>\n<parameter=plant>\n",
        "\n<function=water>\n<parameter=plant>",
    ],
    ids=range(3),
)
def test_going_back_keeps_the_parser_linear(piece, monkeypatch):
    moved, advance = [], Cursor.advance
    monkeypatch.setattr(Cursor, "advance", lambda *given: moved.append(given[1]) or advance(*given))
    parser, text = OutputParser(ExpectedOutput(format_of("qwen3-coder"), TOOLS)), piece * 150
    parser.feed(Delta(text))
    parser.close()
    assert sum(moved) < 20 * len(text)
