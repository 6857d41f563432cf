"""Tiny random models that have MTP heads, in their own file or beside it."""

import numpy as np

from tests.support.random_gguf import WIDTH, WINDOW
from tests.support.scripted_gguf import finish_gguf, start_gguf, vocabulary

_STATE = 32
_SQUARE = (WIDTH, WIDTH)
_FEED_FORWARD = dict.fromkeys(("ffn_gate", "ffn_up", "ffn_down"), _SQUARE)
_ATTENTION = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), _SQUARE)
_QK_NORMS = dict.fromkeys(("attn_q_norm", "attn_k_norm"), (WIDTH,))
_NORMS = dict.fromkeys(("attn_norm", "post_attention_norm"), (WIDTH,))
_GATED_ATTENTION = _ATTENTION | _QK_NORMS | {"attn_q": (2 * WIDTH, WIDTH)}
_DELTA_NET = {
    "attn_qkv": (4 * _STATE, WIDTH),
    "attn_gate": (2 * _STATE, WIDTH),
    "ssm_conv1d": (4 * _STATE, 4),
    "ssm_beta": (2, WIDTH),
    "ssm_alpha": (2, WIDTH),
    "ssm_norm": (_STATE,),
    "ssm_out": (WIDTH, 2 * _STATE),
}
_HEAD = {"nextn.eh_proj": (WIDTH, 2 * WIDTH), "nextn.enorm": (WIDTH,), "nextn.hnorm": (WIDTH,)}


def write_qwen35(path, *, trunk=True, heads=True):
    """A hybrid model, with or without its heads, or those alone."""
    writer = _start(path, "qwen35", 2 + heads)
    writer.add_rope_dimension_count(WIDTH)
    writer.add_rope_dimension_sections([8, 12, 12, 0])
    writer.add_ssm_conv_kernel(4)
    writer.add_ssm_inner_size(2 * _STATE)
    writer.add_ssm_state_size(_STATE)
    writer.add_ssm_time_step_rank(2)
    writer.add_ssm_group_count(1)
    writer.add_uint32("qwen35.full_attention_interval", 2)
    _add(writer, "", {"token_embd": (len(vocabulary()), WIDTH), "output_norm": (WIDTH,)})
    _add(writer, "", {"output": (len(vocabulary()), WIDTH)})
    if trunk:
        _add(writer, "blk.0.", _NORMS | _FEED_FORWARD | _DELTA_NET)
        writer.add_tensor("blk.0.ssm_dt.bias", np.zeros(2, np.float32))
        writer.add_tensor("blk.0.ssm_a", np.full(2, -0.1, np.float32))
        _add(writer, "blk.1.", _NORMS | _FEED_FORWARD | _GATED_ATTENTION)
    if heads:
        writer.add_uint32("qwen35.nextn_predict_layers", 1)
        _add(writer, "blk.2.", _NORMS | _FEED_FORWARD | _GATED_ATTENTION | _HEAD)
    return finish_gguf(writer)


def write_gemma4(path, *, assistant=False):
    """A model with a window, or the heads that attend to its cache."""
    architecture = "gemma4-assistant" if assistant else "gemma4"
    width = WIDTH // 2 if assistant else WIDTH
    writer = _start(path, architecture, 2, width)
    writer.add_sliding_window(WINDOW)
    writer.add_array(f"{architecture}.attention.sliding_window_pattern", [True, False])
    for key in ("key_length", "value_length", "key_length_swa", "value_length_swa"):
        writer.add_uint32(f"{architecture}.attention.{key}", WIDTH)
    _add(writer, "", {"token_embd": (len(vocabulary()), width), "output_norm": (width,)})
    writer.add_tensor("rope_freqs.weight", np.ones(WIDTH // 2, np.float32))
    layer = dict.fromkeys((*_NORMS, "ffn_norm", "post_ffw_norm"), (width,))
    if assistant:
        writer.add_uint32(f"{architecture}.nextn_predict_layers", 2)
        writer.add_uint32(f"{architecture}.embedding_length_out", WIDTH)
        _add(writer, "", {"nextn.pre_projection": (width, 2 * WIDTH)})
        _add(writer, "", {"nextn.post_projection": (WIDTH, width)})
        layer |= dict.fromkeys(("attn_q", "ffn_gate", "ffn_up"), (WIDTH, width))
        layer |= dict.fromkeys(("attn_output", "ffn_down"), (width, WIDTH))
        layer |= {"attn_q_norm": (WIDTH,), "layer_output_scale": (1,)}
    else:
        writer.add_uint32("gemma4.embedding_length_per_layer_input", 0)
        layer |= _ATTENTION | _QK_NORMS | _FEED_FORWARD
    for index in range(2):
        _add(writer, f"blk.{index}.", layer)
    return finish_gguf(writer)


def _start(path, architecture, layers, width=WIDTH):
    writer = start_gguf(path, architecture, vocabulary(), 8192)
    writer.add_embedding_length(width)
    writer.add_block_count(layers)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(1)
    writer.add_head_count_kv(1)
    return writer


def _add(writer, prefix, shapes):
    """A tensor depends on its name alone, so files that hold parts of one model agree."""
    for name, shape in shapes.items():
        dice = np.random.default_rng(list(f"{prefix}{name}".encode()))
        tensor = dice.standard_normal(shape) / np.sqrt(shape[-1]) if shape[1:] else np.ones(shape)
        if name == "attn_q_norm":
            tensor /= (
                4  # Gemma 4 does not scale its scores, and sharp attention magnifies rounding.
            )
        writer.add_tensor(f"{prefix}{name}.weight", tensor.astype(np.float32))
