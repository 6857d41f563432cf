"""Pushes a stored model to the registry that its name points to."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from puna.config import Settings
from puna.errors import BadRequestError
from puna.service.reporting import reports_of
from puna.store.blobs import Blobs
from puna.store.manifest_lists import choose_variant, is_whole, parse_list, variants_of
from puna.store.manifests import MANIFEST_TYPE, Layer
from puna.store.models import Store
from puna.store.names import ModelName
from puna.store.registry.client import RegistryClient, Report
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
    stored = await asyncio.to_thread(store.read_manifest, name)
    data, layers, warning = await asyncio.to_thread(_to_send, stored, store.blobs)

    async def job(report: Report) -> None:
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

    async with aclosing(reports_of(job)) as lines:
        async for line in lines:
            yield line


def _to_send(data: bytes, blobs: Blobs) -> tuple[bytes, list[Layer], str]:
    """The manifest, its blobs, and a warning if that is not all that the name stands for."""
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
