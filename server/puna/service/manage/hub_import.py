"""Pulls a safetensors repo from the Hugging Face Hub, and stores it as a GGUF."""

import asyncio
import hashlib
import shutil
from pathlib import Path

from filelock import AsyncFileLock

from puna.config import Settings
from puna.errors import PunaError, UpstreamError
from puna.gguf.header import read_header
from puna.messages.convert import HubCheckpoint, MadeWeights, NextFiles
from puna.messages.progress import Progress
from puna.registry.client import RegistryClient
from puna.registry.download import RemoteFile, download, missing_bytes
from puna.registry.hub import Listing
from puna.registry.outlines import outline_safetensors
from puna.service.manage.converter_client import Conversion, conversion_in
from puna.store.manifests import WEIGHTS, Layer, Recipe, describe_weights
from puna.store.names import ModelName
from puna.store.store import Store
from puna.util.disk import require_free_space, share_a_disk, writing_in

# This key in a model's config holds the commit that was converted.
_REVISION_KEY = "puna_hub_revision_v1"


class HubImporter:
    def __init__(self, store: Store, settings: Settings, *, only_outlines: bool) -> None:
        self._only_outlines = only_outlines
        self._store = store
        self._store_root = settings.models
        self._folder = settings.home / "pulls"

    async def pull(self, client: RegistryClient, listing: Listing) -> None:
        """After a failure, the next pull of this name carries on."""
        work_dir = self._folder / _path_key(str(listing.name).lower())
        lock = AsyncFileLock(work_dir.with_suffix(".lock"), run_in_executor=False)
        with writing_in(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            await lock.acquire()  # A second pull waits here, and then finds nothing left to do.
        try:
            if await asyncio.to_thread(self._stored_revision, listing.name) != listing.revision:
                await self._import(client, listing, work_dir)
            await asyncio.to_thread(shutil.rmtree, work_dir, ignore_errors=True)
        finally:
            await lock.release()

    async def _import(self, client: RegistryClient, listing: Listing, work_dir: Path) -> None:
        name = listing.name
        repo = f"{name.namespace}/{name.model}"
        # Each revision has its own folder, so that the files of two are never mixed.
        folder = work_dir / f"checkpoint-{_path_key(f'{repo}@{listing.revision}')}"
        await asyncio.to_thread(_make_sole_folder, folder)
        source = HubCheckpoint(repo, name.tag, frozenset(listing.files), folder)
        async with conversion_in(self._store_root, f"the import of {name}") as conversion:
            await self._download(client, listing, source, conversion)
            with conversion.make(source, is_outline=self._only_outlines) as events:
                while isinstance(event := await events.next(), Progress):
                    client.report(event)
            client.report(Progress("writing manifest"))
            await asyncio.to_thread(self._install, listing, event)

    async def _download(
        self,
        client: RegistryClient,
        listing: Listing,
        source: HubCheckpoint,
        conversion: Conversion,
    ) -> None:
        step = NextFiles([])
        while not step.are_weights:
            step = await conversion.next_files(source)
            files = [await listing.locate(client, name, source.folder) for name in step.names]
            fetch = outline_safetensors if step.are_weights and self._only_outlines else download
            if step.are_weights and not self._only_outlines:
                await asyncio.to_thread(self._require_room, source, step, files)
            for name, file in zip(step.names, files, strict=True):
                try:
                    await fetch(client, file)
                except UpstreamError as error:
                    raise UpstreamError(f"{name} of {source.repo}: {error}") from None

    def _require_room(
        self, source: HubCheckpoint, step: NextFiles, files: list[RemoteFile]
    ) -> None:
        to_download = missing_bytes(files)
        to_write = step.result_bytes + (sum(file.size for file in files) if step.needs_copy else 0)
        if share_a_disk(source.folder, self._store_root):
            job = f"downloading and converting {source.repo}"
            require_free_space(self._folder, to_download + to_write, job)
        else:
            require_free_space(self._folder, to_download, f"downloading {source.repo}")
            require_free_space(self._store_root, to_write, f"converting {source.repo}")

    def _stored_revision(self, name: ModelName) -> str | None:
        try:
            recipe = self._store.read(name).recipe
        except PunaError:
            return None
        is_whole = all(self._store.blobs.has(layer.digest) for layer in recipe.files)
        return recipe.config.get(_REVISION_KEY) if is_whole else None

    def _install(self, listing: Listing, made: MadeWeights) -> None:
        config = describe_weights(read_header(made.path)) | {_REVISION_KEY: listing.revision}
        self._store.adopt(made.path, made.digest)
        self._store.write(listing.name, Recipe([Layer(WEIGHTS, made.digest, made.size)], config))


def _path_key(text: str) -> str:
    """A revision is the server's text, so it is hashed before it becomes part of a path."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def _make_sole_folder(folder: Path) -> None:
    """Make the folder, and remove everything else in its parent."""
    with writing_in(folder.parent):
        folder.mkdir(parents=True, exist_ok=True)
        for other in set(folder.parent.iterdir()) - {folder}:
            if other.is_dir():
                shutil.rmtree(other)
            else:
                other.unlink()
