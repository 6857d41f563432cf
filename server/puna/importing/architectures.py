"""The model families that can be converted, as data."""

from dataclasses import dataclass
from typing import Literal

# Each is an attribute of `ModelConfig`.
Dimension = Literal["vocab_size", "hidden_size", "intermediate_size", "query_size", "kv_size"]


@dataclass(frozen=True, slots=True)
class Module:
    """A weight and perhaps a bias, with their names in the checkpoint and in the GGUF."""

    source: str
    target: str
    shape: tuple[Dimension, ...]
    # transformers rotates a head's two halves against each other; some GGUF architectures rotate
    # neighbouring rows, and need them reordered.
    interleave_heads: bool = False


@dataclass(frozen=True, slots=True)
class Architecture:
    gguf_name: str
    layer: tuple[Module, ...]


EMBEDDING = Module("model.embed_tokens", "token_embd", ("vocab_size", "hidden_size"))
FINAL_NORM = Module("model.norm", "output_norm", ("hidden_size",))
OUTPUT = Module("lm_head", "output", ("vocab_size", "hidden_size"))

_LLAMA_LAYER = (
    Module("input_layernorm", "attn_norm", ("hidden_size",)),
    Module("self_attn.q_proj", "attn_q", ("query_size", "hidden_size"), interleave_heads=True),
    Module("self_attn.k_proj", "attn_k", ("kv_size", "hidden_size"), interleave_heads=True),
    Module("self_attn.v_proj", "attn_v", ("kv_size", "hidden_size")),
    Module("self_attn.o_proj", "attn_output", ("hidden_size", "query_size")),
    Module("post_attention_layernorm", "ffn_norm", ("hidden_size",)),
    Module("mlp.gate_proj", "ffn_gate", ("intermediate_size", "hidden_size")),
    Module("mlp.up_proj", "ffn_up", ("intermediate_size", "hidden_size")),
    Module("mlp.down_proj", "ffn_down", ("hidden_size", "intermediate_size")),
)

# By the class that config.json names.
ARCHITECTURES = {
    "LlamaForCausalLM": Architecture("llama", _LLAMA_LAYER),
}
