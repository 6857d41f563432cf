"""What a new model starts from: a stored model, uploaded GGUFs, or an uploaded checkpoint."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from puna.catalog.model import adapters_of, find_adapter_error
from puna.errors import BadRequestError, ModelFileError, NotFoundError
from puna.gguf.checks import is_projector
from puna.gguf.drafts import is_only_heads
from puna.gguf.header import TENSOR_TYPES, USUAL_ALIGNMENT, Header, read_header
from puna.gguf.ollama_layouts import OllamaLayout, find_ollama_layout
from puna.gguf.splits import as_one, read_parts, read_stored_parts, read_whole_header
from puna.messages.convert import GgufParts, UploadedCheckpoint
from puna.store.blobs import Blobs, parse_digest
from puna.store.manifests import ADAPTER, DRAFT, PROJECTOR, WEIGHTS, Layer, Recipe
from puna.store.names import ModelName
from puna.store.store import Store

# `ollama create` sends these with whatever weights it finds in a folder.
_COMPANION_ENDINGS = (".json", ".jinja", "tokenizer.model")
_PICKLE_ENDINGS = (".pth", ".pt")
_PEFT_ENDINGS = (".safetensors", "adapter_model.bin")
_BLOCK_TYPES = {kind for kind, (_, block_values, _) in TENSOR_TYPES.items() if block_values > 1}


@dataclass(frozen=True, slots=True)
class ModelSource:
    recipe: Recipe  # It has no weights yet if they must be converted or joined.
    parts: list[Header] = field(default_factory=list)
    checkpoint: UploadedCheckpoint | None = None
    warnings: list[str] = field(default_factory=list)
    is_stored: bool = False

    def to_convert(self, quantize: str) -> UploadedCheckpoint | GgufParts | None:
        """Return the converter's input, or None if the weights can be stored as they are."""
        if self.checkpoint or not self.parts:
            return self.checkpoint
        if not quantize and len(self.parts) == 1:
            return None
        return self.gguf_parts()

    def gguf_parts(self) -> GgufParts:
        return GgufParts(
            [part.path for part in self.parts],
            sum(part.parameter_count for part in self.parts),
            self.parts[0].integer("general.alignment", USUAL_ALIGNMENT) != USUAL_ALIGNMENT,
        )

    def layout_to_translate(self) -> OllamaLayout | None:
        """llama.cpp quantises only what it can load. Raises if there is no translation."""
        ollama_layout = find_ollama_layout(self.parts[0]) if self.parts else None
        if ollama_layout and not ollama_layout.translation:
            raise ModelFileError(f"quantize: {ollama_layout.refusal}")
        return ollama_layout

    def has_tower_to_translate(self, ollama_layout: OllamaLayout) -> bool:
        """Whether the vision tower is inside the weights, and no projector file replaces it."""
        header = self.parts[0]
        has_tower = f"{header.architecture}.vision.block_count" in header.metadata
        can_translate = bool(ollama_layout.translation and ollama_layout.translation.projector)
        return has_tower and can_translate and not self.recipe.file(PROJECTOR)

    def quantization_left(self, asked: str) -> str:
        """Return the type to quantise to, or "" if the weights have that type already."""
        if not (asked and self.parts):
            return asked
        if asked.upper() == self.parts[0].file_type:
            return ""
        for tensor in (tensor for part in self.parts for tensor in part.tensors):
            if tensor.kind in _BLOCK_TYPES:
                named = self.parts[0].file_type
                raise BadRequestError(
                    "quantize: quantization is only supported for F16, BF16 and F32 models, and "
                    f"this one is {tensor.type_name if named == 'unknown' else named}; "
                    "start from its 16-bit GGUF or its safetensors"
                )
        return asked


def stored_source(store: Store, name: ModelName, *, with_header: bool) -> ModelSource:
    base = store.read(name)
    files = [replace(layer, parent=str(base.name)) for layer in base.recipe.files]
    recipe = replace(base.recipe, files=files)
    if not with_header:
        return ModelSource(recipe, is_stored=True)
    if recipe.in_place:
        return ModelSource(recipe, read_parts(recipe.in_place), is_stored=True)
    if not (paths := [store.blobs.path(layer.digest) for layer in recipe.weights]):
        raise ModelFileError(f"model '{name}' has no GGUF weights")
    try:
        return ModelSource(recipe, read_stored_parts(paths), is_stored=True)
    except (ModelFileError, FileNotFoundError) as error:
        cause = "is missing" if isinstance(error, OSError) else error
        raise ModelFileError(
            f"the weights file of '{name}' {cause}; pull or create it again"
        ) from None


def uploaded_source(
    blobs: Blobs, files: Mapping[str, str], *, is_draft: bool = False
) -> ModelSource:
    _require_uploaded(blobs, files)
    if not any(name.lower().endswith(".safetensors") for name in files):
        return _gguf_source(blobs, files, is_draft=is_draft)
    if ggufs := [name for name in files if name.lower().endswith(".gguf")]:
        raise BadRequestError(f"{ggufs[0][:200]!r} cannot be combined with safetensors")
    paths = {name: blobs.path(digest) for name, digest in files.items()}
    return ModelSource(Recipe(), checkpoint=UploadedCheckpoint(paths))


def with_projector(source: ModelSource, blobs: Blobs, files: Mapping[str, str]) -> ModelSource:
    """A stored model takes a projector from the files, in place of its own, and nothing else."""
    unused = set(files)
    for name, digest in files.items():
        with suppress(ModelFileError, FileNotFoundError):
            if is_projector(header := read_header(blobs.path(digest))):
                kept = [layer for layer in source.recipe.files if layer.media_type != PROJECTOR]
                layers = [*kept, _layer(PROJECTOR, digest, header)]
                source = replace(source, recipe=replace(source.recipe, files=layers))
                unused.remove(name)
                break
    reason = "beside `from`, only one uploaded projector counts"
    return replace(source, warnings=_not_used(unused, reason))


def with_adapters(source: ModelSource, blobs: Blobs, files: Mapping[str, str]) -> ModelSource:
    """Add these adapters to any that the source already has."""
    _require_uploaded(blobs, files)
    if peft := next((name for name in files if name.lower().endswith(_PEFT_ENDINGS)), None):
        raise ModelFileError(
            f"{peft[:200]!r} is not a GGUF; convert the adapter with llama.cpp's "
            "convert_lora_to_gguf.py"
        )
    layers = list(source.recipe.files)
    for name, digest in files.items():
        try:
            layer = _layer(ADAPTER, digest, read_header(blobs.path(digest)))
        except ModelFileError as error:
            raise ModelFileError(f"{name[:200]!r} {error}") from None
        if not any((each.media_type, each.digest) == (ADAPTER, layer.digest) for each in layers):
            layers.append(layer)
    return replace(source, recipe=replace(source.recipe, files=layers))


def check_adapters(source: ModelSource, blobs: Blobs, converted: Header | None = None) -> None:
    """A checkpoint's adapters are checked only once its `converted` header is known."""
    adapters = adapters_of(source.recipe, blobs)
    weights = (converted or whole_header(source, blobs)) if adapters else None
    if weights and (cause := find_adapter_error(adapters, weights)):
        raise ModelFileError(f"the adapter {cause}")


def whole_header(source: ModelSource, blobs: Blobs) -> Header | None:
    if source.parts:
        return as_one(source.parts)
    if source.recipe.in_place:
        return read_whole_header(source.recipe.in_place)
    paths = [blobs.path(layer.digest) for layer in source.recipe.weights]
    return as_one(read_stored_parts(paths)) if paths and all(map(Path.is_file, paths)) else None


def _require_uploaded(blobs: Blobs, files: Mapping[str, str]) -> None:
    for digest in files.values():
        if not blobs.has(digest):
            raise NotFoundError(f"{digest} not found; upload it to /api/blobs first")


def _media_type(header: Header) -> str:
    if header.text("general.type") == "adapter":
        return ADAPTER
    return PROJECTOR if is_projector(header) else WEIGHTS


def _layer(media_type: str, digest: str, header: Header) -> Layer:
    return Layer(media_type, parse_digest(digest), header.path.stat().st_size)


def _gguf_source(blobs: Blobs, files: Mapping[str, str], *, is_draft: bool) -> ModelSource:
    layers, parts, unused = [], [], []
    for name, digest in files.items():
        try:
            header = read_header(blobs.path(digest))
        except ModelFileError as error:
            if not name.lower().endswith(_COMPANION_ENDINGS):
                raise _not_weights(name, error) from None
            unused.append(name)
            continue
        is_whole = header.integer("split.count", 1) <= 1
        media_type = _media_type(header) if is_whole else WEIGHTS
        if is_whole and is_only_heads(header) and not is_draft:
            media_type = DRAFT
        if media_type == WEIGHTS:
            parts.append(header)
        if is_whole:
            layers.append(_layer(media_type, digest, header))
    warnings = _not_used(unused, "a GGUF describes itself")
    return ModelSource(Recipe(layers), _one_model(parts), warnings=warnings)


def _not_used(names: Collection[str], reason: str) -> list[str]:
    shown = ", ".join(map(repr, sorted(names)))[:200]
    return [f"{reason}, so these files are not used: {shown}"] if names else []


def _not_weights(name: str, error: ModelFileError) -> ModelFileError:
    if "pytorch_model" in name.lower() or name.lower().endswith(_PICKLE_ENDINGS):
        return ModelFileError(
            f"{name[:200]!r} is a PyTorch pickle, which Puna does not read: "
            "save the model as safetensors, or get a GGUF of it"
        )
    return ModelFileError(f"{name[:200]!r} {error}")


def _one_model(parts: list[Header]) -> list[Header]:
    """Return a lone GGUF, or every part of a split one in order. Refuse anything else."""
    counts = {max(1, part.integer("split.count", 1)) for part in parts}
    if len(counts) != 1 or (counts == {1} and len(parts) > 1):
        raise BadRequestError(f"one GGUF must be the model, but {len(parts)} are")
    if (count := counts.pop()) == 1:
        return parts
    parts = sorted(parts, key=lambda part: part.integer("split.no", 0))
    numbers = [part.integer("split.no", 0) + 1 for part in parts]
    if len(parts) != count or numbers != list(range(1, count + 1)):
        raise BadRequestError(
            f"this GGUF is split into {count} parts, and each is needed once, but those given are "
            f"numbered {', '.join(map(str, numbers))[:200]}; name the folder that holds them all"
        )
    tensor_count = sum(len(part.tensors) for part in parts)
    if any(part.integer("split.tensors.count", tensor_count) != tensor_count for part in parts):
        raise BadRequestError("these parts do not all belong to one split GGUF")
    return parts
