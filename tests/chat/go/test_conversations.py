"""What a template sees of a conversation, in each of Ollama's modes."""

import json
import pickle
import time
from dataclasses import replace

import pytest

from puna.chat.go.template import GoTemplate
from puna.errors import TemplateError
from puna.messages.conversation import Conversation, Message, ToolCall

ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
TURN = "[{{ .System }}|{{ .Prompt }}|{{ .Response }}]"
EACH_MESSAGE = "{{ range .Messages }}({{ .Content }}){{ end }}"
SCHEMA = {
    "properties": {
        "zone": {"enum": ["a", 1], "description": "<Zone>", "type": ["string", "null"]},
        "at": {"type": "object", "properties": {"y": {"type": "integer"}, "x": {}}},
    },
    "required": ["zone"],
    "type": "object",
}


def chat(script, **settings):
    """Each word is a message, whose first letter is its role."""
    return Conversation(tuple(Message(ROLES[w[0]], w) for w in script.split()), **settings)


def render_tool(source, schema):
    tool = {"type": "function", "function": {"name": "clock", "parameters": schema}}
    template = GoTemplate("{{ if .Messages }}{{ range .Tools }}" + source + "{{ end }}{{ end }}")
    return template.render(chat("u", tools=(tool,)))


MODES = {
    "neighbours are joined": (EACH_MESSAGE, "u1 u2 a1", "(u1\n\nu2)(a1)"),
    "tool results are not": (EACH_MESSAGE, "t1 t2", "(t1)(t2)"),
    "system has every system message": (
        "{{ .System }}" + EACH_MESSAGE,
        "s1 u s2",
        "s1\n\ns2(s1)(u)(s2)",
    ),
    "a legacy template runs once a turn": (TURN, "s u1 a1 u2", "[s|u1|a1][|u2|"),
    "a late system message opens a turn": (TURN, "u1 s u2", "[|u1|][s|u2|"),
    "a closing reply is continued": (TURN, "u a", "[|u|a"),
    "a response is appended if absent": ("<{{ .Prompt }}>", "u1 a1 u2", "<u1>a1<u2>"),
    "a condition is not the cut": ("{{ if .Response }}{{ end }}a{{ .Response }}b", "u", "a"),
    "the cut may be in a branch": ("{{ if 1 }}a{{ .Response }}b{{ else }}c{{ end }}d", "u", "a"),
    "the last turn has functions": ("{{ json .Prompt }}", "u", '"u"'),
}


@pytest.mark.parametrize(("source", "script", "expected"), MODES.values(), ids=MODES)
def test_messages_become_a_prompt(source, script, expected):
    assert GoTemplate(source).render(chat(script)) == expected


def test_a_suffix_makes_one_pass_with_the_last_user_message():
    template = GoTemplate("{{ .Prompt }}_{{ .Suffix }}{{ if .System }}!{{ end }}")
    assert template.render(chat("s u1 a u2", suffix="end")) == "u2_end"


@pytest.mark.parametrize(
    ("think", "expected"),
    [
        (None, "false  false"),
        (False, "false  true"),
        (True, "true medium true"),
        ("high", "true high true"),
    ],
)
def test_a_template_sees_the_thinking_setting(think, expected):
    template = GoTemplate("{{ .Think }} {{ .ThinkLevel }} {{ .IsThinkSet }}")
    assert template.render(chat("u", think=think)) == expected


def test_absent_tools_print_as_null_in_chat_and_as_a_list_in_generate():
    template = GoTemplate("{{ .Tools }}" + EACH_MESSAGE)
    assert template.render(chat("u")) == "null(u)"
    assert template.render(replace(chat("u"), is_chat=False)) == "[](u)"


TOOL_PARTS = {
    "a function is JSON in Ollama's order": (
        "{{ .Function }}",
        '{"name":"clock","description":"","parameters":{"type":"object","required":["zone"],'
        '"properties":{"at":{"type":"object","properties":{"y":{"type":"integer"},"x":{}}},'
        '"zone":{"type":["string","null"],"description":"\\u003cZone\\u003e","enum":["a",1]}}}}',
    ),
    "properties are sorted": (
        "{{ range $k, $p := .Function.Parameters.Properties }}{{ $k }}={{ $p.Type }};{{ end }}",
        "at=object;zone=[string null];",
    ),
    "a property has a TypeScript type": (
        "{{ with .Function.Parameters.Properties }}"
        "{{ .zone.ToTypeScriptType }}; {{ toTypeScriptType .at }}{{ end }}",
        "string | null; Record<string, any>",
    ),
    "a type has a String method": (
        '{{ eq .Function.Parameters.Properties.at.Type.String "object" }}',
        "true",
    ),
}


@pytest.mark.parametrize(("source", "expected"), TOOL_PARTS.values(), ids=TOOL_PARTS)
def test_a_template_sees_the_parts_of_a_tool(source, expected):
    assert render_tool(source, SCHEMA) == expected


def test_a_schema_reaches_the_model_whole():
    schema = {
        "type": "object",
        "additionalProperties": False,
        "$defs": {"Id": {"type": "integer", "minimum": 0}},
        "properties": {
            "a": {"$ref": "#/$defs/Id"},
            "b": {"oneOf": [{"const": 1}, {"const": None}], "default": None, "required": True},
        },
    }
    assert json.loads(render_tool("{{ .Function.Parameters }}", schema)) == schema


def test_a_schema_too_deep_to_convert_is_a_template_error():
    schema = {}
    for _ in range(5000):
        schema = {"items": schema}
    with pytest.raises(TemplateError, match="nested too deeply"):
        render_tool("{{ . }}", schema)


def test_joining_keeps_calls_and_their_long_numbers():
    call = ToolCall("find", {"id": 12345678901234567891, "by": ["a", 2]})
    messages = Message("assistant", "Looking."), Message("assistant", tool_calls=(call,))
    template = GoTemplate(
        "{{ range .Messages }}{{ range .ToolCalls }}{{ .Function.Arguments }}{{ end }}{{ end }}"
    )
    assert template.render(Conversation(messages)) == '{"by":["a",2],"id":12345678901234567891}'


def test_a_lone_surrogate_in_a_message_is_replaced():
    conversation = Conversation((Message("user", "\ud83d"),))
    assert GoTemplate("{{ .Prompt }}{{ len .Prompt }}").render(conversation) == "\ufffd3"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ .Prompt }}{{/* .Tools */}} .Suffix", set()),
        ("{{ if $.Tools }}{{ .Suffix }}{{ end }}", {"tools", "insert"}),
        ("{{ range .Messages }}<t>{{ .Thinking }}</t>{{ end }}", {"thinking"}),
        ("{{ range .Messages }}<t>{{ .Thinking }}{{ end }}", set()),
        ("<t>{{ .Thinking }}</t>", set()),
    ],
)
def test_capabilities_follow_from_what_a_template_reads(source, expected):
    assert GoTemplate(source).capabilities == expected


def test_names_are_the_fields_and_variables_read():
    template = GoTemplate("{{ range $m := $.Messages }}{{ $m.Role }}{{ end }}")
    assert template.names == {"$", "messages", "$m", "role"}


def test_a_template_crosses_to_another_process():
    assert pickle.loads(pickle.dumps(GoTemplate(TURN))).render(chat("u")) == "[|u|"


def test_a_template_may_recurse_once_per_message_of_a_long_chat():
    template = GoTemplate(
        '{{ block "rest" .Messages }}{{ if . }}x{{ template "rest" slice . 1 }}{{ end }}{{ end }}'
    )
    assert template.render(chat("u a " * 2500)) == "x" * 5000


def test_time_grows_in_step_with_the_number_of_messages():
    template = GoTemplate("{{ range $i, $_ := .Messages }}{{ len (slice $.Messages $i) }}{{ end }}")

    def seconds(conversation):
        started = time.thread_time()
        template.render(conversation)
        return time.thread_time() - started

    short, long = (min(seconds(chat("u a " * pairs)) for _ in range(3)) for pairs in (1000, 10000))
    assert long < 30 * short
