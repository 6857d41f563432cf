"""A recurrent model cannot rewind, so even a short prompt is reused only from a checkpoint."""

import pytest

from puna.engine.prefix_cache import saver
from tests.support.random_gguf import prompt
from tests.support.scripted_gguf import EOS

RAM = 2**30
MESSAGE = [*prompt(1, 24), EOS]
CHAT = [*MESSAGE, 5, 6, 7]


@pytest.mark.parametrize("architecture", ["mamba", "jamba"])
def test_a_short_chat_is_not_read_again_for_another_reply(
    new_engine, assert_as_alone, architecture
):
    engine = new_engine(architecture, ram=RAM)
    engine.run(CHAT)
    again = engine.run(CHAT)
    assert again.finish.counts.cached == len(MESSAGE)
    assert_as_alone(again, CHAT, architecture)


def test_after_a_pause_a_request_does_not_wait_for_the_last_state_to_be_copied(
    new_engine, monkeypatch
):
    monkeypatch.setattr(saver, "_PAUSE_SECONDS", 0)
    engine = new_engine("jamba", ram=RAM, slots=1)
    reply = engine.run(CHAT)
    while engine.engine.cache.save_some() is not None:
        pass
    with monkeypatch.context() as patch:
        patch.setattr(engine.context.kv, "copy_state", lambda _: pytest.fail("it was copied"))
        engine.run(prompt(2, 8), 1)
    follow_up = engine.run([*CHAT, *reply.tokens, 8, 9])
    assert follow_up.finish.counts.cached == len(CHAT) + len(reply.tokens) - 1
