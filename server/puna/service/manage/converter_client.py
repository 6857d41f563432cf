"""The front's side of a child that converts, quantises or joins weights."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from puna.ipc.child import Child
from puna.ipc.link import Inbox
from puna.messages.convert import HubCheckpoint, MadeWeights, MakeWeights, NextFiles, RawWeights
from puna.messages.progress import Progress
from puna.util.scratch import large_scratch_in, sweep_scratch


@dataclass(frozen=True, slots=True)
class Conversion:
    _child: Child
    _scratch: Path

    async def next_files(self, source: HubCheckpoint) -> NextFiles:
        return await self._child.call(source)

    def make(
        self, source: RawWeights, quantize: str = "", *, is_outline: bool = False
    ) -> Inbox[Progress | MadeWeights]:
        """The inbox receives any number of `Progress`, and then `MadeWeights`."""
        return self._child.open(MakeWeights(source, quantize, self._scratch, is_outline))


@asynccontextmanager
async def conversion_in(store_root: Path, label: str) -> AsyncIterator[Conversion]:
    """Leaving the block ends the child, and removes everything that it wrote."""
    await asyncio.to_thread(sweep_scratch, store_root)  # A killed server may have left scratch.
    async with large_scratch_in(store_root) as scratch:
        child = Child("puna.convert.main", label)
        try:
            yield Conversion(child, scratch)
        finally:
            child.stop("the conversion has ended")
            await asyncio.shield(child.life)
