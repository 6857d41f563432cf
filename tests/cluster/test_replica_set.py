"""What the front does when replicas come, go and fail. Ray's part is played by a script."""

import asyncio
import functools

import pytest

from puna.cluster.messages import AnswerBatch, Describe, LostError, ReplicaInfo
from puna.cluster.replica_set import ReplicaSet
from puna.config import load_settings
from puna.errors import BadRequestError, WorkerDiedError
from puna.messages.generate import ContextFull, Delta, Finish, Generation, Shift, TokenCounts
from puna.messages.sizes import Footprint
from puna.messages.worker import Keep

FINISH = Finish("stop", [], TokenCounts(generated=1), 0, 0, 0)
WHOLE = [Delta("a"), Delta("b"), FINISH]


class Scripted:
    """Each request takes the next script: its answers, up to a LostError if there is one."""

    def __init__(self, replicas, scripts):
        self.replicas, self.scripts = replicas, list(scripts)
        self.asked, self.open, self.dead = [], 0, set()

    async def start(self, on_replicas):
        on_replicas(set(self.replicas))

    async def ask(self, replica, request):
        if replica in self.dead:
            raise LostError("it is dead")
        if isinstance(request, Describe):
            yield AnswerBatch([ReplicaInfo(replica, None, [], 0, None)], True, Footprint(), 0)
            return
        self.asked.append(replica)
        self.open += 1
        try:
            for answer in self.scripts.pop(0):
                if isinstance(answer, WorkerDiedError):
                    self.dead.add(replica)
                if isinstance(answer, LostError):
                    raise answer
                yield AnswerBatch(
                    [answer], not isinstance(answer, Delta | ContextFull), Footprint(), 0
                )
            await asyncio.Event().wait()
        finally:
            self.open -= 1

    async def take_reports(self):
        return []

    async def failure(self):
        return ""


def in_a_loop(test):
    @functools.wraps(test)
    def run(**cases):
        asyncio.run(asyncio.wait_for(test(**cases), 30))

    return run


async def until(condition):
    for _ in iter(condition, True):
        await asyncio.sleep(0)


async def linked(replicas, *scripts):
    deployment = Scripted(replicas, scripts)
    link = ReplicaSet("m", deployment, load_settings())
    await until(lambda: len(link.replica_loads) == len(replicas))
    return link, deployment


async def reply(link, *, stream):
    answers = []
    with link.open(Generation([1], 9, stream=stream)) as inbox:
        while not inbox.is_complete:
            answers += await inbox.take_all()
    return answers


@pytest.mark.parametrize("failure", [LostError("gone"), WorkerDiedError("crashed")])
@pytest.mark.parametrize(("sent", "stream"), [([], True), ([Delta("x")], False)])
@in_a_loop
async def test_a_request_that_has_shown_nothing_begins_anew_elsewhere(failure, sent, stream):
    link, deployment = await linked("ab", [*sent, failure], WHOLE)
    assert await reply(link, stream=stream) == WHOLE
    assert sorted(deployment.asked) == ["a", "b"]
    assert [(share.node, share.active_requests) for share in link.replica_loads] == [
        (deployment.asked[1], 0)
    ]


@in_a_loop
async def test_a_stream_that_has_begun_ends_with_an_error_that_names_the_node():
    link, deployment = await linked("ab", [Delta("x"), LostError("gone")])
    shown, error = await reply(link, stream=True)
    (node,) = deployment.asked
    assert (shown, str(error)) == (Delta("x"), f"the replica of m on {node} was lost: gone")


@pytest.mark.parametrize(
    ("failure", "tries", "crashes"),
    [(BadRequestError("no"), 1, 0), (WorkerDiedError("no"), 2, 2), (LostError("no"), 3, 0)],
)
@in_a_loop
async def test_no_request_takes_every_replica_down(failure, tries, crashes):
    link, deployment = await linked("abcd", *[[failure]] * 4)
    causes = []
    link.members.on_crash = causes.append
    (error,) = await reply(link, stream=True)
    assert (type(error), len(deployment.asked), causes) == (type(failure), tries, ["no"] * crashes)


@in_a_loop
async def test_leaving_a_request_closes_its_stream_from_the_replica():
    link, deployment = await linked("a", [Delta("x")])
    with link.open(Generation([1], 9)) as inbox:
        await inbox.next()
        assert (deployment.open, link.replica_loads[0].active_requests) == (1, 1)
    await until(lambda: (deployment.open, link.replica_loads[0].active_requests) == (0, 0))


@in_a_loop
async def test_a_warmed_prompt_is_not_looked_for_on_a_replica_that_came_later():
    link, deployment = await linked("ab", [FINISH], [FINISH], [True], [True])
    await link.call(Generation([1, 2], 1, is_warmup=True))
    link.members.update({"a", "b", "c"})
    await until(lambda: len(link.replica_loads) == 3)
    assert await link.call(Keep([1, 2], (), pin=True)) is True
    assert sorted(deployment.asked) == ["a", "a", "b", "b"]


class Shifting(Scripted):
    """As in a worker, a reply that fills the context waits for a `Shift` on its own replica."""

    def __init__(self, replicas):
        super().__init__(replicas, [])
        self.shifts = {replica: asyncio.Queue() for replica in replicas}

    async def ask(self, replica, request):
        if isinstance(request, Shift) and replica not in self.dead:
            self.shifts[replica].put_nowait(request)
            yield AnswerBatch([None], True, Footprint(), 0)
        elif isinstance(request, Generation):
            self.asked.append(replica)
            yield AnswerBatch([Delta("a"), ContextFull(1)], False, Footprint(), 0)
            shift = await self.shifts[replica].get()
            yield AnswerBatch([Delta(f"after {shift.prompt}"), FINISH], True, Footprint(), 0)
        else:
            async for batch in super().ask(replica, request):
                yield batch


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("are_others_lost", [False, True])
@in_a_loop
async def test_a_context_shift_reaches_the_replica_that_has_the_reply(stream, are_others_lost):
    deployment = Shifting("abc")
    link = ReplicaSet("m", deployment, load_settings())
    await until(lambda: len(link.replica_loads) == 3)
    with link.open(Generation([1], 9, stream=stream)) as inbox:
        assert [await inbox.next(), await inbox.next()] == [Delta("a"), ContextFull(1)]
        if are_others_lost:
            deployment.dead = set("abc") - set(deployment.asked)
        await link.call(Shift("key", [7]))
        assert [await inbox.next(), await inbox.next()] == [Delta("after [7]"), FINISH]
    assert len(deployment.asked) == 1
