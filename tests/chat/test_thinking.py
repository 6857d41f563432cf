import pytest

from puna.chat.templates import Template
from puna.chat.thinking import learn_controls
from puna.errors import BadRequestError

TEXT = "{% for m in messages %}{{ m.content }}{% endfor %}"
SWITCH = TEXT + "{% if not enable_thinking %}<think></think>{% endif %}"
SOURCES = {
    "always": TEXT + "<think>",
    "switch": SWITCH,
    "strict": SWITCH
    + "{% set e = reasoning_effort | default('xhigh') %}\n"
    + "{{ e if e in ['low', 'medium', 'xhigh'] else raise_exception('No') }}",
    "fallback": TEXT + "{{ {'low': 1, 'deep': 9, 'high': 5}.get(reasoning_effort, 5) }}",
    "only max": SWITCH + "{% if reasoning_effort == 'max' %}Try hard.{% endif %}",
    "any": TEXT + "{{ reasoning_effort }}",
    "harmony": "{{ .ThinkLevel }}{{ range .Messages }}{{ .Content }}{{ end }}<|channel|>",
}


def controls(name):
    return learn_controls(Template(SOURCES[name], "modelfile"))


@pytest.mark.parametrize(
    ("name", "values", "default"),
    [
        ("always", (True,), True),
        ("switch", (False, True), True),
        ("strict", (False, "low", "medium", "xhigh"), "xhigh"),
        ("fallback", ("low", "high", "deep"), "high"),
        ("only max", (False, True, "max"), True),
        ("any", (True, "low", "medium", "high", "max"), True),
        ("harmony", (False, "low", "medium", "high"), "medium"),
    ],
)
def test_a_templates_values_of_think_are_learned(name, values, default):
    learned = controls(name)
    assert (learned.values, learned.default) == (values, default)


@pytest.mark.parametrize(
    ("name", "asked", "used"),
    [
        ("strict", "minimal low medium high xhigh max", "low low medium xhigh xhigh xhigh"),
        ("fallback", "medium deep ultra", "high deep high"),
        ("only max", "low high xhigh", "True True max"),
        ("any", "minimal xhigh ultra", "low max max"),
        ("harmony", "xhigh max ultra", "high high high"),
    ],
)
def test_a_level_that_the_model_lacks_becomes_the_nearest(name, asked, used):
    assert [str(controls(name).nearest(level)) for level in asked.split()] == used.split()


def test_an_unknown_level_is_refused_with_those_of_the_model():
    with pytest.raises(BadRequestError, match=r'^think: .*"low", "high", "deep"$'):
        controls("fallback").nearest("deeper")
