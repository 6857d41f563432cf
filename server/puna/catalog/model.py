"""What is known of a model without loading it: its weights, vision, adapters and pooling."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from puna.errors import ModelFileError
from puna.gguf.checks import check_adapter, takes_one_image, why_no_vision
from puna.gguf.header import MEAN_POOLING, RANK_POOLING, TEXT_POOLINGS, Header, read_header
from puna.gguf.ollama_layouts import PROJECTOR_SUFFIX, OllamaLayout, find_ollama_layout
from puna.messages.embed import EmbeddingSetup, Matrix
from puna.messages.generate import Adapter
from puna.messages.worker import DraftFile, ProjectorFile, Weights
from puna.store.blobs import Blobs
from puna.store.manifests import ADAPTER, PROJECTOR, Recipe, StoredModel

_LAST_TOKEN_POOLING = 3
POOLING_NAMES = {1: "mean", 2: "first token", 3: "last token", 4: "rank"}


@dataclass(frozen=True, slots=True)
class Model:
    stored: StoredModel
    header: Header  # This describes the stored file, with the tensors of all its parts.
    weights: Weights  # llama.cpp loads these. For a file in Ollama's layout, it is the translation.
    repairs: list[str]  # Each is a warning about something that Puna works around.
    end_tokens: frozenset[int]  # The file lists these, but llama.cpp does not read the list.
    ollama_layout: OllamaLayout | None
    vision: "VisionSupport"
    adapters: tuple[Adapter, ...]
    adapter_error: str
    split_blobs: tuple[Path, ...] = ()  # A split GGUF in the store has these parts, in order.
    draft: "Draft | None" = None

    @property
    def name(self) -> str:
        return str(self.stored.name)

    @property
    def loaded_architecture(self) -> str:
        """The prefix of the keys that llama.cpp reads, which a translation may have changed."""
        translation = self.ollama_layout and self.ollama_layout.translation
        return translation.architecture_of(self.header) if translation else self.header.architecture

    @property
    def recipe(self) -> Recipe:
        return self.stored.recipe


@dataclass(frozen=True, slots=True)
class Draft:
    """A draft that suits its model. The fields mean what they do in `Model`."""

    header: Header
    file: DraftFile
    ollama_layout: OllamaLayout | None
    split_blobs: tuple[Path, ...]


@dataclass(frozen=True, slots=True)
class VisionSupport:
    """A projector, or else the reason why a model takes no images."""

    projector: ProjectorFile | None = None
    lack: str = "it has no vision projector"
    takes_one_image: bool = False
    source: Path | None = None  # If the projector is a translation, it is made from this file.


def find_vision_support(
    recipe: Recipe,
    header: Header,
    weights: Weights,
    blobs: Blobs,
    place_for: Callable[[Path, str], Path],
) -> VisionSupport:
    layer = recipe.file(PROJECTOR)
    if not layer:
        has_tower = f"{header.architecture}.vision.block_count" in header.metadata
        return _vision_within(header, weights) if has_tower else VisionSupport()
    try:
        header = read_header(blobs.path(layer.digest))
    except (ModelFileError, OSError) as error:
        return VisionSupport(lack=f"its projector {_describe(error)}; pull or create it again")
    if lack := why_no_vision(header):
        return VisionSupport(lack=lack)
    if (layout := find_ollama_layout(header)) and layout.translation:
        identity = f"{layer.digest}+v{layout.translation.version}"
        copy = ProjectorFile(place_for(header.path, identity), identity, layer.size)
        return VisionSupport(copy, "", source=header.path)
    return VisionSupport(
        ProjectorFile(header.path, layer.digest, layer.size), "", takes_one_image(header)
    )


def _vision_within(header: Header, weights: Weights) -> VisionSupport:
    """Ollama keeps the vision tensors among the weights, and llama.cpp needs them in a file."""
    ollama_layout = find_ollama_layout(header)
    translation = (
        ollama_layout and ollama_layout.translation and ollama_layout.translation.projector
    )
    if not translation:
        return VisionSupport(
            lack="its vision tensors are in Ollama's own layout, which Puna cannot translate; "
            "pull a GGUF of it that was made for llama.cpp, with its mmproj"
        )
    try:
        size = sum(tensor.size for tensor in translation.plan(header).tensors)
    except ModelFileError as error:
        return VisionSupport(lack=f"its vision tensors cannot be translated, as {error}")
    identity = f"v{translation.version}"
    path = weights.path.with_suffix(f".{identity}{PROJECTOR_SUFFIX}")
    return VisionSupport(ProjectorFile(path, identity, size), "", source=header.path)


def adapters_of(recipe: Recipe, blobs: Blobs) -> tuple[Adapter, ...]:
    layers = (layer for layer in recipe.files if layer.media_type == ADAPTER)
    return tuple(Adapter(blobs.path(layer.digest), layer.digest) for layer in layers)


def find_adapter_error(adapters: tuple[Adapter, ...], weights: Header) -> str:
    """Return why an adapter cannot be applied, in words that follow "its adapter", or ""."""
    if adapters and weights.is_reranker:  # llama.cpp would not apply it to the classifier.
        return "is on a reranker, which takes none"
    try:
        for adapter in adapters:
            check_adapter(read_header(adapter.path), weights)
    except (ModelFileError, OSError) as error:
        return _describe(error)
    return ""


def _describe(error: ModelFileError | OSError) -> str:
    return f"cannot be read ({error.strerror})" if isinstance(error, OSError) else str(error)


def find_pooling(header: Header) -> tuple[EmbeddingSetup, list[str]]:
    """Return how the model pools its tokens, with a warning for each thing that the file lacks."""
    if header.is_reranker:
        template = header.text("tokenizer.chat_template.rerank")
        lack = missing_head(header)
        warnings = [f"This model cannot rank: {lack}."] if lack else []
        return EmbeddingSetup(RANK_POOLING, template, _segments(header)), warnings
    if header.pooling in TEXT_POOLINGS:
        return EmbeddingSetup(header.pooling), []
    if header.is_embedder:
        warning = "This GGUF names no pooling, so a text's vector is the mean of its tokens'."
        return EmbeddingSetup(MEAN_POOLING), [warning]
    warning = (
        "This model was not trained to embed, so a text's vector is only the state of its last "
        "token. An embedding model is faster, and gives better search results."
    )
    return EmbeddingSetup(_LAST_TOKEN_POOLING), [warning]


def _is_plain_bert(header: Header) -> bool:
    return header.architecture == header.text("tokenizer.ggml.model") == "bert"


def _segments(header: Header) -> tuple[Matrix, Matrix] | None:
    if not _is_plain_bert(header) or header.integer("split.count", 1) > 1:
        return None
    tokens, segments = _matrix(header, "token_embd.weight"), _matrix(header, "token_types.weight")
    return (tokens, segments) if tokens and segments else None


def _matrix(header: Header, name: str) -> Matrix | None:
    tensor = header.tensor(name)
    if not (tensor and len(tensor.shape) == 2 and tensor.shape[1] > 1):
        return None
    return Matrix(header.data_start + tensor.offset, tensor.shape[1], tensor.size, tensor.kind)


def missing_head(header: Header) -> str:
    """Return why a reranker's scores would not be the trained model's, or "" if they would."""
    if not (header.tensor("cls.weight") or header.tensor("cls.output.weight")):
        part = "its classifier (cls.*)"
    elif _is_plain_bert(header) and not header.tensor("cls.weight"):
        part = "BERT's pooler (cls.weight)"
    else:
        return ""
    return f"its GGUF lacks {part}; pull or create it from its safetensors, or get another GGUF"
