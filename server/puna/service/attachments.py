"""The files that a model has beside its weights: a vision projector, and LoRA adapters."""

from dataclasses import dataclass

from puna.errors import ModelFileError
from puna.store.adapters import check_adapter
from puna.store.blobs import Blobs
from puna.store.dialects import PROJECTOR_SUFFIX, find_dialect
from puna.store.gguf_header import Header, read_header
from puna.store.manifests import ADAPTER, PROJECTOR, Recipe
from puna.store.projectors import blindness_of, takes_one_image
from puna.types import Adapter
from puna.worker.messages import ProjectorFile, Weights


@dataclass(frozen=True, slots=True)
class Sight:
    """A projector, or else the reason why a model takes no images."""

    projector: ProjectorFile | None = None
    lack: str = "it has no vision projector"
    takes_one_image: bool = False


def find_sight(recipe: Recipe, header: Header, weights: Weights, blobs: Blobs) -> Sight:
    layer = recipe.file(PROJECTOR)
    if not layer:
        has_tower = f"{header.architecture}.vision.block_count" in header.metadata
        return _sight_within(header, weights) if has_tower else Sight()
    try:
        header = read_header(blobs.path(layer.digest))
    except (ModelFileError, OSError) as error:
        return Sight(lack=f"its projector {_fault(error)}; pull or create it again")
    if lack := blindness_of(header):
        return Sight(lack=lack)
    return Sight(ProjectorFile(header.path, layer.digest, layer.size), "", takes_one_image(header))


def _sight_within(header: Header, weights: Weights) -> Sight:
    """Ollama keeps the vision tensors among the weights, and llama.cpp needs them in a file."""
    dialect = find_dialect(header)
    translation = dialect and dialect.translation and dialect.translation.projector
    if not translation:
        return Sight(
            lack="its vision tensors are in Ollama's own layout, which Puna cannot translate; "
            "pull a GGUF of it that was made for llama.cpp, with its mmproj"
        )
    try:
        size = sum(piece.source.size for piece in translation.plan(header).tensors)
    except ModelFileError as error:
        return Sight(lack=f"its vision tensors cannot be translated, as {error}")
    identity = f"v{translation.version}"
    path = weights.path.with_suffix(f".{identity}{PROJECTOR_SUFFIX}")
    return Sight(ProjectorFile(path, identity, size), "")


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
