"""The replicas of one deployment that can take requests, as Serve adds and removes them."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from puna.cluster.messages import AbsentError, AnswerBatch, Describe, LostError, ReplicaInfo
from puna.cluster.routing import Candidate
from puna.errors import PunaError, WorkerDiedError
from puna.messages.generate import TokenCounts
from puna.messages.sizes import Footprint
from puna.metrics import count_exit, count_token_use

if TYPE_CHECKING:  # which needs Ray
    from puna.cluster.deployment import Deployment

log = logging.getLogger(__name__)

_POLL_SECONDS = 1
_REPLACING_SECONDS = 60  # that requests wait for Serve to find a node, once every replica is lost


@dataclass(eq=False, kw_only=True)
class Member(Candidate):
    id: str
    description: ReplicaInfo
    latest: AnswerBatch
    warmed: set[int] = field(default_factory=set)  # a hash of each lasting prompt that it computed

    @property
    def footprint(self) -> Footprint:
        return self.latest.footprint

    @property
    def node(self) -> str:
        return self.description.node


class Members:
    def __init__(self, name: str, deployment: "Deployment", on_change: Callable[[], None]) -> None:
        self.on_crash: Callable[[str], None] = lambda _: None  # of a worker that had a request
        self._name = name
        self._deployment = deployment
        self._on_change = on_change
        self._ready: dict[str, Member] = {}
        self._greetings: dict[str, asyncio.Task[None]] = {}  # one for each that Serve lists
        self._has_any = asyncio.Event()
        self._had_any = False

    @property
    def ready(self) -> list[Member]:
        return list(self._ready.values())

    async def some(self) -> list[Member]:
        """Those that are ready, once there are any."""
        while not self._ready:
            await self._has_any.wait()
        return self.ready

    def update(self, listed: set[str]) -> None:
        for replica in listed - self._greetings.keys():
            self._greetings[replica] = asyncio.create_task(self._greet(replica))
        for replica in self._greetings.keys() - listed:
            self._greetings.pop(replica).cancel()
            if member := self._ready.get(replica):
                log.info("%s: Ray Serve has removed the replica on %s", self._name, member.node)
                self._remove(member)

    def close(self) -> None:
        while self._greetings:
            self._greetings.popitem()[1].cancel()

    async def ask(self, member: Member, request: object) -> AsyncGenerator[AnswerBatch]:
        """A death is raised, as a WorkerDiedError. Other faults are answers."""
        try:
            async with aclosing(self._deployment.ask(member.id, request)) as batches:
                async for batch in batches:
                    self._note(member, batch)
                    if batch.answers and isinstance(death := batch.answers[-1], WorkerDiedError):
                        yield replace(batch, answers=batch.answers[:-1], is_last=False)
                        raise death
                    yield batch
        except (AbsentError, LostError) as error:
            lost = type(error)(f"the replica of {self._name} on {member.node} was lost: {error}")
            self._suspect(member, lost)
            raise lost from None
        except WorkerDiedError as error:
            if self._suspect(member, error):
                self.on_crash(str(error))
            raise

    async def supervise(self, fewest: int, placing_seconds: float) -> None:
        """Raises when there is no replica, and no hope of one."""
        hopeful_at, faults = time.monotonic(), []
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            news = await self._deployment.news()
            for item in filter(None, news):
                if isinstance(item, TokenCounts):
                    count_token_use(self._name, item)
                else:
                    log.warning("%s: a replica failed to load %s", self._name, item)
                    faults.append(item)
            if news or self._ready:
                hopeful_at = time.monotonic()
            if self._ready:
                faults.clear()
            elif len(faults) >= fewest:
                raise faults[-1]
            elif failure := await self._deployment.failure():
                raise faults[-1] if faults else PunaError(f"no replica could start: {failure}")
            patience = _REPLACING_SECONDS if self._had_any else placing_seconds
            if not self._ready and time.monotonic() - hopeful_at > patience:
                raise PunaError(
                    f"no node has had room for a replica in {patience:g} s; "
                    f"it needs {self._deployment.need}"
                )

    def _note(self, member: Member, batch: AnswerBatch) -> None:
        if batch.number > member.latest.number:
            before, member.latest = member.footprint, batch
            if member.footprint != before:
                self._on_change()

    def _suspect(self, member: Member, error: WorkerDiedError) -> bool:
        """It gets no more requests unless it answers again. False if that is so already."""
        if is_news := self._ready.get(member.id) is member:
            log.error("%s", error)
            count_exit(self._name, was_planned=False)
            self._remove(member)
            self._greetings[member.id] = asyncio.create_task(self._greet(member.id))
        return is_news

    def _remove(self, member: Member) -> None:
        del self._ready[member.id]
        if not self._ready:
            self._has_any.clear()
        self._on_change()

    async def _greet(self, replica: str) -> None:
        while True:
            with suppress(LostError):
                *_, batch = [each async for each in self._deployment.ask(replica, Describe())]
                if not isinstance(description := batch.answers[0], AbsentError):
                    break
            await asyncio.sleep(_POLL_SECONDS)
        log.info("%s: a replica is ready on %s", self._name, description.node)
        self._ready[replica] = Member(id=replica, description=description, latest=batch)
        self._had_any = True
        self._has_any.set()
        self._on_change()
