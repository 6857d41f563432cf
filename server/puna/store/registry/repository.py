"""One model's place in a registry, and its manifests."""

from http import HTTPStatus

import httpx

from puna.errors import BadRequestError
from puna.store.manifests import MANIFEST_TYPE, UNREADABLE, Layer, Manifest
from puna.store.names import DEFAULT_HOST, ModelName
from puna.store.registry.client import Ask, Client, parse_url
from puna.store.registry.faults import RefusalError, host_of, quoted


def registry_origin(text: str, *, insecure: bool) -> httpx.URL:
    """Where the registry of the model named `text` is."""
    host = ModelName.parse(text).host
    is_plain = insecure and host.lower() != DEFAULT_HOST and not text.startswith("https://")
    if not (origin := parse_url(f"{'http' if is_plain else 'https'}://{host}")):
        raise BadRequestError(f"invalid model name {text[:100]!r}: its host is not host[:port]")
    return origin


class Repository:
    def __init__(self, client: Client, name: ModelName) -> None:
        self.client = client
        self._tag = name.tag
        self._root = f"{str(client.origin).rstrip('/')}/v2/{name.namespace}/{name.model}"

    @property
    def uploads_url(self) -> httpx.URL:
        return httpx.URL(f"{self._root}/blobs/uploads/")

    def blob_url(self, layer: Layer) -> httpx.URL:
        return httpx.URL(f"{self._root}/blobs/{layer.digest}")

    async def get_manifest(self) -> tuple[Manifest, bytes]:
        """The bytes are the model's id, so they are kept as they came."""
        ask = Ask("GET", self._manifest_url, {"Accept": MANIFEST_TYPE})
        where = host_of(self.client.origin)
        _, data = await self.client.call(ask)
        try:
            return Manifest.parse(data), data
        except UNREADABLE as error:
            raise RefusalError(
                f"{where} did not send a model's manifest "
                f"({type(error).__name__}: {quoted(str(error))})",
                HTTPStatus.OK,
            ) from None

    async def put_manifest(self, data: bytes) -> None:
        headers = {"Content-Type": MANIFEST_TYPE}
        await self.client.call(Ask("PUT", self._manifest_url, headers, lambda: data))

    @property
    def _manifest_url(self) -> httpx.URL:
        return httpx.URL(f"{self._root}/manifests/{self._tag}")
