"""Every setting, read from the environment, and the API key, which may be in a file."""

import ipaddress
import logging
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticUseDefault
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from puna.errors import PunaError
from puna.util.durations import parse_duration
from puna.util.text import decode_text

log = logging.getLogger(__name__)

# Clients and registries compare this with Ollama's numbers, so it is the version that Puna follows.
OLLAMA_VERSION = "0.33.0"
DEFAULT_PORT = 11434
MAX_SLOTS = 255  # llama.cpp allows 256 sequences, and snapshots need one of them.
_DEFAULT_MAX_REPLICAS = 4
_MAX_KEY_LENGTH = 4096
_MAX_KEY_FILE_BYTES = 2**16


def _refuse_port(port: str) -> None:
    raise ValueError(f"{port!r} is not a port")


@dataclass(frozen=True, slots=True)
class Address:
    host: str = "127.0.0.1"
    port: int = DEFAULT_PORT
    scheme: str = "http"
    path: str = ""

    @classmethod
    def parse(cls, text: str, *, on_bad_port: Callable[[str], None] = _refuse_port) -> "Address":
        """Read `[scheme://]host[:port][/path]`. A scheme changes the default port, as in Ollama."""
        scheme, _, rest = text.rpartition("://")
        authority, slash, path = rest.partition("/")
        host, colon, port = authority.rpartition(":")
        if not colon or _is_address(authority.strip("[]")):
            host, port = authority or "127.0.0.1", ""
        if port and not (port.isdecimal() and int(port) <= 65535):
            on_bad_port(port)
            port = ""
        default_port = {"http": 80, "https": 443}.get(scheme.lower(), DEFAULT_PORT)
        return cls(
            host.strip("[]"),  # An empty host, as in ":11434", means every interface.
            int(port) if port else default_port,
            scheme.lower() or "http",
            (slash + path).rstrip("/"),
        )

    @property
    def url(self) -> str:
        """Where a client on this machine finds the server."""
        host = "127.0.0.1" if self.host in ("", "0.0.0.0", "::") else self.host
        return f"{self.scheme}://{f'[{host}]' if ':' in host else host}:{self.port}{self.path}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


def _host_setting(text: str) -> Address:
    """As in Ollama, a bad port falls back to the default, and the host is kept."""

    def report(port: str) -> None:
        log.warning("OLLAMA_HOST=%r gets the default port, as %r is not a port", text, port)

    return Address.parse(text, on_bad_port=report)


def _capped_slots(slots: int) -> int:
    if slots > MAX_SLOTS:
        log.warning(
            "OLLAMA_NUM_PARALLEL=%d is more than the %d slots that Puna has", slots, MAX_SLOTS
        )
    return min(slots, MAX_SLOTS)


def _split_at(separators: str) -> BeforeValidator:
    def split(text: str) -> tuple[str, ...]:
        return tuple(filter(None, map(str.strip, re.split(f"[{separators}]", text))))

    return BeforeValidator(split)


def _unquoted(text: str) -> str:
    """Env files and cmd.exe's echo leave the quotes in a value."""
    return text.strip().strip("\"'").strip()


def _ray_address(text: str) -> str:
    if text.startswith("ray://"):
        raise ValueError("Ray Client cannot stream; run Puna on a node, and name the head's port")
    port = re.fullmatch(r"[^/]+:([0-9]{1,5})", text)
    if text != "auto" and not (port and int(port[1]) <= 65535):
        raise ValueError("it must be the head's host and port, such as 10.0.0.1:6379, or auto")
    return text


def _gpu_count(gpus: float) -> float:
    if gpus > 1 and not gpus.is_integer():
        raise ValueError("it must be a whole number, or a part of one GPU")
    return gpus


def is_off(text: str) -> bool:
    return text.lower() in ("0", "false", "f", "no", "n", "off")


def _debug_level(text: object) -> object:
    """Ollama has levels above 1, and Puna treats them all as "on"."""
    return int(text) > 0 if isinstance(text, str) and text.isdecimal() else text


def _folder(path: str | Path) -> Path:
    """Unlike `Path.expanduser`, this leaves `~x` as it is if there is no such user."""
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111


def _with_unit(text: object) -> str:
    """`2G` is 2 GiB, as in Docker. Checked here, because pydantic ignores what it cannot read."""
    size = "0" if is_off(str(text)) else str(text)
    if not re.fullmatch(r"(\d{0,30}\.)?\d{1,30}\s*[A-Za-z]*", size):
        raise ValueError("it must be a size, such as 512M or 20G")
    return f"{size}iB" if size.lower().endswith(tuple("kmgt")) else size


Folder = Annotated[Path, BeforeValidator(_folder)]
Seconds = Annotated[float, BeforeValidator(parse_duration)]
Size = Annotated[ByteSize, BeforeValidator(_with_unit)]


class _Environment(BaseSettings):
    model_config = SettingsConfigDict(frozen=True, case_sensitive=True)

    @model_validator(mode="before")
    @classmethod
    def _read_as_ollama_does(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Drops quotes and spaces. An empty value counts as unset, and so does 0 for some."""
        automatic = ("OLLAMA_NUM_PARALLEL", "OLLAMA_MAX_LOADED_MODELS", "OLLAMA_CONTEXT_LENGTH")
        texts = {name: _unquoted(str(value)) for name, value in values.items()}
        return {
            name: text
            for name, text in texts.items()
            if text and not (text == "0" and name in automatic)
        }

    @field_validator("*", mode="wrap")
    @classmethod
    def _refuse_only_our_own(
        cls, value: object, read: ValidatorFunctionWrapHandler, info: ValidationInfo
    ) -> object:
        """Ollama starts despite a bad setting, so existing compose files contain some."""
        try:
            return read(value)
        except ValidationError as error:
            name = str(cls.model_fields[str(info.field_name)].alias)
            if name.startswith("PUNA_"):
                raise
            log.warning("%s. Puna takes its default", _error_message(name, error))
            raise PydanticUseDefault from None


class LogSettings(_Environment):
    """Read first, so that an error in any other setting is reported in the log's format."""

    log_format: Annotated[Literal["text", "json"], BeforeValidator(str.lower)] = Field(
        "text", alias="PUNA_LOG_FORMAT"
    )


class ClientSettings(_Environment):
    """What a command needs to reach the server. A bad server setting must not stop a command."""

    address: Annotated[Address, NoDecode, BeforeValidator(_host_setting)] = Field(
        Address(), alias="OLLAMA_HOST", validate_default=False
    )
    given_api_key: str = Field("", alias="PUNA_API_KEY", repr=False)
    api_key_file: Folder | None = Field(None, alias="PUNA_API_KEY_FILE")

    @cached_property
    def api_key(self) -> str:
        """Empty if no key is set. The file is read only once, so it may be a pipe."""
        return read_api_key(self.given_api_key, self.api_key_file)


class Settings(LogSettings, ClientSettings):
    origins: Annotated[tuple[str, ...], NoDecode, _split_at(",")] = Field(
        (), alias="OLLAMA_ORIGINS", validate_default=False
    )
    models: Folder = Field(Path("~/.ollama/models"), alias="OLLAMA_MODELS")
    model_dirs: Annotated[tuple[Folder, ...], NoDecode, _split_at(os.pathsep)] = Field(
        (), alias="PUNA_MODEL_DIRS", validate_default=False
    )
    home: Folder = Field(Path("~/.puna"), alias="PUNA_HOME")
    slots: Annotated[int, AfterValidator(_capped_slots)] = Field(
        8, alias="OLLAMA_NUM_PARALLEL", ge=1
    )
    max_queue: int = Field(512, alias="OLLAMA_MAX_QUEUE", ge=0)
    max_loaded_models: int | None = Field(None, alias="OLLAMA_MAX_LOADED_MODELS", ge=1)
    context_length: int | None = Field(None, alias="OLLAMA_CONTEXT_LENGTH", ge=1)
    keep_alive: Seconds = Field(300, alias="OLLAMA_KEEP_ALIVE")
    flash_attention: bool | None = Field(None, alias="OLLAMA_FLASH_ATTENTION")
    kv_cache_type: Annotated[Literal["f16", "q8_0", "q4_0"], BeforeValidator(str.lower)] = Field(
        "f16", alias="OLLAMA_KV_CACHE_TYPE"
    )
    gpu_overhead: Size = Field(ByteSize(0), alias="OLLAMA_GPU_OVERHEAD")
    spread: bool = Field(False, alias="OLLAMA_SCHED_SPREAD")
    llm_library: str = Field("", alias="OLLAMA_LLM_LIBRARY")
    vulkan: bool | None = Field(None, alias="OLLAMA_VULKAN")
    load_timeout: Seconds = Field(300, alias="OLLAMA_LOAD_TIMEOUT")
    hang_timeout: Seconds = Field(30, alias="PUNA_HANG_TIMEOUT")
    drain_timeout: Seconds = Field(5, alias="PUNA_DRAIN_TIMEOUT", ge=0, le=86400)
    log_requests: bool = Field(False, alias="OLLAMA_DEBUG_LOG_REQUESTS")
    cache_ram: Size | None = Field(None, alias="PUNA_CACHE_RAM", validate_default=False)
    cache_disk: Size = Field(ByteSize(20 * 2**30), alias="PUNA_CACHE_DISK")
    cache_expiry: Seconds = Field(7 * 86400, alias="PUNA_CACHE_EXPIRY")
    cache_by_address: bool = Field(True, alias="PUNA_CACHE_BY_ADDRESS")
    transfer_streams: int | None = Field(None, alias="OLLAMA_MAX_TRANSFER_STREAMS", ge=0)
    stall_timeout: Seconds = Field(30, alias="PUNA_STALL_TIMEOUT", gt=0, le=86400)
    hub_endpoint: str = Field("https://huggingface.co", alias="HF_ENDPOINT")
    hub_offline: bool = Field(False, alias="HF_HUB_OFFLINE")
    hub_token: str = Field("", alias="HF_TOKEN", repr=False)
    older_hub_token: str = Field("", alias="HUGGING_FACE_HUB_TOKEN", repr=False)
    hub_token_path: Folder | None = Field(None, alias="HF_TOKEN_PATH")
    hub_home: Folder | None = Field(None, alias="HF_HOME")
    xdg_cache_home: Folder = Field(Path("~/.cache"), alias="XDG_CACHE_HOME")
    debug: Annotated[bool, BeforeValidator(_debug_level)] = Field(False, alias="OLLAMA_DEBUG")
    pull: Annotated[tuple[str, ...], NoDecode, _split_at(r",\s")] = Field(
        (), alias="PUNA_PULL", validate_default=False
    )
    ray_address: Annotated[str, AfterValidator(_ray_address)] = Field(
        "", alias="PUNA_RAY_ADDRESS", validate_default=False
    )
    min_replicas: int = Field(1, alias="PUNA_MIN_REPLICAS", ge=1)
    max_replicas: int | None = Field(None, alias="PUNA_MAX_REPLICAS")
    replica_cpus: int | None = Field(None, alias="PUNA_REPLICA_CPUS", ge=1)
    replica_gpus: Annotated[float, AfterValidator(_gpu_count)] | None = Field(
        None, alias="PUNA_REPLICA_GPUS", ge=0
    )
    scale_down_delay: Seconds = Field(300, alias="PUNA_SCALE_DOWN_DELAY", ge=0)

    @field_validator("max_replicas")
    @classmethod
    def _at_least_min_replicas(cls, value: int | None, info: ValidationInfo) -> int | None:
        if value is not None and value < (minimum := info.data.get("min_replicas", 1)):
            raise ValueError(f"it must be at least {minimum} (PUNA_MIN_REPLICAS)")
        return value

    @property
    def most_replicas(self) -> int:
        """The most replicas that one model may have, with the default filled in."""
        if not self.ray_address:
            return 1
        return self.max_replicas or max(self.min_replicas, _DEFAULT_MAX_REPLICAS)


SettingsT = TypeVar("SettingsT", bound=_Environment)


def load_settings() -> Settings:
    return _load(Settings)


def load_log_settings() -> LogSettings:
    return _load(LogSettings)


def load_client_settings() -> ClientSettings:
    return _load(ClientSettings)


def _load(settings_class: type[SettingsT]) -> SettingsT:
    try:
        return settings_class()  # type: ignore[call-arg, unused-ignore]
    except ValidationError as error:
        raise PunaError(_error_message(str(error.errors()[0]["loc"][0]), error)) from None


def read_api_key(given: str, file: Path | None) -> str:
    """Returns "" only if neither PUNA_API_KEY nor PUNA_API_KEY_FILE is set."""
    if file is None:
        return given and _checked_key(given, "PUNA_API_KEY")
    source = f"PUNA_API_KEY_FILE ({file})"
    try:
        with file.open("rb") as stream:
            text = decode_text(stream.read(_MAX_KEY_FILE_BYTES), source)
    except OSError as error:
        raise PunaError(f"{source} cannot be read: {error.strerror}") from None
    key = _checked_key(_unquoted(text), source)
    if given and given != key:
        raise PunaError(f"PUNA_API_KEY and {source} have different keys; set only one of them")
    return key


def _checked_key(key: str, source: str) -> str:
    if not key:
        raise PunaError(f"{source} is empty; put a key in it, or unset it to serve without one")
    if len(key.splitlines()) > 1:
        raise PunaError(f"{source} must be the key alone, on one line")
    if not (key.isascii() and key.isprintable() and len(key) <= _MAX_KEY_LENGTH):
        raise PunaError(
            f"{source} must be at most {_MAX_KEY_LENGTH} printable ASCII characters, "
            "or clients could not send it in a header"
        )
    return key


def _error_message(name: str, error: ValidationError) -> str:
    reason = error.errors()[0]["msg"].removeprefix("Value error, ")
    return f"{name}={os.environ.get(name)!r} is not valid: {reason}"
