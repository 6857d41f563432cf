"""Declares how each family's vision tower, among Ollama's weights, becomes a projector."""

import math
from dataclasses import replace

from puna.errors import ModelFileError
from puna.gguf.header import Tensor
from puna.gguf.translation_plan import (
    F32,
    OutputTensor,
    Rule,
    Selection,
    Tower,
    TranslationPlan,
    copied,
    dimension,
)

_CLIP_COLOURS: dict[str, Rule] = {
    "clip.vision.image_mean": copied("vision.image_mean", (0.48145466, 0.4578275, 0.40821073)),
    "clip.vision.image_std": copied("vision.image_std", (0.26862954, 0.26130258, 0.27577711)),
}
_FFN_WIDTH = {"clip.vision.feed_forward_length": dimension("v.blk.0.ffn_up.weight", 1)}
_FRAME_NAMES = {
    "patch_embd_0.weight": "patch_embd.weight",
    "patch_embd_1.weight": "patch_embd.weight.1",
}
_QWEN_MAX_PIXELS = 2**21  # Ollama 0.24 scales a larger image down to this.
_TEKKEN_IMAGE_BREAK_TOKEN = 12


def _gemma3_pooling(plan: TranslationPlan) -> int:
    patches = plan.size("vision.image_size") // plan.size("vision.patch_size")
    return max(1, patches // math.isqrt(plan.size("mm.tokens_per_image", 256)))


GEMMA3_TOWER = Tower(
    projector_type="gemma3",
    names={
        "_embedding.": "_embd.",
        ".post_layernorm.": ".post_ln.",
        ".layer_norm": ".ln",
        ".attn_output.": ".attn_out.",
        # These two are crossed on purpose, as in early projectors, because llama.cpp swaps them.
        ".mlp.fc1.": ".ffn_down.",
        ".mlp.fc2.": ".ffn_up.",
        "mm.mm_": "mm.",
    },
    keys={"clip.use_gelu": True, "clip.vision.projector.scale_factor": _gemma3_pooling},
)


def _unpack_clamps(plan: TranslationPlan) -> None:
    """Early files keep the limits on each matrix's inputs and outputs together in one tensor."""
    if not (packed := plan.source.tensor("v.clamp_data")):
        return
    matrices = ("attn_q", "attn_k", "attn_v", "attn_out", "ffn_gate", "ffn_up", "ffn_down")
    limits = ("input_min", "input_max", "output_min", "output_max")
    layers = plan.size("vision.block_count")
    if packed.kind != F32 or packed.shape != ((layers * len(matrices) + 1) * len(limits),):
        raise ModelFileError(f"its tensor {packed.name} has the shape {packed.shape}")
    names = (f"v.blk.{n}.{m}.{limit}" for n in range(layers) for m in matrices for limit in limits)
    clamps = [
        OutputTensor.of(Tensor(name, (1,), F32, packed.offset + 4 * index))
        for index, name in enumerate(names)
    ]
    plan.swap([OutputTensor.of(packed), *clamps], *clamps)


GEMMA4_TOWER = Tower(
    projector_type="gemma4v",
    keys={
        "clip.vision.image_size": 224,  # The key must be there, but images keep their own size.
        "clip.vision.projector.scale_factor": copied("vision.projector.scale_factor"),
        "clip.vision.image_mean": (0.0, 0.0, 0.0),
        "clip.vision.image_std": (1.0, 1.0, 1.0),
    },
    steps=(_unpack_clamps,),
)


def _split_patch_kernel(plan: TranslationPlan) -> None:
    """Ollama has one kernel for two frames of video, and llama.cpp has one for each frame."""
    kernel = plan.find("v.patch_embd.weight", dimensions=4)
    width, height, frames, _ = kernel.shape
    shape = (width, height, 3, plan.size("vision.embedding_length"))
    if frames != 2 or math.prod(kernel.shape) != 2 * math.prod(shape):
        raise ModelFileError(f"its patch kernel has the shape {kernel.shape}")
    halves = (
        replace(kernel, name=name, shape=shape, selection=Selection(width * height, 2, (frame,)))
        for frame, name in enumerate((kernel.name, f"{kernel.name}.1"))
    )
    plan.swap([kernel], *halves)


def _number_deepstack_by_layer(plan: TranslationPlan) -> None:
    for index, layer in enumerate(plan.integers("vision.deepstack_visual_indexes")):
        old, new = f"v.deepstack_merger.{index}.", f"v.deepstack.{layer}."
        plan.tensors = [replace(each, name=each.name.replace(old, new)) for each in plan.tensors]


def _qwen3_image_size(plan: TranslationPlan) -> int:
    return math.isqrt(plan.find("v.position_embd.weight").shape[1]) * plan.size("vision.patch_size")


QWEN3_TOWER = Tower(
    projector_type="qwen3vl_merger",
    requires={"vision.spatial_merge_size": 2, "vision.rope.freq_base": 1e4},
    names={
        "v.pos_embed.": "v.position_embd.",
        "v.patch_embed.": "v.patch_embd.",
        "v.merger.norm.": "v.post_ln.",
        "v.merger.linear_fc1.": "mm.0.",
        "v.merger.linear_fc2.": "mm.2.",
        ".mlp.linear_fc1.": ".ffn_up.",
        ".mlp.linear_fc2.": ".ffn_down.",
        ".linear_fc": ".fc",
        ".norm1.": ".ln1.",
        ".norm2.": ".ln2.",
    },
    keys={
        **_FFN_WIDTH,
        "clip.use_gelu": True,
        "clip.vision.image_size": _qwen3_image_size,
        "clip.vision.image_min_pixels": lambda plan: plan.size("vision.shortest_edge", 2**16),
        "clip.vision.image_max_pixels": lambda plan: min(
            plan.size("vision.longest_edge", _QWEN_MAX_PIXELS), _QWEN_MAX_PIXELS
        ),
        "clip.vision.image_mean": copied("vision.image_mean", (0.5, 0.5, 0.5)),
        "clip.vision.image_std": copied("vision.image_std", (0.5, 0.5, 0.5)),
    },
    steps=(
        _split_patch_kernel,
        _number_deepstack_by_layer,
        lambda plan: plan.join((".attn_q.", ".attn_k.", ".attn_v."), ".attn_qkv."),
    ),
)


def _full_attention_period(plan: TranslationPlan) -> int:
    layers = plan.integers("vision.fullatt_block_indexes") or (7,)
    return max(1, layers[0] + 1)


def _uncross_square_ffn(plan: TranslationPlan) -> None:
    """llama.cpp takes an FFN that is as wide as the tower for an early one, and swaps its names."""
    if len(set(plan.find("v.blk.0.ffn_up.weight").shape)) == 1:
        crossed = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
        plan.tensors = [
            replace(each, name=".".join(crossed.get(word, word) for word in each.name.split(".")))
            for each in plan.tensors
        ]


QWEN25_TOWER = Tower(
    projector_type="qwen2.5vl_merger",
    requires={"vision.spatial_merge_size": 2, "vision.rope.freq_base": 1e4},
    names={**_FRAME_NAMES, "v.merger.ln_q.": "v.post_ln.", "v.merger.mlp.": "mm.", ".mlp.": "."}
    | {f".{name}_proj.": f".ffn_{name}." for name in ("gate", "up", "down")},
    keys={
        **_FFN_WIDTH,
        **_CLIP_COLOURS,
        "clip.use_silu": True,
        "clip.vision.image_size": 560,  # The key must be there, but images keep their own size.
        "clip.vision.image_min_pixels": 56 * 56,
        "clip.vision.image_max_pixels": copied("vision.max_pixels", _QWEN_MAX_PIXELS),
        "clip.vision.window_size": copied("vision.window_size"),
        "clip.vision.n_wa_pattern": _full_attention_period,
    },
    steps=(_uncross_square_ffn,),
)


def _interleave_rotary_rows(plan: TranslationPlan) -> None:
    """Ollama rotates a head's two halves against each other, and llama.cpp its adjacent pairs."""
    width, rows = plan.find("v.blk.0.attn_q.weight").shape[:2]
    head = rows // plan.size("vision.attention.head_count")
    if not 0 < head <= 2**12 or head % 2:
        raise ModelFileError(f"its vision tower has heads of the size {head}")
    pairs = Selection(width, head, tuple(i // 2 + i % 2 * head // 2 for i in range(head)))
    plan.tensors = [
        replace(each, selection=pairs)
        if each.name.endswith((".attn_q.weight", ".attn_k.weight"))
        else each
        for each in plan.tensors
    ]


def _add_image_break(plan: TranslationPlan) -> None:
    """llama.cpp's projector itself ends each row of an image with this token's embedding."""
    row = plan.rows("token_embd.weight", _TEKKEN_IMAGE_BREAK_TOKEN, 1)
    plan.tensors.append(replace(row, name="v.token_embd.img_break", shape=row.shape[:1]))


MISTRAL3_TOWER = Tower(
    projector_type="pixtral",
    requires={"vision.rope.freq_base": 1e4},
    names={
        ".attn_output.": ".attn_out.",
        ".attn_norm.": ".ln1.",
        ".ffn_norm.": ".ln2.",
        "v.patch_conv.": "v.patch_embd.",
        "v.encoder_norm.": "v.pre_ln.",
        "mm.linear_": "mm.",
        "mm.norm.": "mm.input_norm.",
        ".merging_layer.": ".",
    },
    keys={
        **_CLIP_COLOURS,
        "clip.use_silu": True,
        "clip.vision.attention.layer_norm_epsilon": 1e-5,
        "clip.vision.spatial_merge_size": copied("spatial_merge_size", 2),
        "clip.vision.preproc_image_size": copied("vision.longest_edge", 1540),
    },
    steps=(_interleave_rotary_rows, _add_image_break),
)

GLM_OCR_TOWER = Tower(
    projector_type="glm4v",
    names=_FRAME_NAMES,
    keys={
        **_FFN_WIDTH,
        **_CLIP_COLOURS,
        "clip.use_silu": True,
        "clip.vision.attention.layer_norm_epsilon": copied(
            "vision.attention.layer_norm_rms_epsilon", 1e-5
        ),
        "clip.vision.spatial_merge_size": copied("vision.spatial_merge_size"),
    },
)


def _unflatten_patch_kernel(plan: TranslationPlan) -> None:
    kernel, patch = plan.find("v.patch_embd.weight"), plan.size("vision.patch_size")
    if kernel.shape != (3 * patch**2, kernel.shape[1]):
        raise ModelFileError(f"its patch kernel has the shape {kernel.shape}")
    plan.swap([kernel], replace(kernel, shape=(patch, patch, 3, kernel.shape[1])))


def _pixels_of(key: str) -> Rule:
    """Without limits on its patches, an image is scaled to the area of one tile."""

    def pixels(plan: TranslationPlan) -> int:
        patch = plan.size("vision.patch_size")
        return plan.size(key, (plan.size("vision.image_size") // patch) ** 2) * patch**2

    return pixels


NEMOTRON3_TOWER = Tower(
    projector_type="nemotron_omni",
    names={
        "v.cls_embd": "v.class_embd",
        "v.position_embd$": "v.position_embd.weight$",
        "mm.norm.": "mm.model.mlp.0.",
        "mm.1.": "mm.model.mlp.1.",
        "mm.2.": "mm.model.mlp.3.",
    },
    keys={
        **_CLIP_COLOURS,
        "clip.vision.projector.scale_factor": copied("vision.projector.scale_factor", 2),
        "clip.vision.image_min_pixels": _pixels_of("vision.min_num_patches"),
        "clip.vision.image_max_pixels": _pixels_of("vision.max_num_patches"),
    },
    steps=(_unflatten_patch_kernel,),
)
