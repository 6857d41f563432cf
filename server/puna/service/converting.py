"""Pulls a safetensors repo from the Hugging Face Hub, and stores it as a GGUF."""

import asyncio
import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import AsyncFileLock

from puna.errors import PunaError
from puna.service.creation import describe_weights
from puna.store.gguf_header import read_header
from puna.store.manifests import WEIGHTS, Layer, Recipe
from puna.store.models import Store
from puna.store.names import ModelName
from puna.types import Progress
from puna.worker.child import Child
from puna.worker.import_messages import HubImport, Imported

# In the model's config: the commit that was converted.
_REVISION_KEY = "puna_hub_revision_v1"


class HubConverter:
    def __init__(self, store: Store, home: Path) -> None:
        self._store = store
        self._folder = home / "pulls"

    async def convert(self, name: ModelName, report: Callable[[Progress], None]) -> None:
        key = hashlib.sha256(str(name).lower().encode()).hexdigest()[:16]
        self._folder.mkdir(parents=True, exist_ok=True)
        # A second pull of this name waits here, and then finds nothing left to do.
        async with AsyncFileLock(self._folder / f"{key}.lock", run_in_executor=False):
            await self._import(name, self._folder / key, report)

    async def _import(
        self, name: ModelName, work_dir: Path, report: Callable[[Progress], None]
    ) -> None:
        revision = await asyncio.to_thread(self._stored_revision, name)
        request = HubImport(f"{name.namespace}/{name.model}", name.tag, work_dir, revision)
        child = Child("puna.worker.import_main", f"the import of {name}")
        try:
            with child.open(request) as news:
                while isinstance(event := await news.next(), Progress):
                    report(event)
        finally:
            child.stop("the pull has ended")
            await asyncio.shield(child.life)
        if event.path:
            report(Progress("writing manifest"))
            await asyncio.to_thread(self._install, name, event, work_dir)

    def _stored_revision(self, name: ModelName) -> str | None:
        try:
            recipe = self._store.read(name).recipe
        except PunaError:
            return None
        is_whole = all(self._store.blobs.has(layer.digest) for layer in recipe.files)
        return recipe.config.get(_REVISION_KEY) if is_whole else None

    def _install(self, name: ModelName, imported: Imported, work_dir: Path) -> None:
        assert imported.path is not None
        config = describe_weights(read_header(imported.path)) | {_REVISION_KEY: imported.revision}
        digest = self._store.blobs.add_file(imported.path)
        layer = Layer(WEIGHTS, digest, imported.path.stat().st_size)
        self._store.write(name, Recipe([layer], config))
        shutil.rmtree(work_dir)
