"""Lists a Hub repository and fetches its files, and translates what goes wrong on the way.

`hf_hub_download` starts a file afresh after an interruption, so the transfer is made here, on
huggingface_hub's session and with its URLs, credentials and timeouts.
"""

import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar

from huggingface_hub import HfApi, constants, get_hf_file_metadata, get_session, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, OfflineModeIsEnabled
from huggingface_hub.utils import (  # type: ignore[attr-defined]  # public, but exported lazily
    build_hf_headers,
    hf_raise_for_status,
    httpx,
)

from puna.errors import BadRequestError, NotFoundError, PunaError, UpstreamError
from puna.importing.progress import Report
from puna.types import Progress

Result = TypeVar("Result")

RETRY_PAUSES_SECONDS = (0.5, 1.0, 2.0, 4.0)

_HIDDEN = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)
_PASSING = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
_SHA256 = re.compile(r"[0-9a-f]{64}")
_SHA1 = re.compile(r"[0-9a-f]{40}")


class _PassingError(UpstreamError):
    """A fault that another try may not meet."""


@dataclass(frozen=True, slots=True)
class Snapshot:
    repo: str
    revision: str
    file_names: frozenset[str]


@dataclass(frozen=True, slots=True)
class RemoteFile:
    repo: str
    name: str
    url: str
    size: int
    etag: str  # the SHA-256 of a large file, or git's id of a small one

    def progress(self, completed: int) -> Progress:
        # Clients use the digest only to tell files apart, so a small file's can be made up.
        digest = self.etag
        if not _SHA256.fullmatch(digest):
            digest = hashlib.sha256(f"{self.name} {self.etag}".encode()).hexdigest()
        return Progress(f"pulling {digest[:12]}", f"sha256:{digest}", self.size, completed)


def find_snapshot(repo: str) -> Snapshot:
    # The library has no argument for this, and reads its variable only on import.
    constants.HF_HUB_DISABLE_TELEMETRY = True
    api = HfApi(_endpoint())

    def ask() -> Snapshot:
        try:
            model = api.model_info(repo, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except HFValidationError as error:
            raise BadRequestError(f"{repo!r} is not the name of a Hub repository") from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise UpstreamError(f"{_endpoint()} did not answer as a Hub does") from error
        if not model.sha:
            raise UpstreamError(f"{_endpoint()} names no revision of {repo}")
        return Snapshot(repo, model.sha, frozenset(file.rfilename for file in model.siblings or ()))

    return _retrying(repo, ask)


def find_file(snapshot: Snapshot, name: str) -> RemoteFile:
    url = hf_hub_url(snapshot.repo, name, revision=snapshot.revision, endpoint=_endpoint())
    found = _retrying(
        snapshot.repo, lambda: get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    )
    if found.size is None:
        raise UpstreamError(f"{_endpoint()} gives no size for {name} of {snapshot.repo}")
    return RemoteFile(snapshot.repo, name, url, found.size, found.etag or "")


def missing_bytes(file: RemoteFile, folder: Path) -> int:
    return max(0, file.size - _size(folder / file.name) - _size(_partial_path(file, folder)))


def download(file: RemoteFile, folder: Path, report: Report) -> None:
    """A file gets its name in `folder` only once it is whole and verified."""
    if not (folder / file.name).exists():
        partial = _partial_path(file, folder)
        partial.parent.mkdir(exist_ok=True)
        partial.touch()
        _retrying(file.repo, lambda: _fetch_rest(file, partial, report), lambda: _size(partial))
        if not _is_intact(file, partial):
            partial.unlink()
            raise UpstreamError(f"{file.name} of {file.repo} arrived damaged: pull again")
        partial.replace(folder / file.name)
    report(file.progress(file.size))


def _fetch_rest(file: RemoteFile, partial: Path, report: Report) -> None:
    received = _size(partial)
    if received >= file.size:
        return
    report(file.progress(received))
    headers = build_hf_headers(library_name="puna") | {"Accept-Encoding": "identity"}
    if received:
        headers["Range"] = f"bytes={received}-"
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with get_session().stream("GET", file.url, headers=headers, timeout=timeout) as response:
        hf_raise_for_status(response)
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:
            received = 0
        with partial.open("ab" if received else "wb") as output:
            for content in response.iter_bytes():
                received += output.write(content)
                if received > file.size:
                    return  # verification will refuse it
                if received < file.size:
                    report(file.progress(received))
    if received < file.size:
        raise _PassingError(f"the download of {file.name} of {file.repo} ended early")


def _is_intact(file: RemoteFile, path: Path) -> bool:
    def digest(algorithm: str, prefix: bytes) -> str:
        with path.open("rb") as content:
            hasher = hashlib.new(algorithm, prefix, usedforsecurity=False)
            return hashlib.file_digest(content, lambda: hasher).hexdigest()

    git_prefix = b"blob %d\0" % file.size
    if _size(path) != file.size:
        return False
    if _SHA256.fullmatch(file.etag):
        return any(digest("sha256", prefix) == file.etag for prefix in (b"", git_prefix))
    if _SHA1.fullmatch(file.etag):
        return digest("sha1", git_prefix) == file.etag
    return True  # a mirror's own tag says nothing about the content


def _retrying(
    repo: str, request: Callable[[], Result], position: Callable[[], int] = lambda: 0
) -> Result:
    """Gives up after a few tries in a row that bring `position` no further."""
    furthest, failures = position(), 0
    while True:
        try:
            with _translated_errors(repo):
                return request()
        except _PassingError as error:
            if position() > furthest:
                furthest, failures = position(), 0
            if failures == len(RETRY_PAUSES_SECONDS):
                raise UpstreamError(*error.args) from error
            time.sleep(RETRY_PAUSES_SECONDS[failures])
            failures += 1


@contextmanager
def _translated_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except HfHubHTTPError as error:
        raise _error_for_status(repo, error.response.status_code) from error
    except OfflineModeIsEnabled as error:
        raise UpstreamError(f"cannot pull {repo} while HF_HUB_OFFLINE is set") from error
    except (httpx.InvalidURL, httpx.UnsupportedProtocol) as error:
        raise UpstreamError(f"HF_ENDPOINT is not a usable URL: {error}") from error
    except httpx.HTTPError as error:
        reason = str(error) or type(error).__name__
        raise _PassingError(f"cannot get {repo} from {_endpoint()}: {reason}") from error


def _error_for_status(repo: str, status: int) -> PunaError:
    if status in _HIDDEN:
        return NotFoundError(
            f"model hf.co/{repo} not found: check the name, or if it is private or gated, "
            "start the server with HF_TOKEN set to a token that has access to it"
        )
    passing = status in _PASSING or status >= HTTPStatus.INTERNAL_SERVER_ERROR
    kind = _PassingError if passing else UpstreamError
    return kind(f"{_endpoint()} answered with status {status} for {repo}")


def _endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")


def _partial_path(file: RemoteFile, folder: Path) -> Path:
    return folder / f"{file.name}.partial"


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
