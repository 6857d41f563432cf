"""Translates GGUFs in Ollama's own layout for llama.cpp, on demand, and keeps the results.

Each source has the folder `v2/<hash of its path>`, with names made from a hash of its identity:

source                               a link, which dangles if the source goes
<hash>-00001-of-00002.gguf           the new keys, and the tensors whose bytes change
<hash>-00002-of-00002.gguf           a link to the source, whose other tensors are used in place
<hash>-00001-of-00002.v<N>.mmproj    its vision tensors, if it has any
<hash>.gguf                          the only other file, if the source is itself a projector

llama.cpp finds the parts of a split GGUF by their names, so split blobs get a folder of links here.
"""

import asyncio
import contextlib
import hashlib
import logging
import os
import re
import shutil
import time
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from filelock import FileLock

from puna.errors import PunaError
from puna.gguf.splits import first_part_of, is_complete, parts_of
from puna.ipc.child import Child
from puna.messages.convert import Translate
from puna.util.disk import remove_abandoned_files, writing_in
from puna.util.scratch import large_scratch_in

log = logging.getLogger(__name__)

_LINK = "source"


class Translator:
    def __init__(self, folder: Path) -> None:
        self._folder, self._old_folder = folder / "v2", folder / "v1"
        self._running: dict[Path, asyncio.Task[None]] = {}
        self._lock = asyncio.Lock()  # Two translations at once would spoil the check of free disk.

    def place_for(self, source: Path, identity: str) -> Path:
        return self._folder / _hash(os.fsencode(source)) / f"{_hash(identity.encode())}.gguf"

    def place_for_weights(self, source: Path, identity: str) -> Path:
        return first_part_of(self.place_for(source, identity), 2)

    def place_for_parts(self, blobs: Sequence[Path]) -> Path:
        # A cluster's nodes remove their copies by name, so no two models may share one.
        name = _hash(b"\0".join(map(os.fsencode, blobs)))
        return first_part_of(self._folder / name / name, len(blobs))

    async def link_parts(self, blobs: Sequence[Path], first: Path) -> None:
        def link() -> None:
            with writing_in(first.parent):
                self._make_room(blobs[0], first.parent)
                # The first part is linked last, as it shows that the others are there.
                for path, blob in reversed(list(zip(parts_of(first), blobs, strict=True))):
                    with contextlib.suppress(FileExistsError):
                        path.symlink_to(blob.absolute())

        if not first.exists():
            await asyncio.to_thread(link)

    async def ensure(self, name: str, source: Path, destination: Path) -> None:
        """Requests share one translation. It goes on if they leave, as they would ask again."""
        if is_complete(destination):
            return
        task = self._running.get(destination)
        if not task:
            task = asyncio.create_task(self._translate(name, source, destination))
            self._running[destination] = task
            task.add_done_callback(lambda _: self._forget(destination))
        await asyncio.wait([task])
        if task.cancelled():
            raise PunaError(f"the translation of {name} was stopped: the server is shutting down")
        task.result()

    def tidy(self) -> None:
        """Remove translations whose source is gone, and partial files. Blocks on the disk."""
        for folder in self._folder.glob("*"):
            # A source that cannot be reached may come back, and must not stop other translations.
            with contextlib.suppress(OSError):
                remove_abandoned_files(folder)
                link = folder / _LINK
                if link.is_symlink() and not link.exists():
                    log.info("removing the translation of %s, which is gone", link.readlink())
                    shutil.rmtree(folder, ignore_errors=True)

    def remove_old_copies(self) -> None:
        """Earlier versions kept whole copies. One that shares the folder can make them again."""
        for folder in self._old_folder.glob("*"):
            # filelock's Timeout is an OSError, and means that such a version is writing there.
            with contextlib.suppress(OSError):
                if re.fullmatch("[0-9a-f]{32}", folder.name) and not folder.is_symlink():
                    with FileLock(folder / "lock", timeout=0):
                        log.info("removing %s, which is no longer needed", folder)
                        shutil.rmtree(folder)
        with contextlib.suppress(OSError):
            self._old_folder.rmdir()

    async def close(self) -> None:
        tasks = list(self._running.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _forget(self, destination: Path) -> None:
        task = self._running.pop(destination)
        if not task.cancelled():
            task.exception()  # If every request has left, asyncio would log it as never retrieved.

    async def _translate(self, name: str, source: Path, destination: Path) -> None:
        async with self._lock:
            log.info("translating %s from Ollama's layout, once, into %s", name, destination)
            started = time.monotonic()
            try:
                await asyncio.to_thread(self._make_room, source, destination.parent)
                await _run_child(name, source, destination)
            except (PunaError, OSError) as error:
                raise _failure(name, error) from None
            log.info("translated %s in %.1f s", name, time.monotonic() - started)

    def _make_room(self, source: Path, folder: Path) -> None:
        self.tidy()
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            (folder / _LINK).symlink_to(source.absolute())


@contextlib.asynccontextmanager
async def temporary_translation(
    name: str, source: Path, store_root: Path, suffix: str = "-00001-of-00002.gguf"
) -> AsyncIterator[Path]:
    """Make a translation to create a model from, and remove it when the block ends."""
    async with large_scratch_in(store_root) as scratch:
        destination = scratch / f"translation{suffix}"
        try:
            await _run_child(name, source, destination)
        except PunaError as error:
            raise _failure(name, error) from None
        yield destination


def _failure(name: str, error: PunaError | OSError) -> PunaError:
    message = f"{name} could not be translated from Ollama's layout: {error}"
    log.warning("%s", message)
    return type(error)(message) if isinstance(error, PunaError) else PunaError(message)


async def _run_child(name: str, source: Path, destination: Path) -> None:
    child = Child("puna.convert.translate_main", f"the translation of {name}")
    try:
        await child.call(Translate(source, destination))
    finally:
        child.stop("the translation has ended")
        await asyncio.shield(child.life)


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
