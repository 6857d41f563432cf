"""The HTTP clients of one transfer: a direct one, and one for each proxy."""

import asyncio
import functools
import ipaddress
import ssl
from contextlib import suppress
from urllib import request as environment

import httpx

from puna.store.registry.faults import UnreachableError, host_of


class Connections:
    def __init__(self) -> None:
        self._clients: dict[str | None, httpx.AsyncClient] = {}

    async def client(self, proxy: str | None) -> httpx.AsyncClient:
        if proxy not in self._clients:
            # On a thread: the first one imports httpcore and reads every certificate.
            self._clients.setdefault(proxy, await asyncio.to_thread(_new_client, proxy))
        return self._clients[proxy]

    async def aclose(self) -> None:
        for client in self._clients.values():
            await client.aclose()


def proxy_for(url: httpx.URL) -> str | None:
    """By Go's rules, which httpx's own are not: loopback is direct, and NO_PROXY takes networks."""
    proxies = environment.getproxies_environment()
    proxy = proxies.get(url.scheme)
    if not proxy or url.host == "localhost":
        return None
    exceptions = [entry.strip().removeprefix("*.") for entry in proxies.get("no", "").split(",")]
    with suppress(ValueError):
        address = ipaddress.ip_address(url.host)
        if address.is_loopback or any(_holds(entry, address) for entry in exceptions):
            return None
    listed = {"no": "*" if "*" in exceptions else ",".join(exceptions)}
    if environment.proxy_bypass_environment(host_of(url), listed):  # type: ignore[attr-defined]
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _holds(network: str, address: ipaddress.IPv4Address | ipaddress.IPv6Address) -> bool:
    try:
        return address in ipaddress.ip_network(network, strict=False)
    except ValueError:
        return False


def _new_client(proxy: str | None) -> httpx.AsyncClient:
    trust = _trust()
    try:
        route = None
        if proxy:
            route = httpx.Proxy(proxy, ssl_context=trust if proxy.startswith("https:") else None)
        return httpx.AsyncClient(verify=trust, proxy=route, trust_env=False)
    except ImportError:
        raise UnreachableError("a SOCKS proxy needs the Python package socksio") from None
    except (ValueError, httpx.InvalidURL):
        # Not quoted, as it may hold a password.
        raise UnreachableError("HTTPS_PROXY or HTTP_PROXY is not the URL of a proxy") from None


@functools.cache
def _trust() -> ssl.SSLContext:
    """The system's authorities, as in Ollama, beside httpx's, for systems that show Python none."""
    try:
        context = httpx.create_ssl_context()
    except OSError as error:
        raise UnreachableError(f"cannot read SSL_CERT_FILE or SSL_CERT_DIR: {error}") from None
    context.load_default_certs()
    return context
