"""The front's side of a child that converts, quantises or joins weights."""

import asyncio
import errno
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from puna.store.blobs import Blobs
from puna.worker.child import Child
from puna.worker.create_messages import Checkpoint, GgufParts, MadeWeights, MakeWeights
from puna.worker.link import Inbox
from puna.worker.scratch import name_scratch, remove_scratch


@asynccontextmanager
async def converting(
    source: Checkpoint | GgufParts, quantize: str, store_root: Path, label: str
) -> AsyncIterator[Inbox]:
    """Gives `Progress`, then `MadeWeights`. Leaving ends the child and removes all it wrote."""
    scratch = name_scratch(store_root)
    child = Child("puna.worker.create_main", label)

    async def clean_up() -> None:
        await child.life
        await asyncio.to_thread(remove_scratch, scratch)

    try:
        with child.open(MakeWeights(source, quantize, scratch)) as news:
            yield news
    finally:
        child.stop("the conversion has ended")
        await asyncio.shield(clean_up())


def move_into_store(made: MadeWeights, blobs: Blobs) -> None:
    blob = blobs.path(made.digest)
    blob.parent.mkdir(exist_ok=True)
    try:
        made.path.replace(blob)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        blobs.add_file(made.path)  # the blobs folder is a link to another disk
