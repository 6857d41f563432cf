"""The files that a model has beside its weights: a vision projector, and LoRA adapters."""

from dataclasses import dataclass

from puna.errors import ModelFileError
from puna.store.adapters import check_adapter
from puna.store.blobs import Blobs
from puna.store.dialects import PROJECTOR_SUFFIX
from puna.store.dialects.families import find_ollama_layout
from puna.store.gguf_header import Header, read_header
from puna.store.manifests import ADAPTER, PROJECTOR, Recipe
from puna.store.projectors import takes_one_image, why_no_vision
from puna.types import Adapter
from puna.worker.messages import ProjectorFile, Weights


@dataclass(frozen=True, slots=True)
class VisionSupport:
    """A projector, or else the reason why a model takes no images."""

    projector: ProjectorFile | None = None
    lack: str = "it has no vision projector"
    takes_one_image: bool = False


def find_vision_support(
    recipe: Recipe, header: Header, weights: Weights, blobs: Blobs
) -> VisionSupport:
    layer = recipe.file(PROJECTOR)
    if not layer:
        has_tower = f"{header.architecture}.vision.block_count" in header.metadata
        return _vision_within(header, weights) if has_tower else VisionSupport()
    try:
        header = read_header(blobs.path(layer.digest))
    except (ModelFileError, OSError) as error:
        return VisionSupport(lack=f"its projector {_fault(error)}; pull or create it again")
    if lack := why_no_vision(header):
        return VisionSupport(lack=lack)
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
        size = sum(piece.source.size for piece in translation.plan(header).tensors)
    except ModelFileError as error:
        return VisionSupport(lack=f"its vision tensors cannot be translated, as {error}")
    identity = f"v{translation.version}"
    path = weights.path.with_suffix(f".{identity}{PROJECTOR_SUFFIX}")
    return VisionSupport(ProjectorFile(path, identity, size), "")


def adapters_of(recipe: Recipe, blobs: Blobs) -> tuple[Adapter, ...]:
    layers = (layer for layer in recipe.files if layer.media_type == ADAPTER)
    return tuple(Adapter(blobs.path(layer.digest), layer.digest) for layer in layers)


def find_adapter_fault(adapters: tuple[Adapter, ...], weights: Header) -> str:
    """Why one of them cannot be applied, in words that follow "its adapter". Empty if all can."""
    if adapters and weights.is_reranker:  # llama.cpp would leave its classifier as it is
        return "is on a reranker, which takes none"
    try:
        for adapter in adapters:
            check_adapter(read_header(adapter.path), weights)
    except (ModelFileError, OSError) as error:
        return _fault(error)
    return ""


def _fault(error: ModelFileError | OSError) -> str:
    return f"cannot be read ({error.strerror})" if isinstance(error, OSError) else str(error)
