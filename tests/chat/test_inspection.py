import pytest

from puna.chat.inspection import find_end_of_turn, inspect
from puna.chat.templates import CHATML, Template
from puna.messages.conversation import SpecialTokens

CONTROL = [
    "<s>",
    "</s>",
    "<|im_start|>",
    "<|im_end|>",
    "<|start|>",
    "<|end|>",
    "<|return|>",
    "<|user|>",
]
SPECIAL = SpecialTokens("<s>", "</s>", dict.fromkeys(CONTROL, 0), {"<added>": 0}, frozenset())
CHANNELS_GO = (
    "{{ range .Messages }}{{ if .Thinking }}<|start|>{{ .Thinking }}<|end|>{{ end }}"
    "<|start|>{{ .Content }}<|end|>{{ end }}"
)
CHANNELS_JINJA = (
    "{% for m in messages %}{% if m.thinking %}<|start|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>{{ m.content }}{{ '<|return|>' if loop.last else '<|end|>' }}{% endfor %}"
)
CLOSED_IN_WORDS = (
    "{% for m in messages %}{{ m.thinking }}<|end|>{{ m.content }}<|end|>text<|return|>{% endfor %}"
)


@pytest.mark.parametrize(
    ("source", "closer"),
    [
        (CHATML.source, "<|im_end|>"),
        ("{% for m in messages %}{{ m.content }} {{ eos_token }}{% endfor %}", "</s>"),
        ("{% for m in messages %}{{ m.content }}<added>{% endfor %}", "<added>"),
        ("{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}", "<|user|>"),
        ("<|im_start|>{{ .Prompt }}{{ .Response }}<|im_end|>", "<|im_end|>"),
        ("Q: {{ .Prompt }} A: {{ .Response }}\n", None),
        (CHANNELS_JINJA, "<|return|>"),
        (CHANNELS_GO, None),
        (CHANNELS_JINJA.replace("m.thinking", "m.reasoning").replace("return", "end"), None),
        (CLOSED_IN_WORDS + "{% if add_generation_prompt %}<added>{% endif %}", "<|return|>"),
        (CLOSED_IN_WORDS + "<added>", None),
    ],
)
def test_the_end_of_a_turn_is_never_a_token_that_occurs_inside_one(source, closer):
    assert find_end_of_turn(Template(source, "modelfile"), SPECIAL) == closer


def test_a_template_that_works_only_with_tools_is_not_broken():
    source = "{{ tools[0].function.name }}{{ messages[-1].content }}"
    traits = inspect(Template(source, "gguf"))
    assert (traits.error, traits.capabilities) == ("", {"tools"})


def test_a_template_that_has_no_place_for_some_of_a_chat_is_noticed():
    traits = inspect(Template("{{ messages[-1].content }}", "gguf"))
    assert (traits.error, traits.drops_system, traits.drops_history) == ("", True, True)
