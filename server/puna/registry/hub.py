"""The Hugging Face Hub's own API, for the files that its registry routes do not serve."""

import json
import os
import re
from dataclasses import dataclass, replace
from http import HTTPStatus
from pathlib import Path
from typing import Self
from urllib.parse import quote

import httpx

from puna.config import Settings
from puna.errors import ModelFileError, NotFoundError, PunaError, UpstreamError
from puna.gguf.splits import parts_of, stem_of
from puna.registry.client import TOKEN, HttpCall, RegistryClient, parse_url
from puna.registry.download import RemoteFile
from puna.registry.retries import RefusalError, UnreachableError, host_of, quoted
from puna.store.manifests import DRAFT, PROJECTOR, UNREADABLE, WEIGHTS, Layer
from puna.store.names import DEFAULT_TAG, ModelName
from puna.util.text import decode_text

_HOSTS = ("hf.co", "huggingface.co")
_NO_ACCESS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)
_USUAL_QUANTISATIONS = ("Q4_K_M", "Q4_K_S", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0")
_QUANTISATION = re.compile(
    r"(?:^|[-._/])((?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|B?FP?16|FP?32|MXFP4(?:_MOE)?))(?=[-./]|$)"
)
# Among quantisations with the same number of bits, these endings go from better to worse.
_VARIANTS = ("K_XL", "K_L", "K_M", "K_S", "K", "NL", "M", "S", "XS", "XXS")
_DRAFT_HEAD = re.compile(r"(?:^|[-._])(?:mtp|eagle3|dflash|dspark)[-._]", re.IGNORECASE)
_BAD_TOKEN = re.compile(r"invalid credentials|invalid user token|expired", re.IGNORECASE)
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
    token = settings.hub_token or settings.older_hub_token
    home = settings.hub_home or settings.xdg_cache_home / "huggingface"
    path = settings.hub_token_path or home / "token"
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

    def choose(self) -> dict[str, list[str]]:
        """Picks the GGUFs for each media type, or none if the repo should be converted instead."""
        ggufs = [file for file in self.files if file.lower().endswith(".gguf")]
        projectors = [file for file in ggufs if "mmproj" in file.lower()]
        others = [file for file in ggufs if file not in projectors]
        models = [file for file in others if _has_name(file, self.name.tag)] or _models(others)
        if "config.json" in self.files and any(f.endswith(".safetensors") for f in self.files):
            # Beside a checkpoint, a GGUF counts only if its name has the wanted quantisation.
            models = _matching(list(filter(quantisation_of, models)), self.name.tag)
        if not models:
            return {}
        chosen = {WEIGHTS: self._weights(models)}
        if projectors:
            chosen[PROJECTOR] = [min(projectors, key=lambda file: quantisation_of(file) != "F16")]
        heads = [file for file in others if Path(file).name.lower().startswith("mtp-")]
        if heads and not _DRAFT_HEAD.search(Path(chosen[WEIGHTS][0]).name):
            kind = quantisation_of(chosen[WEIGHTS][0])
            best = min(heads, key=lambda file: (quantisation_of(file) != kind, _rank(file)))
            chosen[DRAFT] = [part.as_posix() for part in parts_of(Path(best))]
        return chosen

    def _weights(self, models: list[str]) -> list[str]:
        """Returns one file, or every part of a split GGUF in order."""
        if not (matches := _matching(models, self.name.tag)):
            tags = sorted({quantisation_of(file) or stem_of(Path(file)) for file in models})
            raise NotFoundError(
                f"model '{self.name}' not found: the repo's tags are {quoted(', '.join(tags))}"
            )
        parts = [part.as_posix() for part in parts_of(Path(matches[0]))]
        if missing := set(parts).difference(self.files):
            raise ModelFileError(
                f"cannot pull {self.name}: it is a split GGUF, and the repo lacks its part "
                f"{quoted(min(missing))}; pull another tag"
            )
        return parts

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


def _models(files: list[str]) -> list[str]:
    """Leaves out importance matrices and draft heads, which cannot run by themselves."""
    names = {file: Path(file).name.lower() for file in files}
    models = [
        file
        for file, name in names.items()
        if not _DRAFT_HEAD.match(name) and ("imatrix" not in name or quantisation_of(name))
    ]
    # If every name has a word such as MTP inside it, these are whole models that include the head.
    return [file for file in models if not _DRAFT_HEAD.search(names[file])] or models


def _has_name(file: str, tag: str) -> bool:
    path = Path(file)
    return tag.lower() in (name.lower() for name in (path.name, path.stem, stem_of(path)))


def _matching(files: list[str], tag: str) -> list[str]:
    """Returns the matches, best first. A tag is a quantisation or a file's name, in any case."""

    def matches(file: str) -> bool:
        kind = quantisation_of(file)
        return wanted in (kind, kind.removeprefix("UD-")) or _has_name(file, tag)

    wanted = {"FP16": "F16", "FP32": "F32"}.get(tag.upper(), tag.upper())
    return sorted(files if tag.lower() == DEFAULT_TAG else filter(matches, files), key=_rank)


def _rank(file: str) -> tuple[int, ...]:
    """The usual types come first, then the smallest of 4 bits or more, then the largest below."""
    kind = quantisation_of(file).removeprefix("UD-")
    digits, variant = re.search(r"\d+", kind), kind.partition("_")[2]
    bits = int(digits[0]) if digits else 0
    return (
        (*_USUAL_QUANTISATIONS, kind).index(kind),
        bits < 4,
        abs(bits - 4),
        (*_VARIANTS, variant).index(variant),
        stem_of(Path(file)) != Path(file).stem,  # One file is preferred to several parts.
        len(file),
    )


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
        if error.code == HTTPStatus.UNAUTHORIZED and _BAD_TOKEN.search(str(error)):
            raise UpstreamError(
                f"cannot pull {name}: the Hugging Face token is invalid or has expired; "
                "run `hf auth login` again as the server's user, or replace the server's HF_TOKEN"
            ) from None
        raise NotFoundError(
            f"model '{name}' not found: check the name, or if it is private or gated, "
            "start the server with HF_TOKEN set to a token that has access to it"
        ) from None
