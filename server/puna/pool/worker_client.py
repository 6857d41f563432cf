"""A model's worker, as the pool and the service see it."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from functools import partial

from puna.errors import PunaError
from puna.ipc.channel import as_puna_error
from puna.ipc.link import Inbox, Link, ReplicaLoad
from puna.messages.conversation import PromptText
from puna.messages.embed import Embed
from puna.messages.generate import (
    Adapter,
    Generation,
    Grammar,
    ImageLayout,
    KvDemand,
    Shift,
    SlotState,
    TokenCounts,
)
from puna.messages.sizes import Footprint, Gpu
from puna.messages.worker import (
    ClearCache,
    CountCells,
    Detokenize,
    EncodePieces,
    EncodePrompt,
    Keep,
    KvGrant,
    LayOutImages,
    LimitSnapshots,
    ListSlots,
    Load,
    Loaded,
    MeasureGpus,
    Retire,
    Tokenize,
)
from puna.metrics import count_token_use

log = logging.getLogger(__name__)

_SAVING_SECONDS = 30
_KEEP_POLL_SECONDS = 0.05
_GPU_PATIENCE = 10  # as what a GPU computes does not show as work of the process


class WorkerClient:
    def __init__(
        self, child: Link, load: Load, grant: "Callable[[WorkerClient, KvDemand], Awaitable[int]]"
    ) -> None:
        """`child` has listed its devices, and has loaded nothing."""
        self.name = load.name
        self.load = load
        self.footprint = Footprint()
        self.granted_cells = 0  # that the KV cache is moving to
        self.generating = 0  # requests that the engine has, running or queued
        self.has_finished_a_request = False  # a request, to its end
        self.is_stopped = False  # on purpose, while it was alive
        self.on_token_counts: Callable[[TokenCounts], None] = partial(count_token_use, load.name)
        self.child = child
        child.label = f"the worker of {load.name}"
        self._grant = grant
        self._outcome: Loaded | PunaError | None = None
        self._has_outcome = asyncio.Event()
        self._supervision = asyncio.create_task(self._supervise())

    @property
    def is_loaded(self) -> bool:
        return isinstance(self._outcome, Loaded)

    @property
    def is_ready(self) -> bool:
        """A loaded model is not while its last replica is being replaced."""
        return self.is_loaded and bool(self.child.pid or self.child.shares)

    @property
    def loaded(self) -> Loaded:
        assert isinstance(self._outcome, Loaded)
        return self._outcome

    @property
    def shares(self) -> list[ReplicaLoad]:
        """One for each replica. On one machine there is one, whose node has no name."""
        return self.child.shares or [ReplicaLoad("", self.generating, self.footprint.cells)]

    async def wait_until_loaded(self) -> None:
        await self._has_outcome.wait()
        if isinstance(self._outcome, PunaError):
            raise self._outcome

    def generate(self, request: Generation | Embed, on_complete: Callable[[], None]) -> Inbox:
        """`on_complete` is called when the engine is done, however much is still unread."""

        def complete() -> None:
            self.generating -= 1
            self.has_finished_a_request |= inbox.has_succeeded
            on_complete()

        inbox = self.child.open(request)
        inbox.on_complete = complete
        self.generating += 1
        return inbox

    async def shift(self, shift: Shift) -> None:
        """The answer to a `ContextFull`. The reply's events go on where they were coming."""
        await self.child.call(shift)

    async def compile(self, grammar: Grammar) -> None:
        """Have it ready for a `generate`. Raises BadRequestError if it cannot be enforced."""
        await self.child.call(grammar)

    async def encode_prompt(self, prompt: PromptText, context: list[int]) -> list[int]:
        tokens: list[int] = await self.child.call(EncodePrompt(prompt, context))
        return tokens

    async def encode_pieces(self, pieces: list[PromptText], context: list[int]) -> list[list[int]]:
        tokens: list[list[int]] = await self.child.call(EncodePieces(pieces, context))
        return tokens

    async def lay_out(self, files: list[bytes]) -> list[ImageLayout]:
        layouts: list[ImageLayout] = await self.child.call(LayOutImages(files))
        return layouts

    async def tokenize(self, request: Tokenize) -> tuple[list[int], list[bytes]]:
        tokens, pieces = await self.child.call(request)
        return tokens, pieces

    async def detokenize(self, tokens: list[int]) -> str:
        text: str = await self.child.call(Detokenize(tokens))
        return text

    async def slots(self) -> list[SlotState]:
        states: list[SlotState] = await self.child.call(ListSlots())
        return states

    async def used_cells(self) -> int:
        cells: int = await self.child.call(CountCells())
        return cells

    async def keep(self, prompt: list[int], adapters: tuple[Adapter, ...], *, pin: str) -> None:
        """Wait until a lasting prompt is on disk."""
        while not await self.child.call(Keep(prompt, adapters, pin)):
            await asyncio.sleep(_KEEP_POLL_SECONDS)

    async def clear_cache(self, *, for_good: bool) -> None:
        await self.child.call(ClearCache(for_good))

    async def gpus(self) -> list[Gpu]:
        """Those that it has layers on, with their memory as of now."""
        names = tuple(share.name for share in self.footprint.gpus)
        return await self.child.call(MeasureGpus(names)) if names else []

    def limit_snapshots(self, headroom: int) -> None:
        self.child.tell(LimitSnapshots(headroom))

    def stop(self, reason: str) -> None:
        """Its requests fail at once. `child.life` ends once it has saved its prompts."""
        message = f"the worker of {self.name} was stopped: {reason}"
        if self.is_stopped:  # a kill would cut its saving short
            return
        self.is_stopped = self.child.is_alive
        if self.load.engine and self.is_loaded and self.child.is_alive:
            self.child.retire(message, Retire(), _SAVING_SECONDS)
        else:
            self.child.stop(message)

    async def _supervise(self) -> None:
        try:
            news = self.child.open(self.load)
            self._outcome = loaded = await news.next()
            self.footprint = loaded.footprint
            self._has_outcome.set()
            while True:
                self.child.patience = _GPU_PATIENCE if self.footprint.gpus else 1
                await self._heed(await news.next())
        except Exception as error:
            fault = as_puna_error(error)
            if not self._outcome or self.child.is_alive:  # it would wait for its grant for ever
                self.child.stop(str(fault))
            self._outcome = self._outcome or fault
            self._has_outcome.set()

    async def _heed(self, message: TokenCounts | KvDemand | Footprint) -> None:
        match message:
            case TokenCounts():
                self.on_token_counts(message)
            case KvDemand():
                self.child.patience = math.inf  # it is the one that waits
                self.granted_cells = await self._grant(self, message)
                self.child.tell(KvGrant(self.granted_cells))
            case Footprint():
                if message.cells != self.footprint.cells:
                    log.info("%s: the KV cache now holds %d tokens", self.name, message.cells)
                self.footprint, self.granted_cells = message, 0
