"""A model as its manifest and small layers describe it, and the way back to those files."""

import json
import platform
from dataclasses import dataclass, field
from typing import Any

from puna.store.blobs import Blobs, parse_digest
from puna.types import Message

_MANIFEST_TYPE = "application/vnd.docker.distribution.manifest.v2+json"
_CONFIG_TYPE = "application/vnd.docker.container.image.v1+json"
_OLLAMA = "application/vnd.ollama.image."
WEIGHTS, PROJECTOR, ADAPTER = _OLLAMA + "model", _OLLAMA + "projector", _OLLAMA + "adapter"
_TEMPLATE, _SYSTEM, _LICENSE = _OLLAMA + "template", _OLLAMA + "system", _OLLAMA + "license"
_OLD_TEMPLATE, _PARAMETERS, _MESSAGES = _OLLAMA + "prompt", _OLLAMA + "params", _OLLAMA + "messages"
# Ollama refuses a model whose template is not Go, but ignores a layer that it does not know.
_JINJA_TEMPLATE = "application/vnd.puna.template.jinja.v1"
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


@dataclass(frozen=True, slots=True)
class Layer:
    media_type: str
    digest: str
    size: int
    parent: str = ""  # the model that it was inherited from

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "Layer":
        digest = parse_digest(entry["digest"])
        return cls(str(entry["mediaType"]), digest, int(entry["size"]), entry.get("from") or "")

    def to_json(self) -> dict[str, Any]:
        entry = {"mediaType": self.media_type, "digest": self.digest, "size": self.size}
        return entry | ({"from": self.parent} if self.parent else {})


@dataclass(frozen=True, slots=True)
class Manifest:
    config: Layer
    layers: list[Layer]

    @classmethod
    def parse(cls, data: bytes) -> "Manifest":
        document = json.loads(data)
        layers = [Layer.from_json(entry) for entry in document["layers"] or ()]
        return cls(Layer.from_json(document["config"]), layers)

    def serialize(self) -> bytes:
        return _json({
            "schemaVersion": 2,
            "mediaType": _MANIFEST_TYPE,
            "config": self.config.to_json(),
            "layers": [layer.to_json() for layer in self.layers],
        })  # fmt: skip

    @property
    def digests(self) -> set[str]:
        return {layer.digest for layer in (self.config, *self.layers)}

    @property
    def size(self) -> int:
        return sum(layer.size for layer in (self.config, *self.layers))


@dataclass(slots=True)
class Recipe:
    """All that a model is made of."""

    files: list[Layer] = field(
        default_factory=list
    )  # weights, and layers that are not ours to read
    config: dict[str, Any] = field(default_factory=dict)
    template: str = ""
    system: str = ""
    licenses: list[str] = field(default_factory=list)
    parameters: dict[str, Any] = field(default_factory=dict)
    messages: list[Message] = field(default_factory=list)

    def file(self, media_type: str) -> Layer | None:
        return next((layer for layer in self.files if layer.media_type == media_type), None)


def read_recipe(manifest: Manifest, blobs: Blobs) -> Recipe:
    def text(layer: Layer) -> str:
        return blobs.path(layer.digest).read_bytes().decode(errors="replace")

    recipe = Recipe(config=dict(json.loads(text(manifest.config))))
    for layer in manifest.layers:
        if layer.media_type in (_TEMPLATE, _OLD_TEMPLATE, _JINJA_TEMPLATE):
            recipe.template = text(layer)
        elif layer.media_type == _SYSTEM:
            recipe.system = text(layer)
        elif layer.media_type == _LICENSE:
            recipe.licenses.append(text(layer))
        elif layer.media_type == _PARAMETERS:
            recipe.parameters |= json.loads(text(layer)) or {}
        elif layer.media_type == _MESSAGES:
            recipe.messages += [
                Message(entry["role"].lower(), entry.get("content") or "")
                for entry in json.loads(text(layer)) or ()
            ]
        else:
            recipe.files.append(layer)
    return recipe


def write_recipe(recipe: Recipe, blobs: Blobs) -> Manifest:
    """Store the small layers, and give the manifest that names them."""

    def add(media_type: str, data: bytes) -> Layer:
        return Layer(media_type, blobs.add(data), len(data))

    messages = [{"role": message.role, "content": message.content} for message in recipe.messages]
    contents = [
        (_JINJA_TEMPLATE if "{%" in recipe.template else _TEMPLATE, recipe.template.encode()),
        (_SYSTEM, recipe.system.encode()),
        *((_LICENSE, text.encode()) for text in recipe.licenses),
        (_PARAMETERS, _json(recipe.parameters) if recipe.parameters else b""),
        (_MESSAGES, _json(messages) if messages else b""),
    ]
    layers = recipe.files + [add(media_type, data) for media_type, data in contents if data]
    config = recipe.config | {
        "architecture": _ARCHITECTURES.get(platform.machine(), platform.machine()),
        "os": platform.system().lower(),
        "rootfs": {"type": "layers", "diff_ids": [layer.digest for layer in layers]},
    }
    return Manifest(add(_CONFIG_TYPE, _json(config)), layers)


def _json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()
