"""Plans the translation of each of Ollama's layouts. convert/translate_main writes the result."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from puna.errors import ModelFileError
from puna.gguf.header import Header, Tensor, tensor_bytes

F32, F16, BF16, MXFP4 = 0, 1, 30, 39
EARLY_MXFP4 = 4
_MXFP4_FILE = 38
_VISION_TENSORS = ("v.", "mm.")
_GEMMA3_VISION_SIZES = (
    "block_count", "embedding_length", "feed_forward_length", "attention.head_count",
    "image_size", "patch_size",
)  # fmt: skip
_GEMMA3_VISION_NAMES = {
    "_embedding.": "_embd.",
    ".post_layernorm.": ".post_ln.",
    ".layer_norm": ".ln",
    ".attn_output.": ".attn_out.",
    # These two are crossed on purpose, as in early projectors, because llama.cpp swaps them back.
    ".mlp.fc1.": ".ffn_down.",
    ".mlp.fc2.": ".ffn_up.",
    "mm.mm_": "mm.",
}


@dataclass(frozen=True, slots=True)
class Kept:
    """A value copied from the source file. An array is cut to at most `length` items."""

    key: str
    length: int | None = None


@dataclass(frozen=True, slots=True)
class OutputTensor:
    """A tensor of the new file. Its last dimension may be shorter than its source's."""

    source: Tensor
    name: str
    shape: tuple[int, ...]
    kind: int
    half: int | None = None  # takes the even (0) or odd (1) rows of each expert

    @property
    def size(self) -> int:
        return tensor_bytes(self.shape, self.kind)


Value = Kept | bool | int | float | str | tuple[float, ...]


@dataclass(slots=True)
class TranslationPlan:
    metadata: dict[str, Value]
    tensors: list[OutputTensor]


@dataclass(frozen=True, slots=True)
class Translation:
    version: int  # Raise this whenever the output changes, so that cached copies are remade.
    edit: Callable[[Header, TranslationPlan], None]
    projector: "Translation | None" = None  # This extracts the vision tensors, if there are any.

    def plan(self, header: Header) -> TranslationPlan:
        if header.integer("split.count", 1) > 1:
            raise ModelFileError("it is split into parts")
        tensors = [OutputTensor(old, old.name, old.shape, old.kind) for old in header.tensors]
        keys = (key for key in header.metadata if key != "general.alignment")
        plan = TranslationPlan({key: Kept(key) for key in keys}, tensors)
        self.edit(header, plan)
        return plan


def _edit_gemma3(header: Header, plan: TranslationPlan) -> None:
    keys = plan.metadata
    for old, new, default in (("global.", "", 1e6), ("local.", "_swa", 1e4)):
        keys.setdefault(
            f"gemma3.rope.freq_base{new}", keys.pop(f"gemma3.rope.{old}freq_base", default)
        )
    keys.setdefault("gemma3.attention.layer_norm_rms_epsilon", 1e-6)
    keys.setdefault("tokenizer.ggml.add_space_prefix", False)

    # Ollama corrects softcapping and RoPE as it loads, and tells Google's sizes by layer count.
    layers = header.integer("gemma3.block_count", 0)
    if header.integer("gemma3.attention.sliding_window", 0) < header.context_length:
        if layers == 26:
            keys.pop("gemma3.final_logit_softcapping", None)
        elif layers in (34, 48, 62):
            keys.setdefault("gemma3.rope.scaling.type", "linear")
            keys["gemma3.rope.scaling.factor"] = 8.0

    for key in [key for key in keys if key.startswith(("gemma3.vision.", "gemma3.mm."))]:
        del keys[key]
    plan.tensors = [
        tensor for tensor in plan.tensors if not tensor.name.startswith(_VISION_TENSORS)
    ]
    _match_vocabulary_to_embedding(header, plan)


def _edit_gemma3_projector(header: Header, plan: TranslationPlan) -> None:
    sizes = {name: header.integer(f"gemma3.vision.{name}", 0) for name in _GEMMA3_VISION_SIZES}
    tokens = header.integer("gemma3.mm.tokens_per_image", 256)
    width = header.integer("gemma3.embedding_length", 0)
    if not all(0 < size < 2**31 for size in (*sizes.values(), tokens, width)):
        raise ModelFileError("its header does not give the sizes of its vision tower")
    epsilon = header.metadata.get("gemma3.vision.attention.layer_norm_epsilon")
    patches = sizes["image_size"] // sizes["patch_size"]
    plan.metadata = {f"clip.vision.{name}": size for name, size in sizes.items()}
    plan.metadata |= {
        "general.architecture": "clip",
        "clip.projector_type": "gemma3",
        "clip.has_vision_encoder": True,
        "clip.use_gelu": True,
        "clip.vision.attention.layer_norm_epsilon": epsilon if isinstance(epsilon, float) else 1e-6,
        "clip.vision.projection_dim": width,
        "clip.vision.projector.scale_factor": max(1, patches // math.isqrt(tokens)),
        "clip.vision.image_mean": (0.5, 0.5, 0.5),
        "clip.vision.image_std": (0.5, 0.5, 0.5),
    }
    plan.tensors = [_rename_vision(t) for t in plan.tensors if t.name.startswith(_VISION_TENSORS)]
    _require_matrix(plan, "v.patch_embd.weight")  # This refuses a file without a vision tower.


def _rename_vision(tensor: OutputTensor) -> OutputTensor:
    name = tensor.name
    for old, new in _GEMMA3_VISION_NAMES.items():
        name = name.replace(old, new)
    needs_f32 = tensor.kind in (F16, BF16) and ("_embd." in name or len(tensor.shape) == 1)
    return replace(tensor, name=name, kind=F32 if needs_f32 else tensor.kind)


def _match_vocabulary_to_embedding(header: Header, plan: TranslationPlan) -> None:
    rows = _require_matrix(plan, "token_embd.weight").shape[1]
    size = min(rows, header.length("tokenizer.ggml.tokens"))
    for key in (f"tokenizer.ggml.{name}" for name in ("tokens", "scores", "token_type")):
        if header.length(key):
            plan.metadata[key] = Kept(key, size)
    plan.tensors = [
        replace(tensor, shape=(tensor.shape[0], size))
        if tensor.name in ("token_embd.weight", "output.weight") and tensor.shape[1:] == (rows,)
        else tensor
        for tensor in plan.tensors
    ]


def _edit_gpt_oss(_header: Header, plan: TranslationPlan) -> None:
    plan.tensors = [part for tensor in plan.tensors for part in _gpt_oss_tensors(tensor)]
    keys = {re.sub(r"^gptoss\.", "gpt-oss.", key): value for key, value in plan.metadata.items()}
    width = _require_matrix(plan, "blk.0.ffn_gate_exps.weight").shape[1]
    keys.setdefault("gpt-oss.expert_feed_forward_length", width)
    keys.setdefault("gpt-oss.rope.scaling.type", "yarn")
    plan.metadata = keys | {
        "general.architecture": "gpt-oss",
        "general.file_type": _MXFP4_FILE,
        "tokenizer.ggml.pre": "gpt-4o",
    }


def _gpt_oss_tensors(tensor: OutputTensor) -> list[OutputTensor]:
    """Early files also fuse gate and up, and use types that llama.cpp cannot compute with."""
    name = tensor.name.replace(".attn_out.", ".attn_output.")
    name = name.replace(".ffn_norm.", ".post_attention_norm.")
    name = re.sub(r"\.attn_sinks$", ".attn_sinks.weight", name)
    kind = MXFP4 if tensor.kind == EARLY_MXFP4 else tensor.kind
    if kind in (F16, BF16) and (name.endswith(".bias") or len(tensor.shape) == 1):
        kind = F32
    tensor = replace(tensor, name=name, kind=kind)
    if ".ffn_gate_up_exps." not in name:
        return [tensor]
    if len(tensor.shape) < 2 or tensor.shape[-2] % 2:
        raise ModelFileError(f"its tensor {name} has the shape {tensor.shape}")
    shape = (*tensor.shape[:-2], tensor.shape[-2] // 2, tensor.shape[-1])
    return [
        replace(tensor, name=name.replace("gate_up", part), shape=shape, half=half)
        for half, part in enumerate(("gate", "up"))
    ]


def _require_matrix(plan: TranslationPlan, name: str) -> OutputTensor:
    for tensor in plan.tensors:
        if tensor.name == name and len(tensor.shape) > 1:
            return tensor
    raise ModelFileError(f"it has no matrix {name}")


GEMMA3 = Translation(1, _edit_gemma3, Translation(1, _edit_gemma3_projector))
GPT_OSS = Translation(1, _edit_gpt_oss)
