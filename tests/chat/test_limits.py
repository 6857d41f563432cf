"""The limits on a template stop runaways, and no real work."""

import asyncio
from types import SimpleNamespace

import jinja2
import pytest

from puna.chat.render_limits import OverrunError, RunawayError
from puna.chat.rendering import Markers, render
from puna.chat.templates import CHATML, Template
from puna.errors import WorkerDiedError
from puna.messages.conversation import Conversation, Message
from puna.sandbox.client import SandboxClient
from puna.sandbox.jobs import TOO_SLOW
from puna.service.inference.templating import Templating

CHAT = Conversation((Message("user", "Hi"),))


def rendered(source, conversation=CHAT):
    return render(Template(source, "modelfile"), conversation, Markers()).prompt.text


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


@pytest.mark.parametrize("error", [OverrunError(TOO_SLOW), WorkerDiedError("killed")])
def test_a_template_that_met_a_time_out_or_a_death_is_used_the_next_time(monkeypatch, error):
    errors = [error]

    async def run(_sandbox, work, _lane):
        if errors:
            raise errors.pop()
        return work.args[1](work.args[0])

    model = SimpleNamespace(
        name="m",
        stored=SimpleNamespace(digest="d"),
        recipe=SimpleNamespace(template="", config={}),
        header=SimpleNamespace(chat_template=CHATML.source, is_embedder=False),
    )

    async def second_choice():
        templating = Templating(0)
        await asyncio.gather(templating.choices(model), return_exceptions=True)
        choices = await templating.choices(model)
        await templating.close()
        return choices.usual

    monkeypatch.setattr(SandboxClient, "run", run)
    choice = asyncio.run(second_choice())
    assert (errors, choice.template.origin, choice.fallback) == ([], "gguf", "")
