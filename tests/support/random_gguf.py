"""Tiny models with random weights, whose logits depend on every token of the context."""

import random

import numpy as np

from tests.support.scripted_gguf import finish_gguf, start_gguf, vocabulary

ARCHITECTURES = ["llama", "gemma2", "mamba", "jamba"]
WIDTH, LAYERS, WINDOW = 64, 2, 32
POISON = 200  # with `poisoned`, the token whose embedding is NaN

_ATTENTION = dict.fromkeys(
    ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"), (WIDTH, WIDTH)
)
_MAMBA = {
    "ssm_in": (4 * WIDTH, WIDTH),
    "ssm_conv1d": (2 * WIDTH, 4),
    "ssm_x": (4 + 2 * 16, 2 * WIDTH),
    "ssm_dt": (2 * WIDTH, 4),
    "ssm_out": (WIDTH, 2 * WIDTH),
}
_NORMS = {
    "llama": ("attn_norm", "ffn_norm"),
    "gemma2": ("attn_norm", "ffn_norm", "post_attention_norm", "post_ffw_norm"),
    "qwen2vl": ("attn_norm", "ffn_norm"),
    "mamba": ("attn_norm",),
    "jamba": ("attn_norm", "ffn_norm"),
}
_JAMBA_NORMS = {"ssm_dt_norm": 4, "ssm_b_norm": 16, "ssm_c_norm": 16}


def prompt(seed, length):
    return random.Random(seed).choices(range(3, POISON), k=length)


def write_random_model(
    path, architecture="llama", *, poisoned=False, kinds=None, context_length=8192, experts=0
):
    """`llama` sees everything, `gemma2` has a window, `mamba` is recurrent, `jamba` is hybrid.

    `qwen2vl` has M-RoPE. A `llama` may have `experts`, of which a token uses two.
    """
    dice = np.random.default_rng(0)

    def weights(*shape):
        return (dice.standard_normal(shape) / np.sqrt(shape[-1])).astype(np.float32)

    kinds = kinds or vocabulary()
    writer = start_gguf(path, architecture, kinds, context_length)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_feed_forward_length(0 if architecture == "mamba" else WIDTH)
    writer.add_head_count(0 if architecture == "mamba" else 1)
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(2)
    if architecture == "gemma2":
        writer.add_sliding_window(WINDOW)
    if architecture == "qwen2vl":
        writer.add_rope_dimension_sections([8, 12, 12, 0])
    if architecture == "jamba":
        writer.add_head_count_kv([0, 1])
    if architecture in ("mamba", "jamba"):
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_inner_size(2 * WIDTH)
        writer.add_ssm_state_size(16)
        writer.add_ssm_time_step_rank(4)

    embedding = weights(len(kinds), WIDTH)
    if architecture != "gemma2":  # which has only the one matrix
        writer.add_tensor("output.weight", 2 * weights(len(kinds), WIDTH))
    if poisoned:
        embedding[POISON] = np.nan
    writer.add_tensor("token_embd.weight", embedding)
    writer.add_tensor("output_norm.weight", np.ones(WIDTH, np.float32))
    for layer in range(LAYERS):
        for name, tensor in _layer(architecture, layer, weights, experts).items():
            writer.add_tensor(f"blk.{layer}.{name}", tensor)
    return finish_gguf(writer)


def _layer(architecture, layer, weights, experts=0):
    norms, shapes = dict.fromkeys(_NORMS[architecture], WIDTH), _ATTENTION
    if experts:
        shapes = {name: shape for name, shape in shapes.items() if name.startswith("attn")}
        shapes |= {f"ffn_{name}_exps": (experts, WIDTH, WIDTH) for name in ("gate", "up", "down")}
        shapes["ffn_gate_inp"] = experts, WIDTH
    if architecture == "mamba":
        shapes = _MAMBA
    if (architecture, layer) == ("jamba", 0):
        norms |= _JAMBA_NORMS
        shapes = _MAMBA | {name: shape for name, shape in shapes.items() if name.startswith("ffn")}
    tensors = {f"{name}.weight": np.ones(size, np.float32) for name, size in norms.items()}
    tensors |= {f"{name}.weight": weights(*shape) for name, shape in shapes.items()}
    if "ssm_in" in shapes:
        tensors |= {
            name: weights(2 * WIDTH) for name in ("ssm_conv1d.bias", "ssm_dt.bias", "ssm_d")
        }
        tensors["ssm_a"] = -abs(weights(2 * WIDTH, 16)) / 10
    return tensors
