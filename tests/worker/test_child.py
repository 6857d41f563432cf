import asyncio
import time
from collections import Counter

import pytest

from puna.worker.link import ANSWERS_PER_TURN
from tests.worker.odd_child import odd_child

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
