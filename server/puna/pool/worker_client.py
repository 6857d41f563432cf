"""A model's worker, as the pool and the service see it."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from functools import partial

from puna.errors import PunaError
from puna.ipc.channel import as_puna_error
from puna.ipc.link import AnswerT, Inbox, Link, ReplicaLoad
from puna.messages.base import Call, Inference
from puna.messages.generate import (
    Adapter,
    KvDemand,
    TokenCounts,
)
from puna.messages.sizes import Footprint, Gpu
from puna.messages.worker import (
    Detokenize,
    Keep,
    KvGrant,
    LimitSnapshots,
    Load,
    Loaded,
    LoadModel,
    MeasureGpus,
    Retire,
)
from puna.metrics import count_token_use

log = logging.getLogger(__name__)

_SAVING_SECONDS = 30
_KEEP_POLL_SECONDS = 0.05
_GPU_TIMEOUT_FACTOR = 10  # What a GPU computes does not show as work of the process.


class WorkerClient:
    def __init__(
        self,
        child: Link,
        load: Load,
        grant: "Callable[[WorkerClient, KvDemand], Awaitable[KvGrant]]",
    ) -> None:
        """`child` has listed its devices, and has loaded nothing."""
        self.name = load.name
        self.load = load
        self.footprint = Footprint()
        self.active_requests = 0  # This counts the requests that are running or queued.
        self.granted_ram = 0  # It is set aside while the KV cache grows.
        self.has_finished_a_request = False
        self.was_stopped = False  # It was stopped on purpose, and did not crash.
        self.on_token_counts: Callable[[TokenCounts], None] = partial(count_token_use, load.name)
        self.child = child
        child.label = f"the worker of {load.name}"
        self._grant = grant
        self._outcome: Loaded | PunaError | None = None
        self._has_outcome = asyncio.Event()
        self._supervision = asyncio.create_task(self._supervise())

    @property
    def has_weights(self) -> bool:
        return isinstance(self.load, LoadModel)

    @property
    def has_slots(self) -> bool:
        return isinstance(self.load, LoadModel) and self.load.engine.runner.has_slots

    @property
    def is_loaded(self) -> bool:
        return isinstance(self._outcome, Loaded)

    @property
    def is_ready(self) -> bool:
        """A loaded model is not ready while its last replica is being replaced."""
        return self.is_loaded and bool(self.child.pid or self.child.replica_loads)

    @property
    def loaded(self) -> Loaded:
        assert isinstance(self._outcome, Loaded)
        return self._outcome

    @property
    def replica_loads(self) -> list[ReplicaLoad]:
        """The load on each replica. One machine counts as one replica, on a node with no name."""
        return self.child.replica_loads or [
            ReplicaLoad("", self.active_requests, self.footprint.cells)
        ]

    async def wait_until_loaded(self) -> None:
        await self._has_outcome.wait()
        if isinstance(self._outcome, PunaError):
            raise self._outcome

    def submit(
        self, request: Inference[AnswerT], on_complete: Callable[[], None]
    ) -> Inbox[AnswerT]:
        """`on_complete` is called when the worker is done, however much is still unread."""

        def complete() -> None:
            self.active_requests -= 1
            self.has_finished_a_request |= inbox.has_succeeded
            on_complete()

        inbox = self.child.open(request)
        inbox.on_complete = complete
        self.active_requests += 1
        return inbox

    async def call(self, request: Call[AnswerT]) -> AnswerT:
        return await self.child.call(request)

    async def detokenize(self, tokens: list[int]) -> str:
        return await self.call(Detokenize(tokens))

    async def keep(self, prompt: list[int], adapters: tuple[Adapter, ...], *, pin: str) -> None:
        """Wait until a warmed prompt is on disk."""
        while not await self.call(Keep(prompt, adapters, pin)):
            await asyncio.sleep(_KEEP_POLL_SECONDS)

    async def gpus(self) -> list[Gpu]:
        """Measure the GPUs that this worker has layers on."""
        names = tuple(share.name for share in self.footprint.gpus)
        return await self.call(MeasureGpus(names)) if names else []

    def limit_snapshots(self, headroom: int) -> None:
        self.child.tell(LimitSnapshots(headroom))

    def stop(self, reason: str) -> None:
        """Fail its requests at once. `child.life` ends once the worker has saved its prompts."""
        message = f"the worker of {self.name} was stopped: {reason}"
        if self.was_stopped:  # A kill would cut its saving short.
            return
        self.was_stopped = self.child.is_alive
        if self.has_weights and self.is_loaded and self.child.is_alive:
            self.child.retire(message, Retire(), _SAVING_SECONDS)
        else:
            self.child.stop(message)

    async def _supervise(self) -> None:
        try:
            events = self.child.open(self.load)
            while True:
                await self._handle(await events.next())
                self.child.timeout_factor = _GPU_TIMEOUT_FACTOR if self.footprint.gpus else 1
        except Exception as raised:
            error = as_puna_error(raised)
            # A worker that lived on would wait for ever for its next grant.
            if not self._outcome or self.child.is_alive:
                self.child.stop(str(error))
            self._outcome = self._outcome or error
            self._has_outcome.set()

    async def _handle(self, event: Loaded | TokenCounts | KvDemand | Footprint) -> None:
        match event:
            case Loaded():
                self._outcome, self.footprint = event, event.footprint
                self._has_outcome.set()
            case TokenCounts():
                self.on_token_counts(event)
            case KvDemand():
                self.child.timeout_factor = math.inf  # The worker is now waiting for the front.
                self.child.tell(await self._grant(self, event))
            case Footprint():
                if event.cells != self.footprint.cells:
                    log.info("%s: the KV cache now holds %d tokens", self.name, event.cells)
                self.footprint, self.granted_ram = event, 0
