"""The Hugging Face Hub's own API, for the files that its registry routes do not serve."""

import json
import os
import re
from dataclasses import dataclass, replace
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Self
from urllib.parse import quote

import httpx

from puna.config import Settings
from puna.errors import ModelFileError, NotFoundError, PunaError, UpstreamError
from puna.registry.client import TOKEN, HttpCall, RegistryClient, parse_url
from puna.registry.download import RemoteFile
from puna.registry.retries import RefusalError, UnreachableError, host_of, quoted
from puna.store.manifests import PROJECTOR, UNREADABLE, WEIGHTS, Layer
from puna.store.names import DEFAULT_TAG, ModelName
from puna.util.text import decode_text

_HOSTS = ("hf.co", "huggingface.co")
_NO_ACCESS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)
_USUAL_QUANTISATIONS = ("Q4_K_M", "Q4_K_S", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0")
_QUANTISATION = re.compile(
    r"(?:^|[-._/])((?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|B?FP?16|FP?32|MXFP4(?:_MOE)?))(?=[-./]|$)"
)
_SHARD = re.compile(r"-\d{5}-of-(?!00001)\d{5}\.gguf$", re.IGNORECASE)
_SHA256 = re.compile(r"[0-9a-f]{64}")
_LINKED_TAG, _LINKED_SIZE = "x-linked-etag", "x-linked-size"
_MAX_TIMEOUT = 86400


def is_on_hub(name: ModelName) -> bool:
    return name.host.lower() in _HOSTS


def hub_origin(settings: Settings) -> httpx.URL:
    if settings.hub_offline:
        raise UnreachableError("cannot reach Hugging Face while HF_HUB_OFFLINE is set")
    if not (origin := parse_url(settings.hub_endpoint.rstrip("/"))):
        raise UpstreamError("HF_ENDPOINT is not a usable URL")
    return origin


def hub_token(settings: Settings) -> str:
    """Returns HF_TOKEN, or else what `hf auth login` has saved. Blocks on the disk."""
    token = settings.hub_token
    path = settings.hub_token_path or settings.hub_home / "token"
    if not token and path.is_file():
        token = decode_text(path.read_bytes(), str(path)).strip()
    if token and not TOKEN.fullmatch(token):
        raise PunaError(f"HF_TOKEN, or else {path}, holds characters that no token has")
    return token


@dataclass(frozen=True, slots=True)
class Listing:
    name: ModelName
    revision: str
    files: list[str]

    @classmethod
    async def fetch(cls, client: RegistryClient, name: ModelName) -> Self:
        url = _url(client, "api/models", name.namespace, name.model)
        _, body = await _call(client, name, HttpCall("GET", url))
        try:
            document = json.loads(body)
            files = sorted(str(file["rfilename"]) for file in document.get("siblings") or ())
            return cls(name, document["sha"].strip(), files)
        except UNREADABLE:
            raise UpstreamError(f"{host_of(url)} did not answer as a Hub does") from None

    def choose(self) -> dict[str, str]:
        """Picks a GGUF for each media type, or none if the repo should be converted instead."""
        ggufs = [file for file in self.files if file.lower().endswith(".gguf")]
        projectors = [file for file in ggufs if "mmproj" in file.lower()]
        models = [file for file in ggufs if file not in projectors]
        if "config.json" in self.files and any(f.endswith(".safetensors") for f in self.files):
            # Beside a checkpoint, a GGUF counts only if its name has the wanted quantisation.
            models = [file for file in models if quantisation_of(file) and not _SHARD.search(file)]
            models = _matching(models, self.name.tag)
        if not models:
            return {}
        chosen = {WEIGHTS: self._weights(models)}
        if projectors:
            chosen[PROJECTOR] = min(projectors, key=lambda file: quantisation_of(file) != "F16")
        return chosen

    def _weights(self, models: list[str]) -> str:
        if not (matches := _matching(models, self.name.tag)):
            tags = sorted({quantisation_of(file) or PurePosixPath(file).name for file in models})
            raise NotFoundError(
                f"model '{self.name}' not found: the repo's tags are {quoted(', '.join(tags))}"
            )
        if _SHARD.search(matches[0]):
            raise ModelFileError(
                f"{quoted(matches[0])} is part of a split GGUF, which the store cannot hold: "
                "pull another tag, or download the parts into a folder of PUNA_MODEL_DIRS"
            )
        return matches[0]

    async def locate(self, client: RegistryClient, file: str, folder: Path) -> RemoteFile:
        url, tag, size = await self._look_up(client, file)
        timeout = _timeout(client, "HF_HUB_DOWNLOAD_TIMEOUT")
        return RemoteFile(url, folder / file, size, tag, read_timeout=timeout)

    async def locate_layer(
        self, client: RegistryClient, kind: str, file: str
    ) -> tuple[Layer, httpx.URL]:
        url, tag, size = await self._look_up(client, file)
        if not _SHA256.fullmatch(tag):
            raise UpstreamError(f"{host_of(url)} gives no SHA-256 for {quoted(file)}")
        return Layer(kind, f"sha256:{tag}", size), url

    async def _look_up(self, client: RegistryClient, file: str) -> tuple[httpx.URL, str, int]:
        """A large file's redirect has its hash and size. A small file's must be followed."""
        name = self.name
        url = _url(client, name.namespace, name.model, "resolve", self.revision, file)
        call = HttpCall("HEAD", url, is_final=lambda redirect: _LINKED_SIZE in redirect.headers)
        headers = (await _call(client, name, call))[0].headers
        tag = headers.get(_LINKED_TAG) or headers.get("etag", "")
        size = headers.get(_LINKED_SIZE) or headers.get("content-length", "")
        if not re.fullmatch(r"[0-9]{1,16}", size):
            raise UpstreamError(f"{host_of(url)} gives no size for {quoted(file)}")
        return url, quoted(tag.removeprefix("W/").strip('"')), int(size)


def quantisation_of(file: str) -> str:
    found: list[str] = _QUANTISATION.findall(file.upper())
    return found[-1].replace("FP16", "F16").replace("FP32", "F32") if found else ""


def _matching(files: list[str], tag: str) -> list[str]:
    """Returns the matches, best first. A tag is a quantisation or a file's name, in any case."""

    def rank(file: str) -> tuple[bool, int, bool, int]:
        kind = quantisation_of(file)
        place = (*_USUAL_QUANTISATIONS, kind).index(kind)
        return bool(_SHARD.search(file)), place, not kind, len(file)

    def is_named(file: str) -> bool:
        path, kind = PurePosixPath(file.upper()), quantisation_of(file)
        return wanted in (path.name, path.stem, kind, kind.removeprefix("UD-"))

    wanted = {"FP16": "F16", "FP32": "F32"}.get(tag.upper(), tag.upper())
    return sorted(files if tag.lower() == DEFAULT_TAG else filter(is_named, files), key=rank)


def _url(client: RegistryClient, *parts: str) -> httpx.URL:
    path = quote("/".join(parts), errors="replace")
    return httpx.URL(f"{str(client.origin).rstrip('/')}/{path}")


def _timeout(client: RegistryClient, variable: str) -> float:
    """Mirrors that fetch a file when it is first asked for need huggingface_hub's timeouts."""
    text = os.environ.get(variable, "").strip()
    return max(client.stall_seconds, min(float(text), _MAX_TIMEOUT) if text.isdecimal() else 0)


async def _call(
    client: RegistryClient, name: ModelName, call: HttpCall
) -> tuple[httpx.Response, bytes]:
    try:
        return await client.call(
            replace(call, read_timeout=_timeout(client, "HF_HUB_ETAG_TIMEOUT"))
        )
    except RefusalError as error:
        if error.code not in _NO_ACCESS:
            raise
        raise NotFoundError(
            f"model '{name}' not found: check the name, or if it is private or gated, "
            "start the server with HF_TOKEN set to a token that has access to it"
        ) from None
