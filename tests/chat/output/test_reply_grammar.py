"""Whatever a reply's grammar lets a model write, the parser must read as what was asked for."""

import json
import random
import sys

import jsonschema
import numpy as np
import pytest

from puna.chat.output.reply_grammar import reply_grammar
from puna.engine.grammar.compiler import GrammarCompiler
from puna.llama.log import start_backend
from puna.llama.model import LlamaModel
from puna.llama.spelling import spell
from puna.messages.conversation import Message, ToolCall
from puna.messages.generate import Grammar
from tests.chat.output.families import (
    ALL_QUOTED,
    HARMONY,
    SOURCES,
    UNQUOTED,
    expecting,
    split,
    tool,
    written,
)
from tests.support.scripted_gguf import EOS, finish_gguf, start_gguf, vocabulary

CLOSERS = ['"', "</in>", "</v>", "<q>", "</free>", "</maybe>", "</muse>", "<|end|>", "}", "]"]
PLAN = tool(
    "plan",
    ["days", "free", "stop"],
    free={"type": "string"},
    unit={"enum": ["c", "12"]},
    days={"type": "integer", "minimum": 3, "maximum": 9},
    code={"type": "string", "pattern": "^[0-9]{2}$"},
    maybe={"type": ["string", "null"]},
    either={"anyOf": [{"type": "string", "maxLength": 2}, {"type": "boolean"}]},
    stop={"$ref": "#/$defs/stop"},
)
PLAN["function"]["parameters"]["$defs"] = {
    "stop": {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
}
TOOLS = (PLAN, {"type": "function", "function": {"name": "plan_b"}})
VERDICT = Grammar("json", json.dumps(PLAN["function"]["parameters"]["$defs"]["stop"]), "format")
ALL = SOURCES | {"harmony": HARMONY, "unquoted": UNQUOTED, "all quoted": ALL_QUOTED}


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    start_backend()
    path = tmp_path_factory.mktemp("words") / "v.gguf"
    finish_gguf(start_gguf(path, "llama", vocabulary(CLOSERS, ["<|return|>", "<|call|>"])))
    return LlamaModel(path, vocabulary_only=True).vocabulary


@pytest.fixture(scope="module")
def compiler(words):
    return GrammarCompiler(words)


@pytest.fixture
def babble(words, compiler):
    """A random text of the grammar, by a model that likes to close things."""
    weights = [1 + 30 * (len(words.piece(token)) > 1) for token in range(words.size)]

    def write(grammar, seed):
        chance, matcher, text = random.Random(seed), compiler.matcher(grammar), b""
        while True:
            logits = np.zeros(words.size, np.float32)
            matcher.mask(logits, [EOS])
            allowed = np.flatnonzero(logits == 0).tolist()
            [token] = chance.choices(allowed, [weights[each] for each in allowed])
            if token == EOS:
                return text.decode()
            matcher.accept(token)
            text += words.piece(token)

    return write


@pytest.fixture
def allows(words, compiler):
    def check(expected, text):
        tokens = spell(words, text)
        return compiler.matcher(reply_grammar(expected, None)).allowed_part(tokens) == tokens

    return check


@pytest.mark.parametrize("source", ALL.values(), ids=ALL)
def test_a_forced_call_is_always_valid(source, babble):
    for seed, tools in enumerate([TOOLS, TOOLS[:1], TOOLS[:1], TOOLS[1:]]):
        expected = expecting(source, tools, think=seed % 2 == 0, is_constrained=True)
        text = babble(reply_grammar(expected, None), seed)
        _, content, calls = split(expected, text)
        assert calls, text
        assert not content, text
        for name, arguments in calls:
            schema = PLAN["function"]["parameters"] if name == "plan" else {"const": {}}
            jsonschema.validate(arguments, schema)


@pytest.mark.parametrize("name", ["json", "bare", "list", "addressed", "tagged", "harmony"])
def test_a_format_beside_tools_gives_one_call_or_a_valid_answer(name, babble):
    types = set()
    for seed in range(10):
        expected = expecting(
            ALL[name], TOOLS[1:], seed % 2 == 0, is_constrained=True, is_parallel=False
        )
        _, content, calls = split(expected, babble(reply_grammar(expected, VERDICT), seed))
        assert len(calls) + bool(content) == 1
        assert calls or json.loads(content) in ({"ok": True}, {"ok": False})
        types.add(bool(calls))
    assert types == {True, False}


@pytest.mark.parametrize(
    "keys",
    [
        ["free", "unit", "days", "stop"],
        ["free", "days", "stop", "unit"],
        ["days", "free", "stop", "unit"],
    ],
)
def test_tagged_arguments_come_once_each_as_listed_required_first_or_sorted(keys, allows):
    values = {"days": "3", "free": "a", "stop": '{"ok": true}', "unit": "c"}

    def is_allowed(order):
        pairs = "".join(f"<in={key}>\n{values[key]}\n</in>\n" for key in order)
        expected = expecting(SOURCES["tagged"], TOOLS, is_constrained=True)
        return allows(expected, f"<use>\n<fn=plan>\n{pairs}</fn>\n</use>")

    assert is_allowed(keys)
    assert not is_allowed(keys[1:])
    assert not is_allowed([*keys, "days"])


def test_a_forced_call_may_be_written_as_the_model_is_used_to(allows):
    tools = [tool("f", ["b"], a={"type": "boolean"}, b={"type": "boolean"})]
    spaced = SOURCES["json"].replace("<muse>", "{{ '\\n' }}<muse>")
    start = '\n<muse>Hm</muse><use>\n{"name": "f", "arguments": '
    assert allows(expecting(spaced, tools), start + '{"a": true, "b": true}')
    assert allows(expecting(spaced, tools), start + '{"b": true, "a": true}')
    assert not allows(expecting(spaced, tools), start + '{"a": true}')
    assert not allows(expecting(spaced, tools, may_think=False), start)
    assert allows(expecting(SOURCES["tagged"], tools), "<use>\n<fn=f>\n<in=b>\nTrue\n</in>")


@pytest.mark.parametrize("name", ["json", "headed", "tagged", "python"])
def test_a_forced_number_that_no_float_holds_does_not_cost_the_call(name):
    answer = Message("assistant", tool_calls=(ToolCall("book", {"price": 777}),))
    text = written(SOURCES[name], answer).replace("777", "-1e999")
    calls = split(expecting(SOURCES[name], is_constrained=True), text)[2]
    assert calls == [("book", {"price": -sys.float_info.max})]


def test_a_union_at_the_top_of_tagged_arguments_allows_each_branch_alone(allows):
    branches = [
        {"properties": {"op": {"const": op}, key: {"type": "string"}}, "required": ["op", key]}
        for op, key in (("add", "a"), ("cut", "b"))
    ]
    parameters = {"oneOf": branches, "minProperties": 1, "dependentRequired": {"a": ["op"]}}
    expected = expecting(SOURCES["tagged"], [{"function": {"name": "f", "parameters": parameters}}])
    call = "<use>\n<fn=f>\n<in=op>\n{}\n</in>\n<in={}>\nx\n</in>\n</fn>".format
    assert allows(expected, call("add", "a"))
    assert allows(expected, call("cut", "b"))
    assert not allows(expected, call("add", "b"))
