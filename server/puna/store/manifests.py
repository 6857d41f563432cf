"""Reads and writes a model's manifest and its small layers, such as the template."""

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

MANIFEST_TYPE = "application/vnd.docker.distribution.manifest.v2+json"
LIST_TYPE = "application/vnd.ollama.manifest.list.v2+json"
_KNOWN_KINDS = (MANIFEST_TYPE, "application/vnd.oci.image.manifest.v1+json")
_CONFIG_TYPE = "application/vnd.docker.container.image.v1+json"
_OLLAMA = "application/vnd.ollama.image."
WEIGHTS, PROJECTOR, ADAPTER = _OLLAMA + "model", _OLLAMA + "projector", _OLLAMA + "adapter"
DRAFT = _OLLAMA + "draft"
_TEMPLATE, _SYSTEM, _LICENSE = _OLLAMA + "template", _OLLAMA + "system", _OLLAMA + "license"
_OLD_TEMPLATE, _PARAMETERS, _MESSAGES = _OLLAMA + "prompt", _OLLAMA + "params", _OLLAMA + "messages"
# Ollama refuses a model whose template is not Go, but ignores a layer that it does not know.
_JINJA_TEMPLATE = "application/vnd.puna.template.jinja.v1"
WEIGHTS_PATH = "application/vnd.puna.weights.path.v1"
KEPT = "application/vnd.puna.kept.v1"
# These layers are not part of a model. They name blobs that Ollama 0.24 would otherwise prune.
_KEEP_ONLY_TYPES = (MANIFEST_TYPE, LIST_TYPE, KEPT)
# Configs and the User-Agent use Go's names for this machine.
GOARCH = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
GOOS = platform.system().lower()
_MAX_TEXT_BYTES = 64 * 2**20
_MESSAGE_TEXT_FIELDS = ("thinking", "tool_name", "tool_call_id")

# What reading a damaged manifest, or one of its small layers, can raise.
UNREADABLE = (
    OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError,
    PunaError,
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class Layer:
    media_type: str
    digest: str
    size: int
    parent: str = ""  # The layer was inherited from this model.
    name: str = ""  # In an MLX model, this names a tensor.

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
    is_of_known_kind: bool = True  # An unknown kind may refer to blobs in other ways too.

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
        """The manifest without the layers that only keep blobs from being pruned."""
        own = [layer for layer in self.layers if layer.media_type not in _KEEP_ONLY_TYPES]
        return replace(self, layers=own)

    @property
    def digests(self) -> set[str]:
        return {layer.digest for layer in (self.config, *self.layers)}

    @property
    def size(self) -> int:
        return sum(layer.size for layer in (self.config, *self.layers))


@dataclass(slots=True)
class Recipe:
    """A model's contents: its small layers parsed, and its large ones by digest."""

    files: list[Layer] = field(default_factory=list)  # These are weights and unparsed layers.
    config: dict[str, Any] = field(default_factory=dict)
    template: str = ""
    system: str = ""
    licenses: list[str] = field(default_factory=list)
    parameters: dict[str, Any] = field(default_factory=dict)
    messages: list[Message] = field(default_factory=list)
    in_place: Path | None = None  # Weights outside the store are here, or their first part is.

    def file(self, media_type: str) -> Layer | None:
        return next((layer for layer in self.files if layer.media_type == media_type), None)

    @property
    def weights(self) -> list[Layer]:
        """A split GGUF has one layer for each part."""
        return [layer for layer in self.files if layer.media_type == WEIGHTS]

    @property
    def drafts(self) -> list[Layer]:
        return [layer for layer in self.files if layer.media_type == DRAFT]


@dataclass(frozen=True, slots=True)
class StoredModel:
    name: ModelName  # It is spelt as on disk.
    path: Path  # This is the manifest, or the GGUF if there is no manifest.
    stamps: tuple[Stamp, ...]  # `path` comes first, then every other file that affects the name.
    digest: str  # In bare hex. It is the manifest's digest, unless the weights are in place.
    size: int
    recipe: Recipe

    @property
    def modified_at(self) -> float:
        return self.stamps[0].modified_ns / 1e9

    def is_current(self) -> bool:
        """Whether the name still means this model. It is cheap enough for every request."""
        return all(stamp.is_current() for stamp in self.stamps)


def read_small(path: Path) -> bytes:
    if path.stat().st_size > _MAX_TEXT_BYTES:
        raise ValueError(f"{path} is over {_MAX_TEXT_BYTES >> 20} MiB")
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
    """Store the small layers, and return the manifest that names them."""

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
    if any(len(data) > _MAX_TEXT_BYTES for _, data in contents):
        raise BadRequestError(
            f"a model's messages, or any of its texts, may take at most {_MAX_TEXT_BYTES >> 20} MiB"
        )
    layers = recipe.files + [add(media_type, data) for media_type, data in contents if data]
    config = recipe.config | {
        "architecture": GOARCH,
        "os": GOOS,
        "rootfs": {"type": "layers", "diff_ids": [layer.digest for layer in layers]},
    }
    return Manifest(add(_CONFIG_TYPE, compact_json(config)), layers)


def message_to_json(message: Message) -> dict[str, Any]:
    optional = {key: getattr(message, key) for key in _MESSAGE_TEXT_FIELDS} | {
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
    thinking, tool_name, tool_call_id = (str(entry.get(key) or "") for key in _MESSAGE_TEXT_FIELDS)
    return Message(
        entry["role"].lower(),
        entry.get("content") or "",
        thinking,
        tuple(map(_tool_call_from_json, entry.get("tool_calls") or ())),
        tool_name,
        tool_call_id,
        tuple(map(b64decode, entry.get("images") or ())),
    )


def _tool_call_from_json(entry: dict[str, Any]) -> ToolCall:
    function = entry["function"]
    return ToolCall(
        str(function.get("name") or ""),
        dict(function.get("arguments") or {}),
        str(entry.get("id") or ""),
        int(function.get("index") or 0),
    )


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
