"""The limits on a template stop runaways, and no real work."""

import jinja2
import pytest

from puna.chat.render_limits import RunawayError
from puna.chat.rendering import SpecialTexts, render
from puna.chat.templates import Template
from puna.messages.conversation import Conversation, Message

CHAT = Conversation((Message("user", "Hi"),))


def rendered(source, conversation=CHAT):
    return render(Template(source, "modelfile"), conversation, SpecialTexts()).prompt.text


@pytest.mark.parametrize(
    "body",
    [
        "{% if not n.done %}{{ i }}{% set n.done = i > 2 %}{% endif %}",
        "{% if n.done %}{% elif i > 2 %}{% set n.done = true %}{% else %}{{ i }}{% endif %}",
        "{% if n.done %}{{ i }}{% else %}{% set n.done = true %}{% endif %}",
        "{% if n.done %}a{% elif i > 2 %}{{ i }}{% endif %}",
        "{% if n.done %}a{% endif %}{% set n.done = i > 2 %}",
        "{% if not loop.first %}{{ loop.revindex }}{% endif %}",
        "{% if i.real %}{{ loop.length }}{% endif %}",
        "{% if n.done %}a{% endif %}{% else %}never",
    ],
)
def test_a_loop_with_a_flag_prints_what_jinja_prints(body):
    source = "{% set n = namespace(done=false) %}{% for i in range(6) %}" + body + "{% endfor %}"
    assert rendered(source) == jinja2.Template(source).render()


def test_a_search_that_has_found_its_message_takes_no_more_steps():
    source = (
        "{% for _ in range(1000) %}{% set n = namespace(found=false) %}{% for i in range(99999) %}"
        "{% if not n.found %}x{% set n.found = true %}{% endif %}{% endfor %}{% endfor %}"
    )
    assert rendered(source) == "x" * 1000


@pytest.mark.parametrize(
    "source",
    [
        "{% macro m() %}{% for b in range(9999) %}{% endfor %}{% endmacro %}"
        "{% for a in range(9999) %}{{ m() }}{% endfor %}",
        "{{ 9 ** (9 ** 9) }}{% set x = 1 %}",
    ],
)
def test_a_runaway_is_known_without_a_clock(source):
    with pytest.raises(RunawayError, match="cut off"):
        rendered(source)
