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

if TYPE_CHECKING:  # Importing it needs Ray.
    from puna.cluster.deployment import Deployment

log = logging.getLogger(__name__)

_POLL_SECONDS = 1
_REPLACING_SECONDS = 60  # Once every replica is lost, requests wait this long for a new one.


@dataclass(eq=False, kw_only=True)
class Member(Candidate):
    """A replica, as the front knows it."""

    id: str
    info: ReplicaInfo
    latest: AnswerBatch
    warmed: set[int] = field(default_factory=set)  # These are hashes of the prompts that it warmed.

    @property
    def footprint(self) -> Footprint:
        return self.latest.footprint

    @property
    def node(self) -> str:
        return self.info.node


class Members:
    def __init__(self, name: str, deployment: "Deployment", on_change: Callable[[], None]) -> None:
        self.on_crash: Callable[[str], None] = lambda _: None
        self._name = name
        self._deployment = deployment
        self._on_change = on_change
        self._ready: dict[str, Member] = {}
        self._handshakes: dict[
            str, asyncio.Task[None]
        ] = {}  # Each replica that Serve lists has one.
        self._has_any = asyncio.Event()
        self._had_any = False

    @property
    def ready(self) -> list[Member]:
        return list(self._ready.values())

    async def some(self) -> list[Member]:
        """Wait until a replica is ready, and return all that are."""
        while not self._ready:
            await self._has_any.wait()
        return self.ready

    def update(self, listed: set[str]) -> None:
        for replica in listed - self._handshakes.keys():
            self._handshakes[replica] = asyncio.create_task(self._handshake(replica))
        for replica in self._handshakes.keys() - listed:
            self._handshakes.pop(replica).cancel()
            if member := self._ready.get(replica):
                log.info("%s: Ray Serve has removed the replica on %s", self._name, member.node)
                self._remove(member)

    def close(self) -> None:
        while self._handshakes:
            self._handshakes.popitem()[1].cancel()

    async def ask(self, member: Member, request: object) -> AsyncGenerator[AnswerBatch]:
        """Yield the answers, errors included. Only a death is raised, as a WorkerDiedError."""
        try:
            async with aclosing(self._deployment.ask(member.id, request)) as batches:
                async for batch in batches:
                    self._track_footprint(member, batch)
                    if batch.answers and isinstance(death := batch.answers[-1], WorkerDiedError):
                        yield replace(batch, answers=batch.answers[:-1], is_last=False)
                        raise death
                    yield batch
        except (AbsentError, LostError) as error:
            lost = type(error)(f"the replica of {self._name} on {member.node} was lost: {error}")
            self._mark_unhealthy(member, lost)
            raise lost from None
        except WorkerDiedError as error:
            if self._mark_unhealthy(member, error):
                self.on_crash(str(error))
            raise

    async def supervise(self, min_replicas: int, placing_seconds: float) -> None:
        """Run until there is no replica and no hope of one, and then raise the reason."""
        hopeful_at, errors = time.monotonic(), []
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            reports = await self._deployment.take_reports()
            for report in filter(None, reports):
                if isinstance(report, TokenCounts):
                    count_token_use(self._name, report)
                else:
                    log.warning("%s: a replica failed to load %s", self._name, report)
                    errors.append(report)
            if reports or self._ready:
                hopeful_at = time.monotonic()
            if self._ready:
                errors.clear()
            elif len(errors) >= min_replicas:
                raise errors[-1]
            elif failure := await self._deployment.failure():
                raise errors[-1] if errors else PunaError(f"no replica could start: {failure}")
            timeout = _REPLACING_SECONDS if self._had_any else placing_seconds
            if not self._ready and time.monotonic() - hopeful_at > timeout:
                raise PunaError(
                    f"no node has had room for a replica in {timeout:g} s; "
                    f"it needs {self._deployment.need}"
                )

    def _track_footprint(self, member: Member, batch: AnswerBatch) -> None:
        if batch.number > member.latest.number:
            before, member.latest = member.footprint, batch
            if member.footprint != before:
                self._on_change()

    def _mark_unhealthy(self, member: Member, error: WorkerDiedError) -> bool:
        """Send it no more requests until it answers again. Return False if it was out already."""
        if was_ready := self._ready.get(member.id) is member:
            log.error("%s", error)
            count_exit(self._name, was_planned=False)
            self._remove(member)
            self._handshakes[member.id] = asyncio.create_task(self._handshake(member.id))
        return was_ready

    def _remove(self, member: Member) -> None:
        del self._ready[member.id]
        if not self._ready:
            self._has_any.clear()
        self._on_change()

    async def _handshake(self, replica: str) -> None:
        while True:
            with suppress(LostError):
                *_, batch = [each async for each in self._deployment.ask(replica, Describe())]
                if not isinstance(info := batch.answers[0], AbsentError):
                    break
            await asyncio.sleep(_POLL_SECONDS)
        log.info("%s: a replica is ready on %s", self._name, info.node)
        self._ready[replica] = Member(id=replica, info=info, latest=batch)
        self._had_any = True
        self._has_any.set()
        self._on_change()
