"""A model as its manifest and small layers describe it, and the way back to those files."""

import json
import os
import platform
from base64 import b64decode, b64encode
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from puna.errors import BadRequestError, PunaError
from puna.gguf.header import Header
from puna.messages.conversation import Message, ToolCall
from puna.store.blobs import Blobs, parse_digest
from puna.store.names import ModelName
from puna.util.stamps import Stamp

_TEXTS = ("thinking", "tool_name", "tool_call_id")

MANIFEST_TYPE = "application/vnd.docker.distribution.manifest.v2+json"
LIST_TYPE = "application/vnd.ollama.manifest.list.v2+json"
_KNOWN_KINDS = (MANIFEST_TYPE, "application/vnd.oci.image.manifest.v1+json")
_CONFIG_TYPE = "application/vnd.docker.container.image.v1+json"
_OLLAMA = "application/vnd.ollama.image."
WEIGHTS, PROJECTOR, ADAPTER = _OLLAMA + "model", _OLLAMA + "projector", _OLLAMA + "adapter"
_TEMPLATE, _SYSTEM, _LICENSE = _OLLAMA + "template", _OLLAMA + "system", _OLLAMA + "license"
_OLD_TEMPLATE, _PARAMETERS, _MESSAGES = _OLLAMA + "prompt", _OLLAMA + "params", _OLLAMA + "messages"
# Ollama refuses a model whose template is not Go, but ignores a layer that it does not know.
_JINJA_TEMPLATE = "application/vnd.puna.template.jinja.v1"
WEIGHTS_PATH = "application/vnd.puna.weights.path.v1"
KEPT = "application/vnd.puna.kept.v1"
# These are no part of a model. They name blobs that Ollama 0.24 would otherwise prune.
_KEEPING = (MANIFEST_TYPE, LIST_TYPE, KEPT)
# This machine, as Go names it.
GOARCH = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
GOOS = platform.system().lower()
_LARGEST_TEXT = 64 * 2**20

# What reading a damaged manifest, or one of its small layers, can raise.
UNREADABLE = (
    OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError,
    PunaError,
)  # fmt: skip


def message_to_json(message: Message) -> dict[str, Any]:
    optional = {key: getattr(message, key) for key in _TEXTS} | {
        "images": [b64encode(image).decode() for image in message.images],
        "tool_calls": [
            ({"id": call.id} if call.id else {})
            | {"function": {"index": call.index, "name": call.name, "arguments": call.arguments}}
            for call in message.tool_calls
        ],
    }
    entry = {"role": message.role, "content": message.content}
    return entry | {key: value for key, value in optional.items() if value}


def message_from_json(entry: dict[str, Any]) -> Message:
    thinking, tool_name, tool_call_id = (str(entry.get(key) or "") for key in _TEXTS)
    return Message(
        entry["role"].lower(),
        entry.get("content") or "",
        thinking,
        tuple(map(_call, entry.get("tool_calls") or ())),
        tool_name,
        tool_call_id,
        tuple(map(b64decode, entry.get("images") or ())),
    )


def _call(entry: dict[str, Any]) -> ToolCall:
    function = entry["function"]
    return ToolCall(
        str(function.get("name") or ""),
        dict(function.get("arguments") or {}),
        str(entry.get("id") or ""),
        int(function.get("index") or 0),
    )


@dataclass(frozen=True, slots=True)
class Layer:
    media_type: str
    digest: str
    size: int
    parent: str = ""  # the model that it was inherited from
    name: str = ""  # of a tensor, in an MLX model

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "Layer":
        digest = parse_digest(entry["digest"])
        if not 0 <= (size := int(entry["size"])) < 2**56:
            raise ValueError(f"{digest} has an impossible size")
        parent, name = (str(entry.get(key) or "") for key in ("from", "name"))
        return cls(str(entry["mediaType"]), digest, size, parent, name)

    def to_json(self) -> dict[str, Any]:
        entry = {"mediaType": self.media_type, "digest": self.digest, "size": self.size}
        optional = {"from": self.parent, "name": self.name}
        return entry | {key: text for key, text in optional.items() if text}


@dataclass(frozen=True, slots=True)
class Manifest:
    config: Layer
    layers: list[Layer]
    is_of_known_kind: bool = True  # else it may name blobs in some other way too

    @classmethod
    def parse(cls, data: bytes) -> "Manifest":
        document = json.loads(data)
        layers = [Layer.from_json(entry) for entry in document["layers"] or ()]
        is_of_known_kind = (
            document.get("schemaVersion", 2) == 2
            and (document.get("mediaType") or MANIFEST_TYPE) in _KNOWN_KINDS
            and not document.get("manifests")
        )
        return cls(Layer.from_json(document["config"]), layers, is_of_known_kind)

    def serialize(self) -> bytes:
        return compact_json({
            "schemaVersion": 2,
            "mediaType": MANIFEST_TYPE,
            "config": self.config.to_json(),
            "layers": [layer.to_json() for layer in self.layers],
        })  # fmt: skip

    @property
    def runnable(self) -> "Manifest":
        """Without the layers that make it a stand-in."""
        own = [layer for layer in self.layers if layer.media_type not in _KEEPING]
        return replace(self, layers=own)

    @property
    def digests(self) -> set[str]:
        return {layer.digest for layer in (self.config, *self.layers)}

    @property
    def size(self) -> int:
        return sum(layer.size for layer in (self.config, *self.layers))


@dataclass(slots=True)
class Recipe:
    """All that a model is made of."""

    files: list[Layer] = field(default_factory=list)  # weights, and layers that we do not read
    config: dict[str, Any] = field(default_factory=dict)
    template: str = ""
    system: str = ""
    licenses: list[str] = field(default_factory=list)
    parameters: dict[str, Any] = field(default_factory=dict)
    messages: list[Message] = field(default_factory=list)
    in_place: Path | None = None  # weights that lie outside the store; of a split, the first part

    def file(self, media_type: str) -> Layer | None:
        return next((layer for layer in self.files if layer.media_type == media_type), None)

    @property
    def weights(self) -> list[Layer]:
        """Several, if they are the parts of a split GGUF."""
        return [layer for layer in self.files if layer.media_type == WEIGHTS]


@dataclass(frozen=True, slots=True)
class StoredModel:
    name: ModelName  # as it is spelt on disk
    path: Path  # of the manifest, or of the GGUF if there is none
    stamps: tuple[Stamp, ...]  # of `path`, and then of all else that decides what the name means
    digest: str  # in bare hex: of the variant's manifest, unless the weights are in place
    size: int
    recipe: Recipe

    @property
    def modified_at(self) -> float:
        return self.stamps[0].modified_ns / 1e9

    def is_current(self) -> bool:
        """Whether the name still means this. Quick enough for every request."""
        return all(stamp.is_current() for stamp in self.stamps)


def read_small(path: Path) -> bytes:
    if path.stat().st_size > _LARGEST_TEXT:
        raise ValueError(f"{path} is over {_LARGEST_TEXT >> 20} MiB")
    return path.read_bytes()


def read_recipe(manifest: Manifest, blobs: Blobs) -> Recipe:
    def text(layer: Layer) -> str:
        return read_small(blobs.path(layer.digest)).decode(errors="replace")

    recipe = Recipe(config=dict(json.loads(text(manifest.config))))
    for layer in manifest.runnable.layers:
        if layer.media_type in (_TEMPLATE, _OLD_TEMPLATE, _JINJA_TEMPLATE):
            recipe.template = text(layer)
        elif layer.media_type == _SYSTEM:
            recipe.system = text(layer)
        elif layer.media_type == _LICENSE:
            recipe.licenses.append(text(layer))
        elif layer.media_type == _PARAMETERS:
            recipe.parameters |= json.loads(text(layer)) or {}
        elif layer.media_type == _MESSAGES:
            recipe.messages += map(message_from_json, json.loads(text(layer)) or ())
        elif layer.media_type == WEIGHTS_PATH:
            recipe.in_place = Path(os.fsdecode(read_small(blobs.path(layer.digest))))
        else:
            recipe.files.append(layer)
    return recipe


def write_recipe(recipe: Recipe, blobs: Blobs) -> Manifest:
    """Store the small layers, and give the manifest that names them."""

    def add(media_type: str, data: bytes) -> Layer:
        return Layer(media_type, blobs.add(data), len(data))

    messages = list(map(message_to_json, recipe.messages))
    contents = [
        (WEIGHTS_PATH, os.fsencode(recipe.in_place or "")),
        (_JINJA_TEMPLATE if "{%" in recipe.template else _TEMPLATE, recipe.template.encode()),
        (_SYSTEM, recipe.system.encode()),
        *((_LICENSE, text.encode()) for text in recipe.licenses),
        (_PARAMETERS, compact_json(recipe.parameters) if recipe.parameters else b""),
        (_MESSAGES, compact_json(messages) if messages else b""),
    ]
    if any(len(data) > _LARGEST_TEXT for _, data in contents):
        raise BadRequestError(
            f"a model's messages, or any of its texts, may take at most {_LARGEST_TEXT >> 20} MiB"
        )
    layers = recipe.files + [add(media_type, data) for media_type, data in contents if data]
    config = recipe.config | {
        "architecture": GOARCH,
        "os": GOOS,
        "rootfs": {"type": "layers", "diff_ids": [layer.digest for layer in layers]},
    }
    return Manifest(add(_CONFIG_TYPE, compact_json(config)), layers)


def compact_json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def describe_weights(header: Header) -> dict[str, Any]:
    return {
        "model_format": "gguf",
        "model_family": header.architecture,
        "model_families": [header.architecture],
        "model_type": _rounded_count(header.parameter_count),
        "file_type": header.file_type,
    }


def _rounded_count(count: int) -> str:
    for unit, size, digits in (("B", 10**9, 1), ("M", 10**6, 2), ("K", 10**3, 0)):
        if count >= size:
            return f"{count / size:.{digits if count % size else 0}f}{unit}"
    return str(count)
