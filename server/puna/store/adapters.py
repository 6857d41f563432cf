"""Whether a GGUF LoRA fits a model. On some that do not, llama.cpp would abort its worker."""

import math

from puna.errors import ModelFileError
from puna.store.dialects.families import find_ollama_layout
from puna.store.gguf_header import Header, Tensor

_HALVES = (".lora_a", ".lora_b")
_TYPES = ("F32", "F16", "BF16", "Q8_0")
_ALPHA = "adapter.lora.alpha"
_FLOAT32_ENTRY = 8  # bytes, with its type

Shape = tuple[int, ...]


def check_adapter(adapter: Header, model: Header) -> None:
    """Raises ModelFileError, with a message that reads on from the adapter's name."""
    _check_metadata(adapter)
    architecture, shapes = _as_loaded(model)
    if adapter.architecture != architecture:
        raise ModelFileError(
            f"is for {adapter.architecture[:100]} models, and this one is {architecture[:100]}"
        )
    pairs = _pairs(adapter)
    if not pairs:
        raise ModelFileError("has no LoRA tensors")
    for name, (a, b) in pairs.items():
        if name not in shapes:
            raise ModelFileError(f"is for another model: this one has no tensor {name[:100]}")
        if (_padded(a.shape), _padded(b.shape)) != _halves_of(name, shapes[name], rank=b.shape[0]):
            raise ModelFileError(
                f"is for another model: its halves of {name} have the shapes {a.shape} and "
                f"{b.shape}, which do not make {shapes[name]}"
            )


def _check_metadata(adapter: Header) -> None:
    if (adapter.text("general.type"), adapter.text("adapter.type")) != ("adapter", "lora"):
        raise ModelFileError("is a GGUF, but not a LoRA adapter")
    if adapter.length("adapter.alora.invocation_tokens"):
        raise ModelFileError("is an activated LoRA (aLoRA), which Puna cannot apply")
    if (alpha := adapter.metadata.get(_ALPHA)) is not None:
        is_float32 = isinstance(alpha, float) and len(adapter.spans[_ALPHA]) == _FLOAT32_ENTRY
        if not (is_float32 and math.isfinite(alpha)):
            raise ModelFileError(f"has an {_ALPHA} that is not a finite 32-bit float")


def _pairs(adapter: Header) -> dict[str, tuple[Tensor, Tensor]]:
    tensors = {tensor.name: tensor for tensor in adapter.tensors}
    pairs = {}
    for tensor in adapter.tensors:
        if tensor.name.endswith("_norm.weight"):  # converters keep these, and llama.cpp skips them
            continue
        name = tensor.name.rpartition(".")[0]
        a, b = (tensors.get(name + half) for half in _HALVES)
        if not (a and b and tensor.name.endswith(_HALVES)):
            raise ModelFileError(f"has the tensor {tensor.name[:100]}, which is not of a LoRA pair")
        if tensor.type_name not in _TYPES:
            raise ModelFileError(
                f"has tensors of the type {tensor.type_name}, and not {', '.join(_TYPES)}"
            )
        if not (tensor.shape and all(tensor.shape)):
            raise ModelFileError(f"has the empty tensor {tensor.name[:100]}")
        pairs[name] = a, b
    return pairs


def _halves_of(name: str, shape: Shape, rank: int) -> tuple[Shape, Shape]:
    inputs, outputs, *experts = _padded(shape)
    if name.endswith("token_embd.weight"):  # it is looked up, not multiplied
        return (rank, outputs, *experts), (rank, inputs, *experts)
    return (inputs, rank, *experts), (rank, outputs, *experts)


def _padded(shape: Shape) -> Shape:
    return (*shape, 1, 1, 1, 1)[:4]


def _as_loaded(model: Header) -> tuple[str, dict[str, Shape]]:
    """The architecture and the tensors that llama.cpp sees, which a translation may change."""
    ollama_layout = find_ollama_layout(model)
    if not (ollama_layout and ollama_layout.translation):
        return model.architecture, {tensor.name: tensor.shape for tensor in model.tensors}
    plan = ollama_layout.translation.plan(model)
    renamed = plan.metadata["general.architecture"]
    architecture = renamed if isinstance(renamed, str) else model.architecture
    return architecture, {piece.name: piece.shape for piece in plan.tensors}
