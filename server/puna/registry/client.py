"""Requests to one registry: proxies, redirects, tokens, and a repository's manifests."""

import asyncio
import functools
import ipaddress
import json
import logging
import re
import ssl
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from importlib.metadata import version
from urllib import request as environment

import httpx

from puna.config import OLLAMA_VERSION, Settings
from puna.errors import BadRequestError, UpstreamError
from puna.messages.progress import Progress, ProgressCallback
from puna.registry.auth import KEY_FILE, Challenge, sign
from puna.registry.retries import (
    RefusalError,
    TransientError,
    UnreachableError,
    host_of,
    map_httpx_errors,
    quoted,
    retrying,
    status_error,
)
from puna.store.manifest_lists import ManifestVariant, parse_list
from puna.store.manifests import GOARCH, GOOS, LIST_TYPE, MANIFEST_TYPE, UNREADABLE, Layer, Manifest
from puna.store.names import DEFAULT_HOST, ModelName
from puna.util.disk import digest_of

log = logging.getLogger(__name__)

_MAX_BODY_BYTES = 4 * 2**20
TOKEN = re.compile(r"[!-~]+")
_MAX_REDIRECTS = 10
_DENIED = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
_HEADERS = {
    # A registry reads Ollama's version here, and withholds models that are newer.
    "User-Agent": f"ollama/{OLLAMA_VERSION} ({GOARCH} {GOOS}) puna/{version('puna')}",
    "Accept-Encoding": "identity",
}


@dataclass(frozen=True, slots=True)
class HttpCall:
    """A request that can be sent more than once."""

    method: str
    url: httpx.URL
    headers: Mapping[str, str] = field(default_factory=dict)
    body: Callable[[], bytes | AsyncIterable[bytes]] = bytes
    read_timeout: float | None = None  # The default is PUNA_STALL_TIMEOUT.
    is_final: Callable[[httpx.Response], bool] = lambda _: False  # True stops at a redirect.
    gets_blob: bool = False  # A registry may point to a blob with a 200, as well as a redirect.


class RegistryClient:
    def __init__(self, origin: httpx.URL, settings: Settings, report: ProgressCallback) -> None:
        self.origin = origin
        self._streams = settings.transfer_streams
        self.report = report
        # Only these hosts may ask for a token, and each is sent only its own.
        self._tokens = {host_of(origin): ""}
        self.stall_seconds = settings.stall_timeout
        self._clients: dict[str | None, httpx.AsyncClient] = {}  # Each proxy has its own.
        self._renewal = asyncio.Lock()
        self._has_answered = False
        self._warnings: set[str] = set()

    async def aclose(self) -> None:
        for client in self._clients.values():
            await client.aclose()

    def streams(self, default: int) -> int:
        return default if self._streams is None else max(1, self._streams)

    def use_token(self, token: str) -> None:
        self._tokens[host_of(self.origin)] = token

    def trust_upload_host(self, url: httpx.URL) -> None:
        """Lets the host that the registry has named for an upload ask for a token."""
        self._tokens.setdefault(host_of(url), "")

    def warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning("%s", message)
            self.report(Progress(f"warning: {message}"))

    async def call(self, call: HttpCall) -> tuple[httpx.Response, bytes]:
        """Returns the response and its body, which must be short. Retries transient errors."""

        async def attempt() -> tuple[httpx.Response, bytes]:
            async with self.open(call) as response:
                return response, await self._read(response)

        return await retrying(attempt, self.warn)

    @asynccontextmanager
    async def open(self, call: HttpCall) -> AsyncIterator[httpx.Response]:
        """Does not retry. Raises unless the response is a success, or a final redirect."""
        tokens = dict(self._tokens)
        response = await self._follow(call, _as_headers(tokens))
        host = host_of(response.url)
        challenge = Challenge.parse(response.headers.get("www-authenticate", ""))
        if challenge and response.status_code == HTTPStatus.UNAUTHORIZED and host in tokens:
            await response.aclose()
            async with self._renewal:
                if self._tokens[host] == tokens[host]:  # Otherwise another stream has renewed it.
                    self._tokens[host] = await self._fetch_token(challenge, host)
            response = await self._follow(call, _as_headers(self._tokens))
        async with aclosing(response):
            await self._require_success(response)
            with map_httpx_errors(host_of(response.url), has_answered=True):
                yield response

    async def _fetch_token(self, challenge: Challenge, host: str) -> str:
        if host_of(challenge.realm) not in (host, host_of(self.origin)):
            raise RefusalError(
                f"{host} sends Puna to {host_of(challenge.realm)} for a token, "
                "but only its own address may see the key",
                HTTPStatus.UNAUTHORIZED,
            )
        url = challenge.token_url()
        signature = {host_of(url): await asyncio.to_thread(sign, url)}
        async with aclosing(await self._follow(HttpCall("GET", url), signature)) as response:
            await self._require_success(response)
            body = await self._read(response)
        with suppress(*UNREADABLE):
            document = json.loads(body)
            token: str = document.get("token") or document["access_token"]
            if TOKEN.fullmatch(token):
                return token
        raise RefusalError(f"{host_of(url)} gave no usable token", HTTPStatus.UNAUTHORIZED)

    async def _follow(self, call: HttpCall, credentials: Mapping[str, str]) -> httpx.Response:
        """`credentials` has the Authorization header for each host that may be sent one."""
        for _ in range(_MAX_REDIRECTS + 1):
            response = await self._send(call, credentials.get(host_of(call.url), ""))
            if call.gets_blob and call.url.host == self.origin.host and _points_elsewhere(response):
                call = replace(call, gets_blob=False)  # The next 200 is the blob itself.
            elif not response.has_redirect_location or call.is_final(response):
                return response
            await response.aclose()
            call = replace(call, url=location_of(response))
        raise UpstreamError(f"{host_of(self.origin)} redirects more than {_MAX_REDIRECTS} times")

    async def _send(self, call: HttpCall, authorization: str) -> httpx.Response:
        where = host_of(call.url)
        if call.url.scheme == "http" and self.origin.scheme != "http":
            raise UpstreamError(
                f"{host_of(self.origin)} sends Puna to {where} over plain http, "
                "which would undo the protection of https"
            )
        proxy = proxy_for(call.url)
        if proxy not in self._clients:
            # The first client imports httpcore and reads every certificate, which would block.
            self._clients.setdefault(proxy, await asyncio.to_thread(_new_client, proxy))
        http = self._clients[proxy]
        headers = {**_HEADERS, **call.headers}
        if authorization:
            headers["Authorization"] = authorization
        seconds = self.stall_seconds
        timeout = httpx.Timeout(seconds, read=call.read_timeout or seconds, pool=None)
        where += " through the proxy" if proxy else ""
        with map_httpx_errors(where, has_answered=self._has_answered):
            request = http.build_request(
                call.method, call.url, headers=headers, content=call.body(), timeout=timeout
            )
            response = await http.send(request, stream=True)
        self._has_answered = True
        return response

    async def _require_success(self, response: httpx.Response) -> None:
        if response.is_success or response.has_redirect_location:
            return
        error = status_error(response, await self._read(response))
        if response.status_code not in _DENIED:
            raise error
        if host_of(response.url) not in self._tokens:
            raise TransientError(str(error))  # A retry gets a new link, if this one expired.
        raise RefusalError(
            f"unauthorized: {error}; check the name, and that your account there has access "
            f"and knows the key {KEY_FILE}.pub",
            response.status_code,
        )

    async def _read(self, response: httpx.Response) -> bytes:
        where, body = host_of(response.url), bytearray()
        try:
            with map_httpx_errors(where, has_answered=True):
                async with asyncio.timeout(2 * self.stall_seconds):
                    async for chunk in response.aiter_raw():
                        body += chunk
                        if len(body) > _MAX_BODY_BYTES:
                            raise UpstreamError(
                                f"{where} sent an answer of over {_MAX_BODY_BYTES >> 20} MiB"
                            )
        except TimeoutError:
            raise TransientError(f"the connection to {where} stalled") from None
        return bytes(body)


class Repository:
    def __init__(self, client: RegistryClient, name: ModelName) -> None:
        self.client = client
        self._root = f"{str(client.origin).rstrip('/')}/v2/{name.namespace}/{name.model}"
        self._manifest_url = httpx.URL(f"{self._root}/manifests/{name.tag}")
        self.uploads_url = httpx.URL(f"{self._root}/blobs/uploads/")

    def blob_url(self, layer: Layer) -> httpx.URL:
        return httpx.URL(f"{self._root}/blobs/{layer.digest}")

    async def get_manifest(self) -> tuple[ManifestVariant, bytes]:
        """Returns the best variant, and the manifest or list byte for byte, to keep its digest."""
        call = HttpCall("GET", self._manifest_url, {"Accept": f"{LIST_TYPE}, {MANIFEST_TYPE}"})
        _, data = await self.client.call(call)
        with self._reading_manifest():
            listed = parse_list(data)
            variant = ManifestVariant("", digest_of(data), data) if listed is None else listed[0]
        if not variant.data:
            url = httpx.URL(f"{self._root}/blobs/{variant.digest}")
            call = HttpCall("GET", url, gets_blob=True)
            variant = replace(variant, data=(await self.client.call(call))[1])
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


def _as_headers(tokens: Mapping[str, str]) -> dict[str, str]:
    return {host: f"Bearer {token}" for host, token in tokens.items() if token}


def _points_elsewhere(response: httpx.Response) -> bool:
    has_location = response.status_code == HTTPStatus.OK and response.headers.get("location")
    return bool(has_location) and location_of(response) != response.url


def parse_url(text: str, base: httpx.URL | None = None) -> httpx.URL | None:
    """Returns None for a URL that could not be requested."""
    try:
        url = base.join(text) if base else httpx.URL(text)
        is_usable = url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) < 2**16
    except (httpx.InvalidURL, ValueError):
        return None
    return url if is_usable else None


def location_of(response: httpx.Response, header: str = "location") -> httpx.URL:
    text = response.headers.get(header)
    if not (text and (url := parse_url(text, response.url))):
        shown = quoted((text or "").partition("?")[0])
        raise UpstreamError(f"{host_of(response.url)} gave the unusable location {shown!r}")
    return url


def registry_origin(text: str, *, insecure: bool) -> httpx.URL:
    """Returns the URL of the registry that has the model named `text`."""
    host = ModelName.parse(text).host
    is_plain = insecure and host.lower() != DEFAULT_HOST and not text.startswith("https://")
    if not (origin := parse_url(f"{'http' if is_plain else 'https'}://{host}")):
        raise BadRequestError(f"invalid model name {text[:100]!r}: its host is not host[:port]")
    return origin


def proxy_for(url: httpx.URL) -> str | None:
    """Follows Go's rules, not httpx's: loopback is direct, and NO_PROXY may list networks."""
    proxies = environment.getproxies_environment()
    proxy = proxies.get(url.scheme)
    if not proxy or url.host == "localhost":
        return None
    exceptions = [entry.strip().removeprefix("*.") for entry in proxies.get("no", "").split(",")]
    with suppress(ValueError):
        address = ipaddress.ip_address(url.host)
        if address.is_loopback or any(_is_in_network(entry, address) for entry in exceptions):
            return None
    listed = {"no": "*" if "*" in exceptions else ",".join(exceptions)}
    if environment.proxy_bypass_environment(host_of(url), listed):  # type: ignore[attr-defined]
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _is_in_network(network: str, address: ipaddress.IPv4Address | ipaddress.IPv6Address) -> bool:
    try:
        return address in ipaddress.ip_network(network, strict=False)
    except ValueError:
        return False


def _new_client(proxy: str | None) -> httpx.AsyncClient:
    trust = _ssl_context()
    try:
        route = None
        if proxy:
            route = httpx.Proxy(proxy, ssl_context=trust if proxy.startswith("https:") else None)
        return httpx.AsyncClient(verify=trust, proxy=route, trust_env=False)
    except ImportError:
        raise UnreachableError("a SOCKS proxy needs the Python package socksio") from None
    except (ValueError, httpx.InvalidURL):
        # The URL is not shown, because it may hold a password.
        raise UnreachableError("HTTPS_PROXY or HTTP_PROXY is not the URL of a proxy") from None


@functools.cache
def _ssl_context() -> ssl.SSLContext:
    """Trusts the system's CAs, as Ollama does, and httpx's too, in case Python finds none."""
    try:
        context = httpx.create_ssl_context()
    except OSError as error:
        raise UnreachableError(f"cannot read SSL_CERT_FILE or SSL_CERT_DIR: {error}") from None
    context.load_default_certs()
    return context
