import asyncio
import math
import time
from contextlib import asynccontextmanager
from functools import partial

import psutil
import pytest

from puna.errors import WorkerDiedError
from puna.ipc.watchdog import watch_for_hangs
from tests.ipc.odd_child import compute, odd_child

TIMEOUT = 0.2


@asynccontextmanager
async def watched(timeout_factor=1, timeout=TIMEOUT):
    async with odd_child() as child:
        child.timeout_factor = timeout_factor
        watch_for_hangs(child, int, timeout)
        yield child


def test_a_step_of_many_timeouts_is_no_hang_but_a_wait_for_nothing_is():
    async def scenario():
        async with watched() as child:
            await child.call(partial(compute, 4 * TIMEOUT))
            with pytest.raises(WorkerDiedError, match="the child hung, and was killed"):
                await child.call(partial(time.sleep, 1000))

    asyncio.run(scenario())


def test_a_child_that_spins_for_ever_hangs_too():
    async def scenario():
        async with watched(timeout=TIMEOUT / 2) as child:
            with pytest.raises(WorkerDiedError, match=r"hung.*made no progress for 1 s"):
                await child.call(partial(compute, 1000))

    asyncio.run(scenario())


def test_an_infinite_timeout_factor_excuses_a_child_that_waits_but_not_one_that_is_stopped():
    async def scenario():
        async with watched(timeout_factor=math.inf) as child:
            await child.call(partial(time.sleep, 3 * TIMEOUT))
            psutil.Process(child.pid).suspend()
            with pytest.raises(WorkerDiedError, match="PUNA_HANG_TIMEOUT"):
                await child.call(int)

    asyncio.run(scenario())


def test_a_machine_that_sleeps_with_a_ping_under_way_costs_no_child():
    async def scenario():
        async with watched() as child:
            process = psutil.Process(child.pid)
            process.suspend()
            await asyncio.sleep(0)  # the ping goes out
            time.sleep(3 * TIMEOUT)  # and neither side runs
            await asyncio.sleep(0.001)
            process.resume()
            await child.call(partial(compute, TIMEOUT))
            assert child.is_alive

    asyncio.run(scenario())


def test_a_timeout_of_zero_is_none():
    async def scenario():
        async with watched(timeout=0) as child:
            await child.call(partial(time.sleep, TIMEOUT))
            assert child.is_alive

    asyncio.run(scenario())
