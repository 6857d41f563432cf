"""GGUFs with the true tensor shapes and types of popular models, and a hole for their weights.

They take no disk space, and a dry load measures them as it would the real files.
"""

import math
import os
from dataclasses import dataclass

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from puna.messages.sizes import MIB


@dataclass(frozen=True)
class Shape:
    architecture: str
    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    is_tied: bool = False
    window: int = 0
    experts: int = 0
    used_experts: int = 0
    projector_bytes: int = 0


SHAPES = {
    # These are Qwen3, Gemma 3 and gpt-oss, as they are usually quantised.
    "4B": Shape("qwen3", 36, 2560, 9728, 32, 8, 128, 151936, is_tied=True),
    "12B": Shape("gemma3", 48, 3840, 15360, 16, 8, 256, 262208, True, 1024, 0, 0, 815 * MIB),
    "27B": Shape("gemma3", 62, 5376, 21504, 32, 16, 128, 262208, is_tied=True, window=1024),
    "32B": Shape("qwen3", 64, 5120, 25600, 64, 8, 128, 151936),
    "30B-A3B": Shape("qwen3moe", 48, 2048, 768, 32, 4, 128, 151936, experts=128, used_experts=8),
    "120B": Shape("gpt-oss", 36, 2880, 2880, 64, 8, 64, 201088, False, 128, 128, 4),
}


def write_shaped_model(path, shape):
    writer = gguf.GGUFWriter(path, shape.architecture)
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(shape.vocabulary)
    writer.add_context_length(131072)
    writer.add_block_count(shape.layers)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.feed_forward)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_layer_norm_rms_eps(1e-6)
    if shape.window:
        writer.add_sliding_window(shape.window)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.used_experts)
        writer.add_expert_feed_forward_length(shape.feed_forward)
    data_size = 0
    for name, (kind, *sizes) in _tensors(shape).items():
        values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        size = math.prod(sizes) // values * block_bytes
        writer.add_tensor_info(name, sizes, np.dtype(np.float32), size, kind)
        data_size += writer.ggml_pad(size, writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, writer.ggml_pad(path.stat().st_size, writer.data_alignment) + data_size)
    return path


def _tensors(shape):
    """Map each name to a type and a shape."""
    usual, finer = (Type.Q8_0,) * 2 if shape.architecture == "gpt-oss" else (Type.Q4_K, Type.Q6_K)
    words = shape.vocabulary, shape.width
    tensors = {"token_embd.weight": (finer if shape.is_tied else usual, *words)}
    tensors["output_norm.weight"] = Type.F32, shape.width
    if not shape.is_tied:
        tensors["output.weight"] = finer, *words
    for index in range(shape.layers):
        layer = _layer(shape, usual, finer if index % 2 else usual)
        tensors |= {f"blk.{index}.{name}": tensor for name, tensor in layer.items()}
    return tensors


def _layer(shape, usual, finer):
    width, inner = shape.width, shape.feed_forward
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    matrices = {
        "attn_q": (usual, queries, width),
        "attn_k": (usual, keys, width),
        "attn_v": (finer, keys, width),
        "attn_output": (usual, width, queries),
    }
    vectors = {"attn_norm": width, "ffn_norm": width}
    vectors |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), shape.head_size)
    if shape.architecture == "gemma3":
        vectors |= {"post_attention_norm": width, "post_ffw_norm": width}
    if shape.architecture == "gpt-oss":
        vectors = {"attn_norm": width, "post_attention_norm": width, "attn_sinks": shape.heads}
        usual = finer = Type.MXFP4
    each, suffix = ((shape.experts,), "_exps") if shape.experts else ((), "")
    matrices[f"ffn_gate{suffix}"] = matrices[f"ffn_up{suffix}"] = usual, *each, inner, width
    matrices[f"ffn_down{suffix}"] = finer, *each, width, inner
    if shape.experts:
        matrices["ffn_gate_inp"] = Type.F32, shape.experts, width
    tensors = {f"{name}.weight": tensor for name, tensor in matrices.items()}
    tensors |= {f"{name}.weight": (Type.F32, size) for name, size in vectors.items()}
    if shape.architecture == "gpt-oss":
        tensors |= {f"{name}.bias": (Type.F32, *m[1:-1]) for name, m in matrices.items()}
    return tensors
