"""The command line's way to a running server."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx

from puna.config import Settings
from puna.errors import PunaError
from puna.store.blobs import digest_of_file


class Client:
    def __init__(self, http: httpx.Client) -> None:
        self._http = http

    def call(self, path: str, /, **body: object) -> dict[str, Any]:
        reply: dict[str, Any] = _checked(self._http.post(path, json=body)).json()
        return reply

    def delete(self, model: str) -> None:
        _checked(self._http.request("DELETE", "/api/delete", json={"model": model}))

    def upload(self, path: Path) -> str:
        digest = digest_of_file(path)
        if self._http.head(f"/api/blobs/{digest}").status_code != httpx.codes.OK:
            with path.open("rb") as file:
                _checked(self._http.post(f"/api/blobs/{digest}", content=file))
        return digest


@contextmanager
def connect(settings: Settings) -> Iterator[Client]:
    url = settings.address.url
    is_local = settings.address.host in ("", "0.0.0.0", "::", "::1", "127.0.0.1", "localhost")
    timeout = httpx.Timeout(None, connect=10)
    try:
        # A proxy that is set for the internet cannot reach this machine's loopback.
        with httpx.Client(base_url=url, timeout=timeout, trust_env=not is_local) as http:
            http.head("/")
            yield Client(http)
    except httpx.TransportError as error:
        raise PunaError(
            f"no server answers at {url} ({error}); start one with `puna serve`"
        ) from None


def _checked(response: httpx.Response) -> httpx.Response:
    if response.is_success:
        return response
    try:
        raise PunaError(response.json()["error"])
    except (ValueError, KeyError, TypeError):
        raise PunaError(f"the server answered {response.status_code}: {response.text}") from None
