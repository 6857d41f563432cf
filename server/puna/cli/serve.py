"""`puna serve`: starts the log, reads the settings and opens the port for api/server."""

import contextlib
import errno
import logging
import os
import resource
import socket
import sys

from puna.api.server_log import start_log
from puna.config import Address, is_loopback, load_log_settings, load_settings
from puna.errors import PunaError

log = logging.getLogger(__name__)

_MAX_OPEN_FILES = 10240  # Every version of macOS allows this many.


def run_server(models_to_pull: list[str]) -> None:
    is_json = load_log_settings().log_format == "json"
    start_log(is_json=is_json)
    try:
        settings = load_settings()
        has_key = bool(settings.api_key)
        _raise_open_file_limit()
        with listen(settings.address) as listener, contextlib.suppress(KeyboardInterrupt):
            report_access(listener.getsockname()[0], has_key=has_key)
            # httpx's own command and uvicorn's reloader are optional, and would cost megabytes.
            sys.modules.update(dict.fromkeys(("httpx._main", "watchfiles")))  # type: ignore[arg-type]
            # This slow import comes last, so that a script's next command finds the port open.
            from puna.api.server import serve

            serve(settings, listener, models_to_pull)
    except (PunaError, OSError) as error:
        if not is_json:
            raise
        log.error("%s", error)
        sys.exit(1)


def report_access(host: str, *, has_key: bool) -> None:
    if has_key:
        log.info("requests need the API key")
    elif not is_loopback(host):
        log.warning(
            "listening on %s, beyond loopback, without a key: whoever reaches the port can run, "
            "pull and delete models. Set PUNA_API_KEY or PUNA_API_KEY_FILE",
            host,
        )
    elif blank := [name for name in ("PUNA_API_KEY", "PUNA_API_KEY_FILE") if name in os.environ]:
        log.warning("%s is set but empty, so requests need no key", blank[0])


def _raise_open_file_limit() -> None:
    """Each client needs a descriptor, and the queues hold more than the usual 256 or 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MAX_OPEN_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def listen(address: Address) -> socket.socket:
    where = f"{address.host}:{address.port}"
    try:
        if address.host in ("", "::") and socket.has_dualstack_ipv6():
            return socket.create_server(
                ("::", address.port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=2048
            )
        host = "" if address.host == "::" else address.host  # Without IPv6, IPv4 is all there is.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, address.port), family=family, backlog=2048)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise PunaError(f"cannot listen on {where} (OLLAMA_HOST): {error}") from None
        raise PunaError(
            f"port {address.port} is already in use on {address.host or 'this machine'}. Stop what "
            "has it (Ollama, or another Puna), or choose another, as in OLLAMA_HOST=127.0.0.1:11435"
        ) from None
