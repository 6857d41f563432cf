"""Finds problems in a header: metadata that can be repaired, projectors that Puna cannot run,
and LoRA adapters on which llama.cpp would abort.
"""

import math
from dataclasses import dataclass

from puna.errors import ModelFileError
from puna.gguf.header import Header, HeaderContents, Tensor
from puna.gguf.ollama_layouts import find_ollama_layout

_LLAMA3_END_OF_TEXT, _LLAMA3_END_OF_TURN = 128001, 128009

# Puna tokenises each image on its own. That is wrong for the projectors that number their images,
# and for those whose tokens depend on the image's position in the prompt.
_NUMBERS_IMAGES = ("hunyuanvl", "minicpmv4_6", "minicpmv4_7", "minicpm_ocr_1_0")
_ALIGNS_IMAGES = ("deepseek4v",)

_LORA_SUFFIXES = (".lora_a", ".lora_b")
_LORA_TYPES = ("F32", "F16", "BF16", "Q8_0")
_ALPHA_KEY = "adapter.lora.alpha"
_FLOAT32_ENTRY_BYTES = 8  # Its type takes four bytes too.

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Repair:
    key: str
    value: int | str
    warning: str


def find_repairs(header: Header) -> list[Repair]:
    return _llama3_repairs(header) + _nemotron_repairs(header)


def _nemotron_repairs(header: Header) -> list[Repair]:
    """Ollama's converter does not recognise Nemotron's pre-tokenizer, and its runner needs none."""
    is_nemotron = header.architecture in ("nemotron_h", "nemotron_h_moe")
    if not (is_nemotron and header.text("tokenizer.ggml.pre") == "default"):
        return []
    warning = "This Nemotron GGUF names no pre-tokenizer; Puna repaired it to pixtral."
    return [Repair("tokenizer.ggml.pre", "pixtral", warning)]


def _llama3_repairs(header: Header) -> list[Repair]:
    """Early Llama 3 files split text wrongly, and do not know the token that ends a turn."""
    if header.architecture != "llama":
        return []
    token = header.items("tokenizer.ggml.tokens", _LLAMA3_END_OF_TURN, _LLAMA3_END_OF_TURN + 1)
    if token != ["<|eot_id|>"]:
        return []
    repairs = []
    is_bpe = header.text("tokenizer.ggml.model") == "gpt2"
    if is_bpe and header.text("tokenizer.ggml.pre") in ("", "default"):
        warning = "This Llama 3 GGUF names no pre-tokenizer; Puna repaired it to llama-bpe."
        repairs.append(Repair("tokenizer.ggml.pre", "llama-bpe", warning))
    key = "tokenizer.ggml.eos_token_id"
    if header.integer(key, _LLAMA3_END_OF_TEXT) == _LLAMA3_END_OF_TEXT:
        warning = (
            "This Llama 3 GGUF does not end turns with its EOS; Puna repaired it to <|eot_id|>."
        )
        repairs.append(Repair(key, _LLAMA3_END_OF_TURN, warning))
    return repairs


def is_projector(header: HeaderContents) -> bool:
    return header.architecture == "clip" or header.text("general.type") in ("mmproj", "projector")


def why_no_vision(projector: HeaderContents) -> str:
    """Returns why a model with this projector cannot take images, or "" if it can."""
    if not any(key.startswith("clip.vision.") for key in projector.metadata):
        return "its projector has no vision encoder"
    kind = _projector_type(projector)
    return f"Puna cannot run projectors of the type {kind}" if kind in _ALIGNS_IMAGES else ""


def takes_one_image(projector: HeaderContents) -> bool:
    return _projector_type(projector) in _NUMBERS_IMAGES


def _projector_type(projector: HeaderContents) -> str:
    return projector.text("clip.projector_type") or projector.text("clip.vision.projector_type")


def check_adapter(adapter: Header, model: Header) -> None:
    """Errors read like "has no LoRA tensors", so the caller must put a name in front."""
    _check_lora_keys(adapter)
    architecture, shapes = _as_loaded(model)
    if adapter.architecture != architecture:
        raise ModelFileError(
            f"is for {adapter.architecture[:100]} models, and this one is {architecture[:100]}"
        )
    pairs = _lora_pairs(adapter)
    if not pairs:
        raise ModelFileError("has no LoRA tensors")
    for name, (a, b) in pairs.items():
        if name not in shapes:
            raise ModelFileError(f"is for another model: this one has no tensor {name[:100]}")
        if (_as_4d(a.shape), _as_4d(b.shape)) != _lora_shapes(name, shapes[name], rank=b.shape[0]):
            raise ModelFileError(
                f"is for another model: its halves of {name} have the shapes {a.shape} and "
                f"{b.shape}, which do not make {shapes[name]}"
            )


def _check_lora_keys(adapter: Header) -> None:
    if (adapter.text("general.type"), adapter.text("adapter.type")) != ("adapter", "lora"):
        raise ModelFileError("is a GGUF, but not a LoRA adapter")
    if adapter.length("adapter.alora.invocation_tokens"):
        raise ModelFileError("is an activated LoRA (aLoRA), which Puna cannot apply")
    if (alpha := adapter.metadata.get(_ALPHA_KEY)) is not None:
        size = len(adapter.spans[_ALPHA_KEY])
        is_float32 = isinstance(alpha, float) and size == _FLOAT32_ENTRY_BYTES
        if not (is_float32 and math.isfinite(alpha)):
            raise ModelFileError(f"has an {_ALPHA_KEY} that is not a finite 32-bit float")


def _lora_pairs(adapter: Header) -> dict[str, tuple[Tensor, Tensor]]:
    tensors = {tensor.name: tensor for tensor in adapter.tensors}
    pairs = {}
    for tensor in adapter.tensors:
        # Converters keep these norms, and llama.cpp skips them.
        if tensor.name.endswith("_norm.weight"):
            continue
        name = tensor.name.rpartition(".")[0]
        a, b = (tensors.get(name + suffix) for suffix in _LORA_SUFFIXES)
        if not (a and b and tensor.name.endswith(_LORA_SUFFIXES)):
            raise ModelFileError(f"has the tensor {tensor.name[:100]}, which is not of a LoRA pair")
        if tensor.type_name not in _LORA_TYPES:
            raise ModelFileError(
                f"has tensors of the type {tensor.type_name}, and not {', '.join(_LORA_TYPES)}"
            )
        if not (tensor.shape and all(tensor.shape)):
            raise ModelFileError(f"has the empty tensor {tensor.name[:100]}")
        pairs[name] = a, b
    return pairs


def _lora_shapes(name: str, shape: Shape, rank: int) -> tuple[Shape, Shape]:
    inputs, outputs, *experts = _as_4d(shape)
    if name.endswith("token_embd.weight"):  # An embedding is looked up, not multiplied.
        return (rank, outputs, *experts), (rank, inputs, *experts)
    return (inputs, rank, *experts), (rank, outputs, *experts)


def _as_4d(shape: Shape) -> Shape:
    return (*shape, 1, 1, 1, 1)[:4]


def _as_loaded(model: Header) -> tuple[str, dict[str, Shape]]:
    """Returns the architecture and tensor shapes that llama.cpp sees, after any translation."""
    layout = find_ollama_layout(model)
    if not (layout and layout.translation):
        return model.architecture, {tensor.name: tensor.shape for tensor in model.tensors}
    tensors = layout.translation.plan(model).tensors
    return layout.translation.architecture_of(model), {each.name: each.shape for each in tensors}
