"""The HTTP client through which the commands reach a running server."""

import json
import ssl
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import httpx

from puna.config import ClientSettings, load_client_settings
from puna.errors import NotFoundError, PunaError

JsonReply = dict[str, Any]

_LOCAL_HOSTS = ("", "0.0.0.0", "::", "::1", "localhost")


class ApiClient:
    """Raises PunaError for every failure, including the connection's. None fields are not sent."""

    def __init__(self, http: httpx.Client) -> None:
        self._http = http

    def get(self, path: str, /, **query: str) -> JsonReply:
        return self._request("GET", path, params=query)

    def call(self, path: str, /, **body: object) -> JsonReply:
        return self._request("POST", path, **_json_body(body))

    def delete(self, path: str, /, **body: object) -> JsonReply:
        return self._request("DELETE", path, **_json_body(body))

    def stream(self, path: str, /, **body: object) -> Generator[JsonReply]:
        """Yields a reply's lines as they arrive. Closing the generator cancels the request."""
        with self._response("POST", path, **_json_body(body)) as response:
            last: JsonReply = {}
            for line in _split_lines(response.iter_bytes()):
                last = _parse_reply(line)
                yield last
        if not (last.get("done") or last.get("status") == "success"):
            raise PunaError("the server's reply ended before it was complete")

    def has_blob(self, digest: str) -> bool:
        try:
            self._request("HEAD", f"/api/blobs/{digest}")
        except NotFoundError:
            return False
        return True

    def add_blob(self, digest: str, chunks: Iterable[bytes]) -> None:
        self._request("POST", f"/api/blobs/{digest}", content=chunks)

    def _request(self, method: str, path: str, **request: Any) -> JsonReply:
        with self._response(method, path, **request) as response:
            return _parse_reply(response.read() or b"{}")

    @contextmanager
    def _response(self, method: str, path: str, **request: Any) -> Iterator[httpx.Response]:
        url = str(self._http.base_url).rstrip("/")
        try:
            with self._http.stream(method, path, **request) as response:
                if not response.is_success:
                    response.read()
                    raise _error_from(response)
                yield response
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise PunaError(
                f"no server answers at {url} ({error}); start one with `puna serve`"
            ) from None
        except httpx.RequestError as error:
            raise PunaError(f"the connection to the server at {url} broke ({error})") from None


@contextmanager
def connect(settings: ClientSettings | None = None) -> Iterator[ApiClient]:
    settings = settings or load_client_settings()
    address, key = settings.address, settings.api_key
    is_local = address.host in _LOCAL_HOSTS or address.host.startswith("127.")
    try:
        http = httpx.Client(
            base_url=address.url,
            headers={"Authorization": f"Bearer {key}"} if key else None,
            timeout=httpx.Timeout(None, connect=10),
            # A proxy that is set for the internet cannot reach this machine's loopback.
            trust_env=not is_local,
            # Certificates are slow to load. Plain http gets a context that trusts none.
            verify=address.scheme == "https" or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        )
    except httpx.InvalidURL as error:
        raise PunaError(f"OLLAMA_HOST is not valid: {error}") from None
    with http:
        yield ApiClient(http)


def _json_body(body: dict[str, object]) -> dict[str, Any]:
    fields = {key: value for key, value in body.items() if value is not None}
    # An argument that is not valid UTF-8 holds surrogates, which this writes as JSON escapes.
    content = json.dumps(fields, ensure_ascii=False).encode(errors="backslashreplace")
    return {"content": content, "headers": {"Content-Type": "application/json"}}


def _split_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Splits only at newlines, whereas httpx's own reader also splits at U+0085 and U+2028."""
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        yield from filter(bytes.strip, lines)
    if rest.strip():
        yield rest


def _parse_reply(data: bytes) -> JsonReply:
    try:
        reply = json.loads(data)
    except ValueError:
        reply = None
    if not isinstance(reply, dict):
        start = data[:200].decode(errors="replace")
        raise PunaError(f"what answers at OLLAMA_HOST is not a model server; it sent {start!r}")
    if "error" in reply:
        raise PunaError(str(reply["error"]))
    return reply


def _error_from(response: httpx.Response) -> PunaError:
    if response.status_code == httpx.codes.UNAUTHORIZED and "www-authenticate" in response.headers:
        has_key = "authorization" in response.request.headers
        problem = "refused this API key" if has_key else "needs an API key"
        return PunaError(f"the server {problem}; set PUNA_API_KEY or PUNA_API_KEY_FILE to its key")
    error_type = NotFoundError if response.status_code == httpx.codes.NOT_FOUND else PunaError
    try:
        return error_type(str(response.json()["error"]))
    except (ValueError, KeyError, TypeError):
        return error_type(f"the server answered {response.status_code}: {response.text[:200]}")
