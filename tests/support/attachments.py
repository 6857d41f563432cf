"""Tiny projectors and adapters with random weights, and images to show them."""

import io

import gguf
import numpy as np
from PIL import Image

from tests.support.random_gguf import LAYERS, WIDTH, write_random_model
from tests.support.scripted_gguf import finish_gguf, vocabulary

# With the text model that each goes with: tiles, attention both ways, and M-RoPE.
PROJECTORS = {"idefics3": "llama", "gemma3": "gemma2", "qwen2vl_merger": "qwen2vl"}
_FRAMES = ("<fake_token_around_image>", "<global-img>")
_VISION_WIDTH, _PATCH, _SIDE = 32, 2, 32
_LAYER = {"attn_q": 1, "attn_k": 1, "attn_v": 1, "attn_out": 1, "ffn_up": 2}


def image_file(seed, size=(32, 32), kind="PNG"):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    return saved(Image.fromarray(pixels), kind)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def write_seeing_model(path, architecture="llama"):
    return write_random_model(path, architecture, kinds=vocabulary(["\n\n"], _FRAMES))


def write_projector(path, kind="idefics3", *, seed=0, width=WIDTH, max_pixels=None):
    """A tile of 32 by 32 pixels takes 64 tokens."""
    weights = _random_weights(seed)
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_type("mmproj")
    writer.add_clip_projector_type(kind)
    writer.add_clip_has_vision_encoder(True)
    writer.add_vision_image_size(_SIDE)
    writer.add_vision_patch_size(_PATCH)
    writer.add_vision_preproc_image_size(2 * _SIDE)
    writer.add_vision_embedding_length(_VISION_WIDTH)
    writer.add_vision_feed_forward_length(2 * _VISION_WIDTH)
    writer.add_vision_projection_dim(width)
    writer.add_vision_block_count(1)
    writer.add_vision_head_count(1)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    writer.add_vision_projector_scale_factor(2)
    writer.add_vision_use_gelu(True)
    if max_pixels:
        writer.add_uint32("clip.vision.image_max_pixels", max_pixels)

    shapes = {
        f"v.blk.0.{name}.weight": (n * _VISION_WIDTH, _VISION_WIDTH) for name, n in _LAYER.items()
    }
    shapes["v.blk.0.ffn_down.weight"] = (_VISION_WIDTH, 2 * _VISION_WIDTH)
    shapes |= {f"v.blk.0.attn_{name}.bias": (_VISION_WIDTH,) for name in "qkv"}
    shapes["v.patch_embd.weight"] = (_VISION_WIDTH, 3, _PATCH, _PATCH)
    merged = 4 * _VISION_WIDTH
    places = {"v.position_embd.weight": ((_SIDE // _PATCH) ** 2, _VISION_WIDTH)}
    shapes |= {
        "idefics3": places | {"mm.model.fc.weight": (width, merged)},
        "gemma3": places
        | {
            "mm.input_projection.weight": (_VISION_WIDTH, width),
            "mm.soft_emb_norm.weight": (_VISION_WIDTH,),
        },
        "mlp": {
            "v.position_embd.weight": ((_SIDE // _PATCH) ** 2 + 1, _VISION_WIDTH),
            "v.class_embd": (_VISION_WIDTH,),
            "mm.0.weight": (width, _VISION_WIDTH),
            "mm.0.bias": (width,),
            "mm.2.weight": (width, width),
            "mm.2.bias": (width,),
        },
        "qwen2vl_merger": {
            "v.patch_embd.weight.1": shapes["v.patch_embd.weight"],
            "mm.0.weight": (merged, merged),
            "mm.0.bias": (merged,),
            "mm.2.weight": (width, merged),
            "mm.2.bias": (width,),
        },
    }[kind]
    for name, shape in shapes.items():
        writer.add_tensor(name, weights(*shape))
    for name in ("v.blk.0.ln1", "v.blk.0.ln2", "v.post_ln"):
        writer.add_tensor(f"{name}.weight", np.ones(_VISION_WIDTH, np.float32))
    return finish_gguf(writer)


def write_adapter(path, *, seed=0, architecture="llama", scale=1, edit=None):
    """A LoRA of rank 4 for a random model. `edit` may change its writer and its tensors."""
    weights = _random_weights(seed)
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    tensors = {}
    for name in (f"blk.{layer}.attn_{part}.weight" for layer in range(LAYERS) for part in "kv"):
        tensors[f"{name}.lora_a"] = weights(4, WIDTH)
        tensors[f"{name}.lora_b"] = weights(WIDTH, 4) * np.float32(scale)
    if edit:
        edit(writer, tensors)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor)
    return finish_gguf(writer)


def _random_weights(seed):
    dice = np.random.default_rng(seed)
    return lambda *shape: (dice.standard_normal(shape) / np.sqrt(shape[-1])).astype(np.float32)
