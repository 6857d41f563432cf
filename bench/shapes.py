"""GGUFs with the tensor shapes and types of popular models, and random weights.

Their text is nonsense, but a step costs what the real model's does.
"""

import itertools
import math
import string
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from puna.gguf.header import Header

_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt else '' }}"
)
_SPACE = "\u0120"  # This is how a byte-level vocabulary spells a space.
_POOL_BLOCKS = 2**14
# Where a block's 16-bit scales start, and the proportions that centre its values on 0.
_SCALES = {Type.Q4_K: (0, (1, 7.5)), Type.Q6_K: (208, (1,))}
_STATE_SIZE, _CONVOLUTION, _ATTENTION_INTERVAL = 128, 4, 4


@dataclass(frozen=True, slots=True)
class Shape:
    architecture: str
    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    experts: int = 0
    used_experts: int = 0
    recurrent_heads: int = 0


SHAPES = {
    # These are Qwen3-4B, Qwen3.5-2B and a quarter of Qwen3-30B-A3B, all with Qwen3's vocabulary.
    "dense": Shape("qwen3", 36, 2560, 9728, 32, 8, 128, 151936),
    "hybrid": Shape("qwen35", 24, 2048, 6144, 8, 2, 256, 151936, recurrent_heads=16),
    "moe": Shape("qwen3moe", 12, 2048, 768, 32, 4, 128, 151936, experts=128, used_experts=8),
}


class _Tensor(NamedTuple):
    name: str
    sizes: tuple[int, ...]
    kind: Type = Type.F32
    constant: float | None = None
    gain: float = 1  # A product with it is about this many times as large as its input.


def write_shaped(shape: Shape, donor: Header, path: Path) -> None:
    """The donor has a byte-level vocabulary with ChatML's tokens. Made-up words fill the rest."""
    writer = gguf.GGUFWriter(path, shape.architecture)
    _describe(writer, shape)
    is_word = _add_vocabulary(writer, donor, shape.vocabulary)
    tensors = list(_tensors(shape))
    for name, sizes, kind, *_ in tensors:
        size = math.prod(gguf.quant_shape_to_byte_shape(sizes, kind))
        writer.add_tensor_info(name, sizes, np.dtype(np.float32), size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    dice = np.random.default_rng(0)
    for tensor in tensors:
        values = _values(tensor, dice)
        if tensor is tensors[0]:
            # Other tokens get small logits, so that no reply ends early or splits a character.
            sizes = int((~is_word).sum()), shape.width
            values[~is_word] = _values(tensor._replace(sizes=sizes, gain=tensor.gain / 4), dice)
        writer.write_tensor_data(values)
    writer.close()


def _describe(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_chat_template(_TEMPLATE)
    numbers = {
        "context_length": 2**18,
        "block_count": shape.layers,
        "embedding_length": shape.width,
        "feed_forward_length": shape.feed_forward,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_size,
        "attention.value_length": shape.head_size,
    }
    if shape.experts:
        numbers |= {
            "expert_count": shape.experts,
            "expert_used_count": shape.used_experts,
            "expert_feed_forward_length": shape.feed_forward,
        }
    if shape.recurrent_heads:
        numbers |= {
            "full_attention_interval": _ATTENTION_INTERVAL,
            "rope.dimension_count": 64,
            "ssm.conv_kernel": _CONVOLUTION,
            "ssm.state_size": _STATE_SIZE,
            "ssm.inner_size": _STATE_SIZE * shape.recurrent_heads,
            "ssm.group_count": shape.recurrent_heads,
            "ssm.time_step_rank": shape.recurrent_heads,
        }
        writer.add_rope_dimension_sections([11, 11, 10, 0])
    for key, number in numbers.items():
        writer.add_uint32(f"{shape.architecture}.{key}", number)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)


def _add_vocabulary(writer: gguf.GGUFWriter, donor: Header, size: int) -> NDArray[np.bool_]:
    """Returns whether each token is a word."""
    tokens = donor.items("tokenizer.ggml.tokens")
    known, missing = set(tokens), size - len(tokens)
    spellings = itertools.product(string.ascii_lowercase, repeat=5)
    words = (word for each in spellings if (word := _SPACE + "".join(each)) not in known)
    tokens += itertools.islice(words, missing)
    kinds = donor.items("tokenizer.ggml.token_type") + [int(gguf.TokenType.NORMAL)] * missing
    writer.add_tokenizer_model(donor.text("tokenizer.ggml.model"))
    writer.add_tokenizer_pre(donor.text("tokenizer.ggml.pre"))
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges(donor.items("tokenizer.ggml.merges"))
    writer.add_eos_token_id(tokens.index("<|im_end|>"))
    writer.add_add_bos_token(False)
    return np.array([token[0] == _SPACE and token[1:].encode().isalpha() for token in tokens])


def _tensors(shape: Shape) -> Iterator[_Tensor]:
    """The output layer comes first. Without experts, it is the embedding too.

    A large embedding then outlasts the layers, so a greedy reply repeats its last token. The last
    norm makes all logits small, so a sampled reply does not.
    """
    sizes, gain = (shape.vocabulary, shape.width), math.sqrt(shape.width)
    if shape.experts:
        yield _Tensor("output.weight", sizes, Type.Q6_K, gain=gain)
    yield _Tensor("token_embd.weight", sizes, Type.Q4_K if shape.experts else Type.Q6_K, gain=gain)
    yield _Tensor("output_norm.weight", (shape.width,), constant=0.05 / gain)
    for index in range(shape.layers):
        # Q4_K_M spends more bits on the outer eighths of the layers, and on every third between.
        first, last = shape.layers // 8, shape.layers * 7 // 8
        kind = Type.Q4_K if first <= index < last and (index - first + 1) % 3 else Type.Q6_K
        is_recurrent = shape.recurrent_heads and (index + 1) % _ATTENTION_INTERVAL
        mixer = _delta_rule if is_recurrent else _attention
        for tensor in (*mixer(shape, kind), *_feed_forward(shape, kind)):
            yield tensor._replace(name=f"blk.{index}.{tensor.name}")


def _attention(shape: Shape, finer: Type) -> Iterator[_Tensor]:
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    gates = queries if shape.recurrent_heads else 0
    yield _Tensor("attn_norm.weight", (shape.width,), constant=1)
    yield _Tensor("attn_q.weight", (queries + gates, shape.width), Type.Q4_K)
    yield _Tensor("attn_q_norm.weight", (shape.head_size,), constant=1)
    yield _Tensor("attn_k.weight", (keys, shape.width), Type.Q4_K)
    yield _Tensor("attn_k_norm.weight", (shape.head_size,), constant=1)
    yield _Tensor("attn_v.weight", (keys, shape.width), finer)
    yield _Tensor("attn_output.weight", (shape.width, queries), Type.Q4_K)


def _delta_rule(shape: Shape, finer: Type) -> Iterator[_Tensor]:
    heads, inner = shape.recurrent_heads, shape.recurrent_heads * _STATE_SIZE
    yield _Tensor("attn_norm.weight", (shape.width,), constant=1)
    yield _Tensor("attn_qkv.weight", (3 * inner, shape.width), finer)
    yield _Tensor("attn_gate.weight", (inner, shape.width), Type.Q4_K)
    yield _Tensor("ssm_conv1d.weight", (3 * inner, _CONVOLUTION))
    yield _Tensor("ssm_alpha.weight", (heads, shape.width), Type.Q4_K)
    yield _Tensor("ssm_beta.weight", (heads, shape.width), Type.Q4_K)
    yield _Tensor("ssm_a", (heads,), constant=-0.125)
    yield _Tensor("ssm_dt.bias", (heads,), constant=0)
    yield _Tensor("ssm_norm.weight", (_STATE_SIZE,), constant=1)
    yield _Tensor("ssm_out.weight", (shape.width, inner), Type.Q4_K)


def _feed_forward(shape: Shape, finer: Type) -> Iterator[_Tensor]:
    norm = "post_attention_norm" if shape.recurrent_heads else "ffn_norm"
    yield _Tensor(f"{norm}.weight", (shape.width,), constant=1)
    if shape.experts:
        yield _Tensor("ffn_gate_inp.weight", (shape.experts, shape.width))
    stack, ending = ([shape.experts], "_exps.weight") if shape.experts else ([], ".weight")
    yield _Tensor(f"ffn_gate{ending}", (*stack, shape.feed_forward, shape.width), Type.Q4_K)
    yield _Tensor(f"ffn_up{ending}", (*stack, shape.feed_forward, shape.width), Type.Q4_K)
    yield _Tensor(f"ffn_down{ending}", (*stack, shape.width, shape.feed_forward), finer)


def _values(tensor: _Tensor, dice: np.random.Generator) -> NDArray[Any]:
    if tensor.constant is not None:
        return np.full(tensor.sizes, tensor.constant, np.float32)
    *rows, columns = tensor.sizes
    deviation = tensor.gain / math.sqrt(columns)
    if tensor.kind == Type.F32:
        return dice.normal(0, deviation, tensor.sizes).astype(np.float32)
    blocks = columns // gguf.GGML_QUANT_SIZES[tensor.kind][0]
    picks = dice.integers(_POOL_BLOCKS, size=(*rows, blocks))
    return _block_pool(tensor.kind, deviation).take(picks, axis=0)


@cache
def _block_pool(kind: Type, deviation: float) -> NDArray[np.uint8]:
    """Random blocks, whose values have a mean of 0 and this standard deviation."""
    dice = np.random.default_rng(0)
    blocks = dice.integers(256, size=(_POOL_BLOCKS, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    start, proportions = _SCALES[kind]
    scales = blocks[:, start : start + 2 * len(proportions)].view(np.float16)
    scales[:] = dice.choice((-1, 1), (_POOL_BLOCKS, 1)) * proportions
    scales[:] = scales.astype(np.float32) * (deviation / gguf.dequantize(blocks, kind).std())
    return blocks
