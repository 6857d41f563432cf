"""Who may ask: Ollama's Origin and Host checks, which keep web pages away, and the API key."""

import hashlib
import hmac
import ipaddress
import re
import socket
from functools import lru_cache

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from puna.api.http.access_log import ID_HEADERS
from puna.api.http.refusals import note_refusal
from puna.api.http.responses import error_body, json_response
from puna.config import Address, Settings, is_loopback

_LOCAL_ORIGINS = (
    r"https?://(localhost|127\.0\.0\.1|0\.0\.0\.0)(:\d+)?",
    r"(app|file|tauri|vscode-webview|vscode-file)://.*",
)
_LOCAL_SUFFIXES = (".localhost", ".local", ".internal")
OPEN_PATHS = ("/", "/health", "/api/version")
_LACKS_KEY = "puna.lacks_key"


class Guards:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        extra = (re.escape(origin).replace(r"\*", ".*") for origin in settings.origins)
        self._origins = re.compile("|".join((*_LOCAL_ORIGINS, *extra)), re.IGNORECASE)
        self._checks_host = is_loopback(settings.address.host)
        self._key_digest = _digest(settings.api_key) if settings.api_key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, path = Headers(scope=scope), scope["path"]
        origin, host = headers.get("origin"), headers.get("host", "")
        app = self._app
        if self._checks_host and not _is_local(host):
            app = _refusal(path, 403, "the Host{} is not this machine", host)
        elif origin and not self._allows(origin, host):
            message = "the Origin{} is not allowed; add it to OLLAMA_ORIGINS"
            app = _refusal(path, 403, message, origin)
        else:
            send = _allowing(origin, send) if origin else send
            if origin and scope["method"] == "OPTIONS":  # A browser sends no key with a preflight.
                app = _preflight(headers)
            elif error := self._key_error(headers):
                scope[_LACKS_KEY] = True
                if path not in OPEN_PATHS:
                    app = _refusal(path, 401, error)
                    app.headers["WWW-Authenticate"] = "Bearer"
        await app(scope, receive, send)

    def _allows(self, origin: str, host: str) -> bool:
        """A proxy may serve a page and the API under one name. DNS rebinding looks the same, so a
        same-origin request is allowed only with a local name or on a server that has a key.
        """
        if self._origins.fullmatch(origin):
            return True
        is_own = origin in (f"http://{host}", f"https://{host}")
        return is_own and (self._key_digest is not None or _is_local(host))

    def _key_error(self, headers: Headers) -> str:
        """Either header will do: Anthropic's clients may send both, one with a placeholder."""
        if self._key_digest is None:
            return ""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        keys = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        if any(hmac.compare_digest(_digest(key.strip()), self._key_digest) for key in keys):
            return ""
        if any(keys):
            return "the API key is wrong"
        return "this server needs an API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`"


@lru_cache(maxsize=16)
def _is_local(host_header: str) -> bool:
    """A web page cannot control these names, so one that uses DNS rebinding is refused."""
    try:
        host = Address.parse(host_header).host.lower()
        if host in ("localhost", socket.gethostname().lower()) or host.endswith(_LOCAL_SUFFIXES):
            return True
        return ipaddress.ip_address(host).is_private
    except ValueError:
        return False


def lacks_key(scope: Scope) -> bool:
    """Whether a request to an open route came without the key. Such a client is told less."""
    return _LACKS_KEY in scope


def _digest(key: str) -> bytes:
    """Keys are compared as digests, so that timing does not reveal even their length."""
    return hashlib.sha256(key.encode()).digest()


def _refusal(path: str, status: int, message: str, header: str = "") -> Response:
    """The header's value fills the gap in the message for the client. It is never logged."""
    note_refusal(message.format(""))
    return json_response(error_body(path, status, message.format(f" {header!r}")), status)


def _allowing(origin: str, send: Send) -> Send:
    extra = [
        (b"access-control-allow-origin", origin.encode("latin-1")),
        (b"access-control-expose-headers", ", ".join(ID_HEADERS).encode()),
        (b"vary", b"Origin"),
    ]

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
