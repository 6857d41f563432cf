"""Pushes a stored model to the registry that its name points to."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from puna.config import Settings
from puna.errors import BadRequestError
from puna.service.reporting import reports_of
from puna.store.manifests import Manifest
from puna.store.models import Store
from puna.store.names import ModelName
from puna.store.registry.client import Client, Report
from puna.store.registry.hub import is_on_hub
from puna.store.registry.repository import Repository, registry_origin
from puna.store.registry.upload import Upload
from puna.types import Progress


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
    data = await asyncio.to_thread(store.read_manifest, name)
    manifest = Manifest.parse(data)

    async def job(report: Report) -> None:
        report(Progress("retrieving manifest"))
        async with aclosing(Client(origin, settings, report)) as client:
            repository = Repository(client, name)
            for layer in (*manifest.layers, manifest.config):
                await Upload(repository, layer, store.blobs.path(layer.digest)).run()
            report(Progress("pushing manifest"))
            await repository.put_manifest(data)
        report(Progress("success"))

    async with aclosing(reports_of(job)) as lines:
        async for line in lines:
            yield line
