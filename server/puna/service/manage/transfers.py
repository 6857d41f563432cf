"""Pulls and pushes models, on a thread beside the server, and reports their progress."""

import asyncio
import ctypes
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from functools import partial
from http import HTTPStatus

import httpx

from puna.config import OLLAMA_VERSION, Settings
from puna.errors import BadRequestError, ModelFileError, NotFoundError, PunaError, UpstreamError
from puna.gguf.splits import as_one, read_stored_parts
from puna.messages.progress import Progress, ProgressCallback
from puna.registry.client import RegistryClient, Repository, registry_origin
from puna.registry.download import download_blobs
from puna.registry.hub import Listing, hub_origin, hub_token, is_on_hub
from puna.registry.outlines import outline_blobs
from puna.registry.retries import RefusalError, UnreachableError, host_of, quoted
from puna.registry.upload import Upload
from puna.service.manage.hub_import import HubImporter
from puna.store.blobs import Blobs
from puna.store.manifest_lists import (
    ManifestVariant,
    choose_variant,
    is_whole,
    parse_list,
    variants_of,
)
from puna.store.manifests import (
    MANIFEST_TYPE,
    UNREADABLE,
    WEIGHTS,
    WEIGHTS_PATH,
    Layer,
    Recipe,
    describe_weights,
    read_recipe,
)
from puna.store.names import ModelName
from puna.store.store import Store

_SECONDS_BETWEEN_LINES = 0.06
_MAX_ATTEMPTS = 3  # A pull starts over if another process deletes one of its blobs.


class _UnreadProgress:
    """Progress that the client has yet to read. A line replaces an earlier one for its step."""

    def __init__(self) -> None:
        self._lines: list[Progress] = []
        self._lock = threading.Lock()

    def add(self, line: Progress) -> None:
        with self._lock:
            last = self._lines[-1] if self._lines else None
            if last and (last.status, last.digest) == (line.status, line.digest):
                self._lines.pop()
            self._lines.append(line)

    def take(self) -> list[Progress]:
        with self._lock:
            lines, self._lines = self._lines, []
        return lines


async def _run_on_thread(
    job: Callable[[ProgressCallback], Coroutine[None, None, None]],
) -> AsyncGenerator[Progress]:
    """Yield the job's progress. It never waits for the reader, and closing this cancels it.

    The job has a thread and a plain asyncio loop. The server's uvloop would buffer 8 MB for each
    fast download, and would keep replies waiting behind them.
    """
    unread, loop = _UnreadProgress(), asyncio.SelectorEventLoop()
    running = loop.create_task(job(unread.add))

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(asyncio.wait([running]))
            if not running.cancelled():
                running.result()

    thread = ThreadPoolExecutor(1, "transfer")
    ended = asyncio.wrap_future(thread.submit(run))
    thread.shutdown(wait=False)
    try:
        has_ended = False
        while not has_ended:
            await asyncio.wait([ended], timeout=_SECONDS_BETWEEN_LINES)
            has_ended = ended.done()
            for line in unread.take():
                yield line
        ended.result()
    finally:
        with suppress(RuntimeError):  # The job has ended, and its loop is closed.
            loop.call_soon_threadsafe(running.cancel)
        await asyncio.gather(ended, return_exceptions=True)
        _release_buffers()


def _release_buffers() -> None:
    """glibc keeps what a thread has freed, which after a transfer is many megabytes."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class Puller:
    def __init__(self, store: Store, settings: Settings, *, only_outlines: bool = False) -> None:
        """With `only_outlines`, weights are left as holes, so `store` must be a scratch one."""
        self._store = store
        self._settings = settings
        self._download = outline_blobs if only_outlines else download_blobs
        self._importer = HubImporter(store, settings, only_outlines=only_outlines)

    async def pull(self, text: str, *, insecure: bool = False) -> AsyncGenerator[Progress]:
        """Closing the generator stops the pull. What it has downloaded is kept for the next."""
        name = await asyncio.to_thread(self._spelt_as_stored, ModelName.parse(text))
        if is_on_hub(name):
            origin, fetch = hub_origin(self._settings), self._from_hub
        else:
            origin, fetch = registry_origin(text, insecure=insecure), self._from_registry

        async def job(report: ProgressCallback) -> None:
            report(Progress("pulling manifest"))
            async with aclosing(RegistryClient(origin, self._settings, report)) as client:
                await fetch(client, name)
            report(Progress("success"))

        async with aclosing(_run_on_thread(job)) as lines:
            async for line in lines:
                yield line

    def _spelt_as_stored(self, name: ModelName) -> ModelName:
        with suppress(PunaError):
            return self._store.read(name).name
        return name

    async def _from_registry(self, client: RegistryClient, name: ModelName) -> None:
        repository = Repository(client, name)
        try:
            variant, data = await repository.get_manifest()
        except RefusalError as error:
            if error.code == HTTPStatus.PRECONDITION_FAILED:
                raise RefusalError(
                    f"pull model manifest: {name} is not offered to Ollama {OLLAMA_VERSION} on "
                    "this system, which is what Puna stands in for. Upgrade Puna, or pull another "
                    "tag, or a GGUF of the model as hf.co/USER/REPO. A newer Ollama can also pull "
                    f"it into the same store. The cause: {error}",
                    error.code,
                ) from None
            if error.code != HTTPStatus.NOT_FOUND:
                raise RefusalError(f"pull model manifest: {error}", error.code) from None
            raise NotFoundError(  # Clients look for Ollama's wording.
                f"pull model manifest: file does not exist: model '{name}' not found "
                f"on {host_of(client.origin)}"
            ) from None
        await self._pull_manifest(repository, name, variant, data)

    async def _from_hub(self, client: RegistryClient, name: ModelName) -> None:
        """The Hub's registry routes are tried first, as they serve the model that Ollama gets."""
        token = await asyncio.to_thread(hub_token, self._settings)
        client.use_token(token)
        repository = Repository(client, name)
        try:
            variant, data = await repository.get_manifest()
        except UnreachableError:
            raise
        except UpstreamError as error:
            client.use_token(token)  # An authentication challenge may have replaced it.
            await self._from_hub_files(client, name, error)
        else:
            await self._pull_manifest(repository, name, variant, data)

    async def _from_hub_files(
        self, client: RegistryClient, name: ModelName, cause: UpstreamError
    ) -> None:
        listing = await Listing.fetch(client, name)
        if not (files := listing.choose()):
            await self._importer.pull(client, listing)
            return
        if not isinstance(cause, RefusalError):
            raise cause  # A transient error is no reason to store a different model.
        entries = [(kind, file) for kind, names in files.items() for file in names]
        sources = dict([await listing.locate_layer(client, *entry) for entry in entries])
        client.warn(
            f"no manifest for {name}, as {cause}; taking {quoted(files[WEIGHTS][0])} "
            "with the template that is in it"
        )
        await self._install(client, name, sources, partial(self._write_files, name, list(sources)))

    async def _pull_manifest(
        self, repository: Repository, name: ModelName, variant: ManifestVariant, data: bytes
    ) -> None:
        manifest = variant.manifest
        kinds = {layer.media_type for layer in manifest.layers}
        if WEIGHTS not in kinds or WEIGHTS_PATH in kinds:
            raise ModelFileError(
                f"cannot pull {name}: it has no GGUF weights, as is so of Ollama's cloud, MLX and "
                "image models. Pull another of its tags"
            )
        layers = (*manifest.layers, manifest.config)
        sources = {layer: repository.blob_url(layer) for layer in layers}
        write = partial(self._write_manifest, name, variant, data)
        await self._install(repository.client, name, sources, write)

    async def _install(
        self,
        client: RegistryClient,
        name: ModelName,
        sources: Mapping[Layer, httpx.URL],
        write: Callable[[], None],
    ) -> None:
        """Claims protect blobs from our own deletes. If Ollama removes one, it is fetched again."""
        unclaimed = {layer.digest for layer in sources}

        def claim() -> None:
            unclaimed.difference_update([each for each in unclaimed if self._store.claim(each)])

        try:
            for _ in range(_MAX_ATTEMPTS):
                await asyncio.to_thread(claim)
                await self._download(client, sources, self._store.blobs)
                client.report(Progress("verifying sha256 digest"))
                client.report(Progress("writing manifest"))
                with suppress(NotFoundError, FileNotFoundError):
                    await asyncio.to_thread(claim)
                    await asyncio.to_thread(write)
                    return
                client.warn(f"a blob of {name} was deleted during the pull; fetching it again")
        except ModelFileError as error:
            raise ModelFileError(f"cannot pull {name}: {error}") from None
        raise PunaError(f"cannot pull {name}: something keeps deleting its blobs from the store")

    def _write_manifest(self, name: ModelName, variant: ManifestVariant, data: bytes) -> None:
        try:  # The new model must be readable before it replaces one that works.
            read_recipe(variant.manifest, self._store.blobs)
        except FileNotFoundError:
            raise
        except UNREADABLE as error:
            raise ModelFileError(
                f"its config, parameters or messages cannot be read ({quoted(repr(error))})"
            ) from None
        if variant.data and not self._store.takes_lists():
            data = variant.data
        elif variant.data and variant.data != data:
            self._store.blobs.add(variant.data)
        self._store.write_manifest(name, data)

    def _write_files(self, name: ModelName, layers: list[Layer]) -> None:
        parts = [
            self._store.blobs.path(each.digest) for each in layers if each.media_type == WEIGHTS
        ]
        try:
            header = as_one(read_stored_parts(parts))
        except ModelFileError as error:
            raise ModelFileError(f"its file {error}") from None
        self._store.write(name, Recipe(layers, describe_weights(header)))


async def push_model(
    store: Store, settings: Settings, text: str, *, insecure: bool = False
) -> AsyncGenerator[Progress]:
    """The manifest goes last, so a push that stops leaves the registry's model as it was."""
    name = (await asyncio.to_thread(store.read, ModelName.parse(text))).name
    if is_on_hub(name):
        raise BadRequestError(
            f"cannot push {name}: Hugging Face takes no pushes; copy it to a name in a registry"
        )
    origin = registry_origin(text, insecure=insecure)
    stored = await asyncio.to_thread(store.read_manifest, name)
    data, layers, warning = await asyncio.to_thread(_to_send, stored, store.blobs)

    async def job(report: ProgressCallback) -> None:
        report(Progress("retrieving manifest"))
        async with aclosing(RegistryClient(origin, settings, report)) as client:
            repository = Repository(client, name)
            if warning:
                client.warn(f"{name} {warning}")
            for layer in layers:
                await Upload(repository, layer, store.blobs.path(layer.digest)).run()
            report(Progress("pushing manifest"))
            await repository.put_manifest(data)
        report(Progress("success"))

    async with aclosing(_run_on_thread(job)) as lines:
        async for line in lines:
            yield line


def _to_send(data: bytes, blobs: Blobs) -> tuple[bytes, list[Layer], str]:
    """Return the manifest, its blobs, and a warning if some variants cannot be pushed."""
    variants, listed = variants_of(data, blobs), parse_list(data)
    if listed and all(is_whole(each, blobs) for each in variants):
        layers = [layer for each in variants for layer in each.manifest.layers]
        layers += [each.manifest.config for each in variants]
        layers += [
            Layer(MANIFEST_TYPE, each.digest, blobs.path(each.digest).stat().st_size)
            for each in listed
            if not each.data
        ]
        return data, list({layer.digest: layer for layer in layers}.values()), ""
    variant = choose_variant(variants, blobs)
    manifest = variant.manifest.runnable
    is_stand_in = manifest != variant.manifest
    data = manifest.serialize() if is_stand_in else variant.data or data
    warning = f"has variants that are not in the store, so only that for {variant.runner} is pushed"
    return data, [*manifest.layers, manifest.config], warning if listed else ""
