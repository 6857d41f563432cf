"""The front's side of a child that converts, quantises or joins weights."""

import asyncio
import errno
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from puna.disk.scratch import large_scratch_in
from puna.store.blobs import Blobs
from puna.worker.child import Child
from puna.worker.create_messages import Checkpoint, GgufParts, MadeWeights, MakeWeights
from puna.worker.link import Inbox


@asynccontextmanager
async def converting(
    source: Checkpoint | GgufParts, quantize: str, store_root: Path, label: str
) -> AsyncIterator[Inbox]:
    """Gives `Progress`, then `MadeWeights`. Leaving ends the child and removes all it wrote."""
    async with large_scratch_in(store_root) as scratch:
        child = Child("puna.worker.create_main", label)
        try:
            with child.open(MakeWeights(source, quantize, scratch)) as news:
                yield news
        finally:
            child.stop("the conversion has ended")
            await asyncio.shield(child.life)


def move_into_store(made: MadeWeights, blobs: Blobs) -> None:
    blob = blobs.path(made.digest)
    blob.parent.mkdir(exist_ok=True)
    try:
        made.path.replace(blob)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        blobs.add_file(made.path)  # the blobs folder is a link to another disk
