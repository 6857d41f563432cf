"""Requests to one registry: redirects, tokens, and who may see them."""

import asyncio
import json
import logging
import re
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from importlib.metadata import version

import httpx

from puna.config import OLLAMA_VERSION, Settings
from puna.errors import UpstreamError
from puna.store.manifests import GOARCH, GOOS, UNREADABLE
from puna.store.registry.connections import Connections, proxy_for
from puna.store.registry.faults import (
    RefusalError,
    Result,
    TransientError,
    connection_faults,
    host_of,
    quoted,
    retrying,
    status_fault,
)
from puna.store.registry.identity import KEY_FILE, Challenge, sign
from puna.types import Progress

log = logging.getLogger(__name__)

Report = Callable[[Progress], None]

LARGEST_DOCUMENT = 4 * 2**20
TOKEN = re.compile(r"[!-~]+")
_MOST_REDIRECTS = 10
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
    patience: float = 1  # how many stall timeouts its answer may take
    is_final: Callable[[httpx.Response], bool] = lambda _: False  # for a redirect: not to follow


class RegistryClient:
    def __init__(self, origin: httpx.URL, settings: Settings, report: Report) -> None:
        self.origin = origin
        self.streams = max(1, settings.transfer_streams)
        self.report = report
        self.token = ""
        self._stall_seconds = settings.stall_timeout
        self._connections = Connections()
        self._renewal = asyncio.Lock()
        self._has_answered = False
        self._warnings: set[str] = set()

    async def aclose(self) -> None:
        await self._connections.aclose()

    def patience_for(self, seconds: float) -> float:
        """That of a request whose answer may take so long."""
        return max(1, seconds / self._stall_seconds)

    def warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning("%s", message)
            self.report(Progress(f"warning: {message}"))

    async def retrying(
        self, attempt: Callable[[], Awaitable[Result]], position: Callable[[], int] = lambda: 0
    ) -> Result:
        return await retrying(attempt, self.warn, position)

    async def call(self, ask: HttpCall) -> tuple[httpx.Response, bytes]:
        """For a short answer. Tries again after a passing fault."""

        async def attempt() -> tuple[httpx.Response, bytes]:
            async with self.open(ask) as response:
                return response, await self._read(response)

        return await self.retrying(attempt)

    @asynccontextmanager
    async def open(self, ask: HttpCall) -> AsyncIterator[httpx.Response]:
        """One try. Raises unless the answer is a success, or a redirect that `ask` wants."""
        token = self.token
        response = await self._follow(ask, token and f"Bearer {token}")
        challenge = Challenge.parse(response.headers.get("www-authenticate", ""))
        is_challenged = response.status_code == HTTPStatus.UNAUTHORIZED and self._owns(response.url)
        if is_challenged and challenge:
            await response.aclose()
            async with self._renewal:
                if self.token == token:  # or else another stream has just renewed it
                    self.token = await self._fetch_token(challenge)
            response = await self._follow(ask, f"Bearer {self.token}")
        async with aclosing(response):
            await self._require_success(response)
            with connection_faults(host_of(response.url), has_answered=True):
                yield response

    async def _fetch_token(self, challenge: Challenge) -> str:
        if not self._owns(challenge.realm):
            raise RefusalError(
                f"{host_of(self.origin)} sends Puna to {challenge.realm.scheme}://"
                f"{host_of(challenge.realm)} for a token, but only its own address may see the key",
                HTTPStatus.UNAUTHORIZED,
            )
        url = challenge.token_url()
        signature = await asyncio.to_thread(sign, url)
        async with aclosing(await self._follow(HttpCall("GET", url), signature)) as response:
            await self._require_success(response)
            body = await self._read(response)
        with suppress(*UNREADABLE):
            document = json.loads(body)
            token: str = document.get("token") or document["access_token"]
            if TOKEN.fullmatch(token):
                return token
        raise RefusalError(f"{host_of(url)} gave no usable token", HTTPStatus.UNAUTHORIZED)

    async def _follow(self, ask: HttpCall, authorization: str) -> httpx.Response:
        for _ in range(_MOST_REDIRECTS + 1):
            response = await self._send(ask, authorization if self._owns(ask.url) else "")
            if not response.has_redirect_location or ask.is_final(response):
                return response
            await response.aclose()
            ask = replace(ask, url=location_of(response))
        raise UpstreamError(f"{host_of(self.origin)} redirects more than {_MOST_REDIRECTS} times")

    async def _send(self, ask: HttpCall, authorization: str) -> httpx.Response:
        where = host_of(ask.url)
        if ask.url.scheme == "http" and self.origin.scheme != "http":
            raise UpstreamError(
                f"{host_of(self.origin)} sends Puna to {where} over plain http, "
                "which would undo the protection of https"
            )
        proxy = proxy_for(ask.url)
        http = await self._connections.client(proxy)
        headers = {**_HEADERS, **ask.headers}
        if authorization:
            headers["Authorization"] = authorization
        seconds = self._stall_seconds
        timeout = httpx.Timeout(seconds, read=seconds * ask.patience, pool=None)
        where += " through the proxy" if proxy else ""
        with connection_faults(where, has_answered=self._has_answered):
            request = http.build_request(
                ask.method, ask.url, headers=headers, content=ask.body(), timeout=timeout
            )
            response = await http.send(request, stream=True)
        self._has_answered = True
        return response

    def _owns(self, url: httpx.URL) -> bool:
        """Whether credentials may go there: the same host and port, and no less protection."""
        is_same = (url.raw_host, url.port) == (self.origin.raw_host, self.origin.port)
        return is_same and url.scheme in ("https", self.origin.scheme)

    async def _require_success(self, response: httpx.Response) -> None:
        if response.is_success or response.has_redirect_location:
            return
        fault = status_fault(response, await self._read(response))
        if response.status_code not in _DENIED:
            raise fault
        if not self._owns(response.url):
            raise TransientError(
                str(fault)
            )  # a signed link has expired, and a new try gets another
        raise RefusalError(
            f"unauthorized: {fault}; check the name, and that your account there has access "
            f"and knows the key {KEY_FILE}.pub",
            response.status_code,
        )

    async def _read(self, response: httpx.Response) -> bytes:
        where, body = host_of(response.url), bytearray()
        try:
            with connection_faults(where, has_answered=True):
                async with asyncio.timeout(2 * self._stall_seconds):
                    async for chunk in response.aiter_raw():
                        body += chunk
                        if len(body) > LARGEST_DOCUMENT:
                            raise UpstreamError(
                                f"{where} sent an answer of over {LARGEST_DOCUMENT >> 20} MiB"
                            )
        except TimeoutError:
            raise TransientError(f"the connection to {where} stalled") from None
        return bytes(body)


def parse_url(text: str, base: httpx.URL | None = None) -> httpx.URL | None:
    """None for what could not be requested."""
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
