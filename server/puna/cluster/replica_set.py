"""A link that looks like one worker's, and leads to all the replicas of a model.

A request goes to any one replica, unless `_serve` has a case for it. A message cannot be sent if it
has no answer, or if it depends on an earlier one, as those of scoring do.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from puna.cluster.members import Member, Members
from puna.cluster.messages import AbsentError, LostError
from puna.cluster.routing import Prefixes, blocks_of, choose_replica
from puna.config import Settings
from puna.errors import PunaError, WorkerDiedError
from puna.ipc.channel import Cancel, as_puna_error
from puna.ipc.link import AnswerT, Link, ReplicaLoad
from puna.messages.base import Call, Inference
from puna.messages.generate import ContextFull, Finish, Generation, Shift, SlotState
from puna.messages.sizes import Footprint
from puna.messages.worker import ClearCache, CountCells, Keep, ListSlots, Load

if TYPE_CHECKING:  # Importing it needs Ray.
    from puna.cluster.deployment import Deployment

log = logging.getLogger(__name__)

_MAX_LOSSES = 3  # A request fails once it has lost this many replicas.
_MAX_CRASHES = 2  # This is lower, as the request itself may be what crashes workers.
_SURVEY_SECONDS = 0.8  # /slots and /metrics wait longer, so a silent replica hides no other.


class ReplicaSet(Link):
    def __init__(self, name: str, deployment: "Deployment", settings: Settings) -> None:
        super().__init__(f"the worker of {name}")
        self.on_change: Callable[[], None] = lambda: None
        self.members = Members(name, deployment, self._report_change)
        self._deployment = deployment
        self._settings = settings
        self._load_id: int | None = None  # It is set once the `Load` has been answered.
        self._deliveries: dict[int, asyncio.Task[None]] = {}
        self._ending = asyncio.Event()
        self.life = asyncio.create_task(self._live())

    @property
    def is_alive(self) -> bool:
        return not self._death

    @property
    def place(self) -> str:
        return f"on {', '.join(member.node for member in self.members.ready)}"

    @property
    def replica_loads(self) -> list[ReplicaLoad]:
        return [
            ReplicaLoad(each.node, each.busy, each.footprint.cells) for each in self.members.ready
        ]

    def stop(self, reason: str) -> None:
        self._end(WorkerDiedError(reason))

    def retire(self, reason: str, exit_request: object, seconds: float) -> None:
        """Each replica retires its own worker when Serve removes it."""
        self.stop(reason)

    def _send(self, request_id: int, request: object) -> None:
        if isinstance(request, Cancel):
            self._deliveries[request_id].cancel()
            return
        assert request_id in self._inboxes, "a message without an answer cannot go to a replica"
        task = self._deliveries[request_id] = asyncio.create_task(self._serve(request_id, request))
        task.add_done_callback(lambda _: self._deliveries.pop(request_id))

    async def _serve(self, request_id: int, request: object) -> None:
        try:
            match request:
                case Load():
                    await self._await_load(request_id)
                case ListSlots():
                    self._receive(request_id, await self._slots(request), True)
                case CountCells():
                    counts = (await self._survey(request)).values()
                    self._receive(request_id, sum(each or 0 for each in counts), True)
                case ClearCache():
                    await self._clear(request)
                    self._receive(request_id, None, True)
                case Shift():
                    await self._shift(request)
                    self._receive(request_id, None, True)
                case Generation(is_warmup=True):
                    self._receive(request_id, await self._warm(request), True)
                case Keep():
                    self._receive(request_id, await self._keep(request), True)
                case _:
                    await self._ask_one(request_id, request)
        except Exception as error:
            self._receive(request_id, as_puna_error(error), True)

    async def _await_load(self, request_id: int) -> None:
        first, *_ = await self.members.some()
        loaded = replace(first.info.loaded, footprint=self._footprint())
        self._receive(request_id, loaded, False)
        self._load_id = request_id

    async def _ask_one(self, request_id: int, request: object) -> None:
        """Until a client may have seen a part of the answer, another replica can begin anew."""
        blocks, losses, crashes = _blocks(request, []), 0, 0
        has_shown = False

        def show(answer: object, is_last: bool) -> None:
            nonlocal has_shown
            has_shown = True
            self._receive(request_id, answer, is_last)

        while True:
            member = choose_replica(await self.members.some(), blocks, self._settings.slots)
            try:
                await self._relay(member, request, blocks, show)
                return
            except AbsentError:
                continue
            except WorkerDiedError as error:
                losses += 1
                crashes += not isinstance(error, LostError)
                if has_shown or losses == _MAX_LOSSES or crashes == _MAX_CRASHES:
                    raise
                log.warning("a request moves to another replica, as %s", error)

    async def _relay(
        self,
        member: Member,
        request: object,
        blocks: list[int],
        show: Callable[[Any, bool], None],
    ) -> None:
        """Hold the answers until the last, unless they are streamed or need a reply."""
        is_work = isinstance(request, Inference)
        is_stream = isinstance(request, Generation) and request.stream
        is_cached = isinstance(request, Generation) and request.cache_use == "all"
        if is_work:
            member.busy, member.chosen_at = member.busy + 1, time.monotonic()
        if is_cached:  # Record it now, as the engine lets a second request wait for this prefix.
            member.prefixes.add(blocks)
        held: list[Any] = []
        try:
            async with aclosing(self.members.ask(member, request)) as batches:
                async for batch in batches:
                    held += batch.answers
                    if batch.is_last:
                        break
                    while held and (is_stream or isinstance(held[-1], ContextFull)):
                        show(held.pop(0), False)
        finally:
            member.busy -= is_work
        *earlier, last = held
        if is_cached and isinstance(last, Finish):
            member.prefixes.add(_blocks(request, last.tokens))
        for answer in earlier:
            show(answer, False)
        show(last, True)

    async def _last_answer(self, member: Member, request: Call[AnswerT]) -> AnswerT:
        answers: list[AnswerT | PunaError] = []
        await self._relay(member, request, _blocks(request, []), lambda a, _: answers.append(a))
        if isinstance(last := answers[-1], PunaError):
            raise last
        return last

    async def _clear(self, request: ClearCache) -> None:
        members = self.members.ready
        for member in members:
            member.prefixes = Prefixes()
        await self._ask_each(members, request)

    async def _shift(self, request: Shift) -> None:
        """Ask all replicas; only the one with the reply acts. If it is lost, the reply fails."""
        asked = [self._last_answer(member, request) for member in self.members.ready]
        await asyncio.gather(*asked, return_exceptions=True)

    async def _warm(self, request: Generation) -> object:
        members = await self.members.some()
        answers = await self._ask_each(members, request)
        for member in members:
            member.warmed.add(hash((*request.prompt, request.adapters)))
        return answers[0]

    async def _keep(self, request: Keep) -> bool:
        """Skip replicas that joined after the warming, as they often do just after a load."""
        prompt = hash((*request.prompt, request.adapters))
        if not (members := [each for each in self.members.ready if prompt in each.warmed]):
            raise PunaError("it could not be saved: the replicas that computed it are gone")
        return all(await self._ask_each(members, request))

    async def _ask_each(self, members: list[Member], request: Call[AnswerT]) -> list[AnswerT]:
        tasks = [asyncio.create_task(self._last_answer(each, request)) for each in members]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _survey(self, request: Call[AnswerT]) -> dict[Member, AnswerT | None]:
        """Ask every replica. One that does not answer at once has None as its answer."""

        async def answer_of(member: Member) -> AnswerT | None:
            with suppress(WorkerDiedError, TimeoutError):
                return await asyncio.wait_for(self._last_answer(member, request), _SURVEY_SECONDS)
            return None

        members = self.members.ready
        return dict(zip(members, await asyncio.gather(*map(answer_of, members)), strict=True))

    async def _slots(self, request: ListSlots) -> list[SlotState]:
        return [
            replace(state, node=member.node)
            for member, states in (await self._survey(request)).items()
            for state in ([SlotState(0, "unresponsive", 0)] if states is None else states)
        ]

    def _footprint(self) -> Footprint:
        parts = [member.footprint for member in self.members.ready]
        return replace(
            parts[0] if parts else Footprint(),
            cells=sum(part.cells for part in parts),
            total_bytes=sum(part.total_bytes for part in parts),
            gpus=tuple(share for part in parts for share in part.gpus),
        )

    def _report_change(self) -> None:
        if self._load_id is not None:
            self._receive(self._load_id, self._footprint(), False)
        self.on_change()

    def _end(self, error: PunaError) -> None:
        if self.is_alive:
            self._death = str(error)
            self._fail_requests(type(error))
            for task in self._deliveries.values():
                task.cancel()
            self._ending.set()

    async def _live(self) -> None:
        """A stop waits for the deployment's start, or the deployment would be left behind."""
        try:
            await self._deployment.start(self.members.update)
        except PunaError as error:
            self._end(error)
        supervision = asyncio.create_task(self._supervise())
        await self._ending.wait()
        supervision.cancel()
        await self._deployment.remove()
        self.members.close()

    async def _supervise(self) -> None:
        timeout = self._settings.load_timeout or math.inf
        try:
            await self.members.supervise(self._settings.min_replicas, timeout)
        except PunaError as error:
            if self._load_id is not None:
                error = WorkerDiedError(f"{self.label} is gone: {error}")
                log.error("%s", error)
            self._end(error)


def _blocks(request: object, reply: list[int]) -> list[int]:
    """The blocks of the prompt and reply that a replica's cache could hold for this request."""
    if not isinstance(request, Generation) or request.cache_use == "off":
        return []
    return blocks_of(request.prompt + reply, (request.adapters, request.cache_owner))
