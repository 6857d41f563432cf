import asyncio
import time
from collections import Counter
from functools import partial

import pytest

from puna.api.http.responses import error_response
from puna.errors import PunaError
from puna.ipc.link import ANSWERS_PER_TURN
from tests.ipc.odd_child import odd_child

FLOOD = range(20_000)


@pytest.mark.parametrize("is_read_late", [False, True])
def test_a_flood_of_answers_comes_whole_and_leaves_turns_for_others(is_read_late):
    turn = 0

    async def count_turns():
        nonlocal turn
        while True:
            await asyncio.sleep(0)
            turn += 1

    async def scenario():
        async with odd_child() as child:
            counting = asyncio.create_task(count_turns())
            with child.open(FLOOD) as answers:
                time.sleep(0.1)  # in which the socket fills
                while is_read_late and not answers.is_complete:
                    await asyncio.sleep(0.01)
                turns = {await answers.next(): turn for _ in FLOOD}
            counting.cancel()
            return turns

    turns = asyncio.run(scenario())
    assert list(turns) == list(FLOOD)
    assert max(Counter(turns.values()).values()) < 3 * ANSWERS_PER_TURN


def test_the_message_of_an_unforeseen_error_reaches_its_client_and_not_the_log(caplog):
    async def scenario():
        async with odd_child() as child:
            with pytest.raises(PunaError) as raised:
                await child.call(partial(int, "my-diagnosis"))
        return error_response("/api/chat", raised.value)

    assert b"my-diagnosis" in asyncio.run(scenario()).body
    assert "the child: ValueError" in caplog.messages
    assert not any("my-diagnosis" in repr(vars(record)) for record in caplog.records)
