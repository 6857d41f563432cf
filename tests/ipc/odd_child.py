"""A child whose one loop calls whatever it is sent, and so can be slow, hang or talk too fast."""

import os
import time
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from puna.ipc.channel import Cancel, Parent
from puna.ipc.child import Child


def compute(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        pass


@asynccontextmanager
async def odd_child():
    paths = filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")])
    child = Child("tests.ipc.odd_child", "the child", {"PYTHONPATH": os.pathsep.join(paths)})
    try:
        await child.call(partial(compute, 0))
        yield child
    finally:
        child.stop("the test is over")
        await child.life


if __name__ == "__main__":
    parent = Parent()
    for request_id, request in parent.requests():
        if isinstance(request, range):  # answered with each number, ten to a message
            for start in request[::10]:
                numbers = request[start : start + 10]
                parent.send([(request_id, each, each == request[-1]) for each in numbers])
        elif not isinstance(request, Cancel):
            parent.answer(request_id, request)
