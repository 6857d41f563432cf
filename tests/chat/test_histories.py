"""Histories and tools that agents send, on templates as strict as real ones."""

import json
import random

import pytest

from puna.chat.inspection import inspect
from puna.chat.message_rewrite import MessageRewrite
from puna.chat.rendering import SpecialTexts, prepare
from puna.chat.templates import Template
from puna.chat.tool_results import in_order_of_calls
from puna.messages.conversation import Conversation, Message, ToolCall

BODY = (
    "{% for m in messages if m.role in ('system', 'user', 'assistant', 'tool') %}"
    "[{{ m.role }}]{{ m.thinking }}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}({{ c.function.arguments | tojson }}){% endfor %}{% endfor %}"
)


def refusing(condition):
    return (
        f"{{% for m in messages %}}{{% if {condition} %}}"
        "{{ raise_exception('Not so') }}{% endif %}{% endfor %}"
    )


RULES = {
    "text or thinking": refusing("m.tool_calls and m.content and m.thinking"),
    "one call": refusing("m.tool_calls and m.tool_calls | length > 1"),
    "a reply after a result": refusing(
        "m.role == 'user' and not loop.first and loop.previtem.role == 'tool'"
    ),
    "no empty reply": refusing("m.role == 'assistant' and not m.content and not m.tool_calls"),
    "no two questions": refusing(
        "m.role == 'user' and not loop.first and loop.previtem.role == 'user'"
    ),
    "no markup": refusing("'<|channel|>' in m.content"),
    "a call before a result": refusing(
        "m.role == 'tool' and (loop.first or loop.previtem.role in ('system', 'user'))"
    ),
    "plain tools": (
        "{% for t in tools or [] %}{{ t.function.name + ': ' + t.function.description }}"
        "{% for key, p in t.function.parameters.properties.items() %}"
        "{{ key + ' ' + p.type + ' ' + p.description }}"
        "{% for value in p.enum or [] %}{{ '|' + value }}{% endfor %}{% endfor %}{% endfor %}"
    ),
}
SYSTEM, ASK = Message("system", "Rule"), Message("user", "Ask")
CALLER = Message("assistant", tool_calls=(ToolCall("water", {"plant": "fern"}, "a"),))
RESULT = Message("tool", "Done", tool_call_id="a")


def rendered(source, messages, tools=()):
    template, conversation = Template(source + BODY, "gguf"), Conversation(tuple(messages), tools)
    adapt = MessageRewrite.of(conversation, template, inspect(template), describes_tools=False)
    return prepare(template, conversation, SpecialTexts(), adapt)()


def test_each_result_goes_with_its_call():
    calls = tuple(ToolCall(name, {}, call_id) for name, call_id in ("fa", "fb", "gc"))
    caller = Message("assistant", tool_calls=calls)
    a, b, c = (Message("tool", each, tool_call_id=each) for each in "abc")
    assert in_order_of_calls((ASK, caller, c, b, ASK, a)) == (ASK, caller, a, b, c, ASK)
    f, g = (Message("tool", tool_name=each) for each in "fg")
    assert in_order_of_calls((caller, g, f, f)) == (caller, f, f, g)
    _, stand_in, last = in_order_of_calls((caller, b))
    assert (stand_in.tool_call_id, last) == ("a", b)


def test_a_message_that_the_template_would_skip_reaches_the_model():
    messages = [SYSTEM, Message("developer", "More"), ASK, Message("critic", "Hm")]
    assert rendered("", messages).prompt.text == "[system]Rule\n\nMore[user]Ask[user]Hm"


def test_only_the_repair_that_a_template_needs_is_made():
    wordy = Message("assistant", "Text", "Thought", CALLER.tool_calls)
    messages = [SYSTEM, ASK, wordy, RESULT, ASK]
    start, call = "[system]Rule[user]Ask[assistant]", '({"plant": "fern"})[tool]Done'
    joined = rendered(RULES["text or thinking"], messages)
    assert joined.prompt.text == f"{start}Thought\n\nText{call}[user]Ask"
    assert joined.warning.startswith("The text beside a call joined its thinking, because")
    bridged = rendered(RULES["a reply after a result"], messages)
    assert bridged.prompt.text == f"{start}ThoughtText{call}[assistant]...[user]Ask"


@pytest.mark.parametrize(
    ("function", "shown"),
    [
        ({}, "f: ["),
        ({"parameters": {"properties": {"a": {"type": "string"}}}}, "f: a string ["),
        ({"parameters": {"properties": {"a": {"type": ["string", "null"]}}}}, '["string", "null"]'),
        (
            {"parameters": {"properties": {"a": {"enum": [1, 2]}}}},
            'integer JSON Schema: {"enum": [1, 2]}',
        ),
        ({"parameters": {"properties": {"a": True}}, "description": None}, "f: a string"),
    ],
)
def test_a_valid_tool_never_breaks_the_template(function, shown):
    tools = ({"type": "function", "function": {"name": "f"} | function},)
    assert shown in rendered(RULES["plain tools"], [ASK], tools).prompt.text


@pytest.mark.parametrize("seed", range(4))
def test_whatever_was_sent_is_accepted_back_and_loses_no_text(seed):
    chance, template = random.Random(seed), Template("".join(RULES.values()) + BODY, "gguf")
    texts, messages = [], [SYSTEM]

    def text(odds=1.0):
        texts.append(f"w{len(texts)}." if chance.random() < odds else "")
        return texts[-1]

    for _ in range(5):
        messages += [Message("user", text()) for _ in range(chance.choice((0, 1, 1, 2)))]
        calls = tuple(ToolCall("water", {"plant": text()}) for _ in range(chance.randint(0, 2)))
        content = text(0.6) + chance.choice(("", "", "<|channel|>"))
        messages.append(Message("assistant", content, text(0.5), calls))
        messages += [Message("tool", text()) for _ in calls[chance.random() < 0.2 :]]
        prompt = prepare(template, Conversation((*messages, ASK)), SpecialTexts())().prompt.text
        assert [each for each in texts if each not in prompt] == [], json.dumps(prompt)


def test_what_a_template_drops_only_in_a_tool_loop_reaches_the_model():
    source = (
        "{% set ns = namespace(kept=[]) %}{% for m in messages %}"
        "{% if not (m.role == 'system' and messages[-1].role == 'tool')"
        " and not (m.role == 'tool' and not loop.previtem.tool_calls) %}"
        "{% set ns.kept = ns.kept + [m] %}{% endif %}{% endfor %}{% set messages = ns.kept %}"
    )
    assert rendered(source, [SYSTEM, ASK, CALLER, RESULT]).prompt.text.startswith("[user]Rule\n")
    assert "Done" in rendered(source, [ASK, RESULT, ASK]).prompt.text


def test_a_go_template_gets_a_type_for_every_parameter():
    source = "{{ range .Tools }}{{ range .Function.Parameters.Properties }}{{ index .Type 0 }}"
    template = Template(
        source + "{{ end }}{{ end }} {{ .Prompt }}{{ .Messages | len }}", "modelfile"
    )
    function = {"name": "f", "parameters": {"properties": {"a": {"enum": [1, 2]}}}}
    conversation = Conversation((ASK,), ({"type": "function", "function": function},))
    assert prepare(template, conversation, SpecialTexts())().prompt.text.startswith("integer")


def adapted(body, messages):
    template = Template("{% for m in messages %}[{{ m.role }}]" + body + "{% endfor %}", "gguf")
    conversation = Conversation(tuple(messages))
    adapt = MessageRewrite.of(conversation, template, inspect(template), describes_tools=False)
    return prepare(template, conversation, SpecialTexts(), adapt)().prompt.text, adapt.warnings


FIRST_CALL = (
    "{{ m.tool_calls[0].function.arguments.values() | join if m.tool_calls else m.content }}"
)


def test_a_template_that_shows_one_call_a_turn_gets_each_call_before_its_result():
    def history(*ids):
        calls = tuple(ToolCall("water", {"plant": p}, i) for p, i in zip("xy", ids, strict=True))
        results = (Message("tool", r, tool_call_id=i) for r, i in zip("XY", ids, strict=True))
        return [ASK, Message("assistant", tool_calls=calls), *results]

    text, (warning,) = adapted(FIRST_CALL, history("a", "b"))
    assert text == "[user]Ask[assistant]x[tool]X[assistant]y[tool]Y"
    assert "got a turn each" in warning
    assert "the others are left out" in adapted(FIRST_CALL, history("", ""))[1][0]


def test_text_that_a_template_drops_beside_a_call_is_reported():
    wordy = Message("assistant", "Text", tool_calls=CALLER.tool_calls)
    assert "text or its calls" in adapted(FIRST_CALL, [ASK, wordy, RESULT])[1][0]
    assert adapted(FIRST_CALL, [ASK, CALLER, RESULT])[1] == []
