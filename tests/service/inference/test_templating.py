"""What the front remembers about a template after the sandbox has failed."""

import asyncio
from types import SimpleNamespace

import pytest

from puna.chat.render_limits import OverrunError
from puna.chat.templates import CHATML
from puna.errors import WorkerDiedError
from puna.sandbox.client import SandboxClient
from puna.sandbox.jobs import TOO_SLOW
from puna.service.inference.templating import Templating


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
    assert (errors, choice.template.origin, choice.fallback_warning) == ([], "gguf", "")
