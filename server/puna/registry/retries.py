"""What can go wrong between Puna and a registry, and which errors are worth another try."""

import asyncio
import json
import random
import re
import ssl
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import TypeVar

import httpx

from puna.errors import UpstreamError
from puna.store.manifests import UNREADABLE

Result = TypeVar("Result")

RETRY_PAUSES_SECONDS = (0.25, 1.0, 2.0, 4.0, 8.0)
_MAX_PAUSE_SECONDS = 300  # The Hub counts requests in windows of this length.
_USED_UP_LIMIT = re.compile(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*([0-9]{1,12})")
_QUOTED_CHARACTERS = 300
_TRANSIENT_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


class RefusalError(UpstreamError):
    """An answer that another try would only repeat. `code` is the registry's status."""

    def __init__(self, message: str, code: int) -> None:
        super().__init__(message)
        self.code = code


class UnreachableError(UpstreamError):
    """There is no usable connection, and no reason to expect one."""


class TransientError(UpstreamError):
    """An error that may be gone at the next try."""

    def __init__(self, message: str, pause_seconds: float = 0) -> None:
        super().__init__(message)
        self.pause_seconds = pause_seconds


async def retrying(
    attempt: Callable[[], Awaitable[Result]],
    warn: Callable[[str], None],
    position: Callable[[], int] = lambda: 0,
) -> Result:
    """Gives up after a few tries in a row that bring `position` no further."""
    furthest, failures = position(), 0
    while True:
        try:
            return await attempt()
        except TransientError as error:
            if position() > furthest:
                furthest, failures = position(), 0
            if failures == len(RETRY_PAUSES_SECONDS):
                raise UpstreamError(f"{error}; gave up after {failures + 1} tries") from error
            if error.pause_seconds > _MAX_PAUSE_SECONDS:
                raise UpstreamError(
                    f"{error}; it asks to be tried again in {error.pause_seconds:.0f} s"
                ) from error
            when = f" in {error.pause_seconds:.0f} s" if error.pause_seconds >= 1 else ""
            warn(f"{error}; trying again{when}")
            # The jitter keeps streams that failed together from retrying together.
            pause = RETRY_PAUSES_SECONDS[failures] * random.uniform(0.75, 1.25)
            await asyncio.sleep(max(pause, error.pause_seconds))
            failures += 1


def host_of(url: httpx.URL) -> str:
    """Messages show only the host, because the rest of a URL can be a credential."""
    return url.netloc.decode()


def status_error(response: httpx.Response, body: bytes) -> UpstreamError:
    code = response.status_code
    reason = _reason(body) or quoted(response.headers.get("x-error-message", ""))
    message = f"{host_of(response.url)} answered with status {code}"
    message += f" ({reason})" if reason else ""
    if code in _TRANSIENT_STATUSES or (
        response.is_server_error and code != HTTPStatus.NOT_IMPLEMENTED
    ):
        return TransientError(message, _requested_pause(response))
    return RefusalError(message, code)


def _requested_pause(response: httpx.Response) -> float:
    """The Hub's RateLimit header has the requests that remain, and the seconds until more do."""
    limit = _USED_UP_LIMIT.search(response.headers.get("ratelimit", ""))
    retry_after = parse_retry_after(response.headers.get("retry-after", ""))
    return max(retry_after, float(limit[1]) if limit else 0)


def parse_retry_after(text: str) -> float:
    """Returns seconds from now. The header holds either seconds or a date."""
    if text.isascii() and text.isdecimal():
        return float(text)
    try:
        return max(0, parsedate_to_datetime(text).timestamp() - time.time())
    except (ValueError, OverflowError):
        return 0


def quoted(text: str) -> str:
    """Makes a server's text safe for one line of a log or a terminal."""
    shown = text[:_QUOTED_CHARACTERS]
    return " ".join("".join(each if each.isprintable() else " " for each in shown).split())


def _reason(body: bytes) -> str:
    """Registries send a list of errors, and the Hub sends one."""
    text = body.decode(errors="replace")
    with suppress(*UNREADABLE):
        document = json.loads(text)
        text = str(document.get("error") or document["errors"][0]["message"])
    return "" if text.lstrip().startswith("<") else quoted(text)


@contextmanager
def map_httpx_errors(where: str, *, has_answered: bool) -> Iterator[None]:
    """Translates httpx's errors. Connecting is retried only if the registry has answered before."""
    try:
        yield
    except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
        cause = _root_cause(error)
        if isinstance(cause, ssl.SSLCertVerificationError):
            raise UnreachableError(
                f"the certificate of {where} is not trusted ({cause.verify_message}); "
                "if its authority is yours, name that in the server's SSL_CERT_FILE"
            ) from error
        reason = "no answer" if isinstance(error, httpx.ConnectTimeout) else quoted(str(cause))
        message = f"cannot connect to {where}: {reason or type(cause).__name__}"
        if has_answered:
            raise TransientError(message) from error
        if isinstance(cause, ssl.SSLError):
            message += "; if it speaks plain http, pass `insecure`, or write http:// in a FROM"
        raise UnreachableError(message) from error
    except httpx.TimeoutException as error:
        raise TransientError(f"the connection to {where} stalled") from error
    except (httpx.TransportError, ssl.SSLError) as error:
        raise TransientError(f"the connection to {where} broke off") from error
    except (httpx.InvalidURL, UnicodeError) as error:
        raise UnreachableError(f"cannot connect to {where}: {quoted(str(error))}") from error


def _root_cause(error: BaseException) -> BaseException:
    """Returns the innermost OSError, whose message is the most specific."""
    found, link = error, error.__cause__
    while link:
        found = link if isinstance(link, OSError) else found
        link = link.__cause__ or (None if isinstance(link, OSError) else link.__context__)
    return found
