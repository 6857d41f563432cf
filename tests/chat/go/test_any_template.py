"""Whatever the input, the result is a prompt or a TemplateError."""

import json
from contextlib import suppress

from hypothesis import given, settings
from hypothesis import strategies as st

from puna.chat.go.template import GoTemplate
from puna.errors import TemplateError
from puna.messages.conversation import Conversation, Message, ToolCall

seeded = settings(max_examples=150)


def words(text):
    return st.sampled_from(text.split())


FRAGMENTS = words(
    "{{ }} {{- -}} /* */ if else end range with define block $x := = , | ( ) . \" ' ` \\ 0x 1 e nil"
)
OPERANDS = words('. $.Messages $.Tools .Absent 0 -1 1.5 2i nil true "" "é" "%5.2q%[1]x%v"')
FUNCTIONS = words("and or not eq lt ge len index slice printf println js urlquery call json")
EXPRESSIONS = st.recursive(
    OPERANDS,
    lambda inner: st.builds("({} {})".format, FUNCTIONS, st.lists(inner, max_size=3).map(" ".join)),
    max_leaves=6,
)
KEYS = words("type properties items anyOf enum required description other")
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | KEYS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


def try_to_render(source):
    with suppress(TemplateError):
        GoTemplate(source).render(Conversation((Message("user", "é"),), ({},))).encode()


@seeded
@given(st.lists(FRAGMENTS | st.just(" ") | st.text(max_size=2)).map("".join))
def test_any_text_is_a_template_or_is_refused(source):
    try_to_render(source)
    try_to_render("{{" + source + "}}")


@seeded
@given(EXPRESSIONS)
def test_any_expression_has_a_value_or_fails_cleanly(expression):
    try_to_render(f"{{{{ if .Messages }}}}{{{{ {expression} }}}}{{{{ end }}}}")


@seeded
@given(JSON)
def test_any_schema_prints_as_json(schema):
    tool = {"function": {"parameters": {"properties": {"a": schema}}}}
    template = GoTemplate("{{ .Tools }}{{ if .Messages }}{{ end }}")
    assert json.loads(template.render(Conversation((), (tool,))))


@seeded
@given(st.dictionaries(st.text(), JSON | st.text(), max_size=3))
def test_arguments_print_as_json_that_means_the_same(arguments):
    message = Message("assistant", tool_calls=(ToolCall("f", arguments),))
    template = GoTemplate(
        "{{ range .Messages }}{{ range .ToolCalls }}{{ .Function.Arguments }}{{ end }}{{ end }}"
    )
    printed = template.render(Conversation((message,)))
    assert json.loads(printed, parse_int=float) == json.loads(
        json.dumps(arguments), parse_int=float
    )
