"""Pins: texts that users asked to keep. Each is a record, from which its snapshots can be made."""

import asyncio
import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from puna.errors import PunaError
from puna.service.nodes import Nodes
from puna.service.origins import ModelOrigin, folded_name
from puna.service.warming import Role
from puna.snapshots.blocks import digest
from puna.snapshots.records import Records
from puna.snapshots.shelf import DiskStore

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Pin:
    origin: ModelOrigin  # of its model
    role: Role
    text: str
    pinned_at: float
    tokens: int
    labels: tuple[str, ...] = ()  # of its markers on the shelf, as of its last computation
    conditions: str = ""  # of that computation
    is_inherited: bool = False  # It is a twin's copy of an old pin, whose owner is not known.

    @property
    def id(self) -> str:
        return digest(ascii((folded_name(self.origin.name).parts, self.role, self.text)).encode())


class Pins:
    """The records are in the front's PUNA_HOME, and the snapshots in that of each node."""

    def __init__(self, home: Path, nodes: Nodes) -> None:
        self.by_id: dict[str, Pin] = {}
        self._records = Records(home / "pins" / "v1", Pin)
        self._nodes = nodes
        self._turn = asyncio.Lock()

    async def load(self) -> None:
        async with self._turn:
            self.by_id = await asyncio.to_thread(self._records.read)

    async def add(self, pin: Pin) -> None:
        async with self._turn:
            await self._write(pin)

    async def update(self, pin_id: str, change: Callable[[Pin], Pin]) -> bool:
        """False if the pin has been removed."""
        async with self._turn:
            if (pin := self.by_id.get(pin_id)) and (changed := change(pin)) != pin:
                await self._write(changed)
            return pin is not None

    async def remove(self, is_unwanted: Callable[[Pin], bool]) -> None:
        async with self._turn:
            for pin_id, pin in list(self.by_id.items()):
                if is_unwanted(pin):
                    await _on_disk("removed", partial(self._records.remove, pin))
                    del self.by_id[pin_id]
                    await self.release(pin.labels)

    async def clear(self) -> None:
        """Damaged records go too. The snapshots are for the caller to remove."""
        async with self._turn:
            await _on_disk("removed", self._records.clear)
            self.by_id = {}

    async def release(self, labels: Collection[str]) -> None:
        """Make ordinary snapshots of those that no pin needs any more."""
        if unused := set(labels).difference(*(pin.labels for pin in self.by_id.values())):
            await self._nodes.at_each_home(partial(_unpin, unused))

    async def _write(self, pin: Pin) -> None:
        pin_id = pin.id
        earlier = self.by_id.get(pin_id)
        await _on_disk("saved", partial(self._records.write, pin))
        self.by_id[pin_id] = pin
        await self.release(earlier.labels if earlier else ())


async def _on_disk(verb: str, work: Callable[[], None]) -> None:
    try:
        await asyncio.to_thread(work)
    except OSError as error:
        raise PunaError(f"a pin could not be {verb}: {error}") from None


def _unpin(labels: Collection[str], home: Path) -> None:
    DiskStore(home, log.warning).unpin(labels)
