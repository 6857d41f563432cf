"""One model's place in a registry, and its manifests."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from http import HTTPStatus

import httpx

from puna.disk.digests import digest_of
from puna.errors import BadRequestError
from puna.store.manifest_lists import ManifestVariant, parse_list
from puna.store.manifests import LIST_TYPE, MANIFEST_TYPE, UNREADABLE, Layer, Manifest
from puna.store.names import DEFAULT_HOST, ModelName
from puna.store.registry.client import HttpCall, RegistryClient, parse_url
from puna.store.registry.faults import RefusalError, host_of, quoted


def registry_origin(text: str, *, insecure: bool) -> httpx.URL:
    """Where the registry of the model named `text` is."""
    host = ModelName.parse(text).host
    is_plain = insecure and host.lower() != DEFAULT_HOST and not text.startswith("https://")
    if not (origin := parse_url(f"{'http' if is_plain else 'https'}://{host}")):
        raise BadRequestError(f"invalid model name {text[:100]!r}: its host is not host[:port]")
    return origin


class Repository:
    def __init__(self, client: RegistryClient, name: ModelName) -> None:
        self.client = client
        self._tag = name.tag
        self._root = f"{str(client.origin).rstrip('/')}/v2/{name.namespace}/{name.model}"

    @property
    def uploads_url(self) -> httpx.URL:
        return httpx.URL(f"{self._root}/blobs/uploads/")

    def blob_url(self, layer: Layer) -> httpx.URL:
        return httpx.URL(f"{self._root}/blobs/{layer.digest}")

    async def get_manifest(self) -> tuple[ManifestVariant, bytes]:
        """The best variant, and the manifest or list. Bytes are ids, so they stay as they came."""
        ask = HttpCall("GET", self._manifest_url, {"Accept": f"{LIST_TYPE}, {MANIFEST_TYPE}"})
        _, data = await self.client.call(ask)
        with self._reading_manifest():
            listed = parse_list(data)
            variant = ManifestVariant("", digest_of(data), data) if listed is None else listed[0]
        if not variant.data:
            url = httpx.URL(f"{self._root}/blobs/{variant.digest}")
            variant = replace(variant, data=(await self.client.call(HttpCall("GET", url)))[1])
        with self._reading_manifest():
            Manifest.parse(variant.data or b"")
            if digest_of(variant.data or b"") != variant.digest:
                raise ValueError(f"it does not match {variant.digest}")
        return variant, data

    async def put_manifest(self, data: bytes) -> None:
        headers = {"Content-Type": LIST_TYPE if parse_list(data) else MANIFEST_TYPE}
        await self.client.call(HttpCall("PUT", self._manifest_url, headers, lambda: data))

    @contextmanager
    def _reading_manifest(self) -> Iterator[None]:
        try:
            yield
        except UNREADABLE as error:
            raise RefusalError(
                f"{host_of(self.client.origin)} did not send a model's manifest "
                f"({type(error).__name__}: {quoted(str(error))})",
                HTTPStatus.OK,
            ) from None

    @property
    def _manifest_url(self) -> httpx.URL:
        return httpx.URL(f"{self._root}/manifests/{self._tag}")
