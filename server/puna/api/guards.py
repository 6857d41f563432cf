"""Ollama's Origin and Host checks, which keep web pages away from a server on loopback."""

import ipaddress
import re
import socket

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from puna.api.responses import json_response
from puna.config import Address, Settings

_LOCAL_ORIGINS = (
    r"https?://(localhost|127\.0\.0\.1|0\.0\.0\.0)(:\d+)?",
    r"(app|file|tauri|vscode-webview|vscode-file)://.*",
)
_LOCAL_SUFFIXES = (".localhost", ".local", ".internal")


class Guards:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        extra = (re.escape(origin).replace(r"\*", ".*") for origin in settings.origins)
        self._origins = re.compile("|".join((*_LOCAL_ORIGINS, *extra)), re.IGNORECASE)
        self._checks_host = _is_loopback(settings.address.host)
        self._own_names = ("localhost", socket.gethostname().lower())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        origin, host = headers.get("origin"), headers.get("host", "")
        app = self._app
        if self._checks_host and not self._is_local(host):
            app = json_response({"error": f"the Host {host!r} is not this machine"}, 403)
        elif origin and not self._origins.fullmatch(origin):
            message = f"the Origin {origin!r} is not allowed; add it to OLLAMA_ORIGINS"
            app = json_response({"error": message}, 403)
        elif origin:
            send = _allowing(origin, send)
            if scope["method"] == "OPTIONS":
                app = _preflight(headers)
        await app(scope, receive, send)

    def _is_local(self, host_header: str) -> bool:
        """A page cannot choose these names, so one that rebinds its own to 127.0.0.1 is refused."""
        try:
            host = Address.parse(host_header).host.lower()
            if host in self._own_names or host.endswith(_LOCAL_SUFFIXES):
                return True
            return ipaddress.ip_address(host).is_private
        except ValueError:
            return False


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _allowing(origin: str, send: Send) -> Send:
    extra = [(b"access-control-allow-origin", origin.encode("latin-1")), (b"vary", b"Origin")]

    async def send_with_headers(message: Message) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [*message["headers"], *extra]
        await send(message)

    return send_with_headers


def _preflight(headers: Headers) -> Response:
    allowed = {
        "Access-Control-Allow-Methods": "GET, HEAD, POST, DELETE, OPTIONS",
        "Access-Control-Allow-Headers": headers.get("access-control-request-headers", "*"),
        "Access-Control-Max-Age": "43200",
    }
    return Response(status_code=204, headers=allowed)
