import contextlib
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from puna.chat.escaping import Guard
from puna.chat.rendering import SpecialTexts, render
from puna.chat.templates import Template
from puna.errors import TemplateError
from puna.messages.conversation import Conversation, Message, ToolCall

HI = Message("user", "Hi")
STRICT = """
{%- for m in messages %}
{%- if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Take turns') }}{% endif %}
{{- m.role }}={{ m.content }};
{%- endfor %}"""


def rendered(source, *messages, **more):
    return render(Template(source, "gguf"), Conversation(messages or (HI,), **more), SpecialTexts())


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("{{ {'z': '<é&>', 'a': 1} | tojson }}", '{"z": "<é&>", "a": 1}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("{% for n in range(9) %}{% if n == 2 %}{% break %}{% endif %}{{ n }}{% endfor %}", "01"),
        ("{% generation %}{{ bos_token }}{% endgeneration %}{{ eos_token }}", "<s></s>"),
        ("{% set own = [] %}{% set _ = own.append(1) %}{{ own }}", "[1]"),
        ("  {% if tools is none %}\nnone\n  {% endif %}\n", "none\n"),
        ("{{ tools | length }}", "0"),
        ("{{ enable_thinking is defined }}", "False"),
    ],
)
def test_a_template_renders_as_in_transformers(source, text):
    assert rendered(source).prompt.text == text


@pytest.mark.parametrize(
    "printed", ["tools", "tools | tojson", "tools | tojson(ensure_ascii=True)"]
)
def test_a_special_token_in_a_tool_is_broken_however_the_template_prints_it(printed):
    conversation = Conversation((Message("user", "Hi"),), ({"name": "a<end>b"},))
    template = Template("{{ " + printed + " }}", "gguf")
    prompt = render(template, conversation, SpecialTexts(guard=Guard(control="<end>"))).prompt
    assert "a<end>b" in str(prompt)
    assert "<end>" not in prompt.text


@pytest.mark.parametrize(
    "pieces", [("a<en", "d>b"), ("a<", "", "end ", "\n>b"), ("a<e", "nd>b<end>")]
)
def test_a_special_token_split_over_neighbours_is_broken(pieces):
    conversation = Conversation(tuple(Message("user", piece) for piece in pieces))
    template = Template("{% for m in messages %}{{ m.content | trim }}{% endfor %}", "gguf")
    prompt = render(template, conversation, SpecialTexts(guard=Guard(control="<end>"))).prompt
    assert str(prompt).startswith("a<end>b")
    assert "<end>" not in prompt.text


def test_a_template_can_tell_the_date():
    assert re.fullmatch(r"20\d\d", rendered("{{ strftime_now('%Y') }}").prompt.text)


def test_a_template_cannot_change_the_callers_data():
    tool = {"type": "function"}
    rendered("{% set _ = tools[0].clear() %}", tools=(tool,))
    assert tool == {"type": "function"}


def test_results_are_matched_to_their_calls_by_id_or_else_in_order():
    calls = (ToolCall("a", {}, "call_a"), ToolCall("b", {}, "call_b"), ToolCall("c", {}))
    results = (Message("tool", tool_call_id="call_b"), Message("tool"), Message("tool"))
    source = """{% for c in messages[0].tool_calls %}{{ c.function.name }}{{ c.id }} {% endfor %}
        {%- for m in messages[1:] %}{{ m.name }}{{ m.tool_call_id }} {% endfor %}"""
    a, b, c, *answers = rendered(
        source, Message("assistant", tool_calls=calls), *results
    ).prompt.text.split()
    assert answers == [b, a, c]
    assert all(re.fullmatch("[abc][a-z0-9]{9}", word) for word in answers)


def test_a_template_that_wants_strict_turns_gets_all_the_text_and_a_warning():
    messages = (
        Message("system", "Rule"),
        HI,
        Message("user", "Again"),
        Message("assistant", "Yes"),
        HI,
    )
    result = rendered(STRICT, *messages)
    assert result.prompt.text == "user=Rule\n\nHi\n\nAgain;assistant=Yes;user=Hi;"
    assert "Take turns" in result.warning


def test_a_refusal_that_folding_cannot_answer_is_passed_on():
    with pytest.raises(TemplateError, match="Take turns"):
        rendered("{{ raise_exception('Take turns') }}", HI, Message("tool", "Sunny"))


FRAGMENTS = r"""
    {{ }} {% %} {# #} for endfor if endif else set macro endmacro generation endgeneration in x
    messages tools . | tojson ( ) [ ] , = 0 - ~ / '\ud800' 'a' raise_exception __class__ break
"""


@settings(max_examples=400)
@given(
    st.lists(st.sampled_from(FRAGMENTS.split()), max_size=8),
    st.sampled_from(["{}", "{{{{ {} }}}}", "{{% {} %}}"]),
)
def test_any_template_gives_valid_text_or_our_own_error(fragments, frame):
    with contextlib.suppress(TemplateError):
        text = rendered(frame.format(" ".join(fragments))).prompt.text
        assert text.encode().decode() == text


def test_a_template_that_insists_on_a_field_for_thinking_gets_an_empty_one():
    source = "{{ '<' + messages[1].reasoning_content + '>' + messages[1].content }}"
    assert rendered(source, HI, Message("assistant", "Yes"), HI).prompt.text == "<>Yes"


def test_a_template_that_takes_arguments_only_as_text_gets_them_as_json():
    source = "{{ 'f' + messages[1].tool_calls[0].function.arguments }}"
    caller = Message("assistant", tool_calls=(ToolCall("f", {"city": "Köln"}),))
    assert rendered(source, HI, caller).prompt.text == 'f{"city": "Köln"}'


def test_a_long_prompt_is_refused_only_if_the_chat_is_far_shorter():
    long = Message("user", "\0" * 2**20)
    assert len(rendered("{{ messages[0].content | tojson }}", long).prompt.text) > 6 * 2**20
    with pytest.raises(TemplateError, match="cut off"):
        rendered("{{ messages[0].content * 2**20 }}")
