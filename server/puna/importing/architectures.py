"""The model families that can be converted, as data."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from pydantic import BaseModel, Field

# Bounded, since lists of these lengths are built before any weight has been seen.
Size = Annotated[int, Field(gt=0, le=2**22)]
Count = Annotated[int, Field(gt=0, le=2**12)]


class ConfigIdentity(BaseModel):
    """What every config.json has in common, whatever its architecture."""

    architectures: list[str] | None = None
    model_type: str = ""
    quantization_config: dict[str, Any] | None = None
    quantization: dict[str, Any] | None = None  # MLX's spelling

    @property
    def class_name(self) -> str:
        return self.architectures[0] if self.architectures else self.model_type


@dataclass(frozen=True, slots=True)
class Module:
    """A weight and perhaps a bias, with their names in the checkpoint and in the GGUF."""

    source: str
    target: str
    shape: tuple[str, ...]  # each is an attribute of the model's config
    takes_bias: bool = False  # llama.cpp refuses a file with a bias that it would not use
    # transformers rotates a head's two halves against each other; some GGUF architectures rotate
    # neighbouring rows, and need them reordered.
    interleave_heads: bool = False
    is_exact: bool = False  # F32 whatever the file's type: it is small, and every token needs it


@dataclass(frozen=True, slots=True)
class Architecture:
    gguf_name: str
    layer: tuple[Module, ...]
    # What transformers assumes for this family where config.json is silent.
    defaults: Mapping[str, int] = field(default_factory=dict)
    heads_fill_hidden_size: bool = False  # llama.cpp ignores head_dim for this family


@dataclass(frozen=True, slots=True)
class EncoderArchitecture:
    head: tuple[str, str] | None = None  # a reranker's two last layers
    counts_from_padding: bool = False
    gguf_name: str = "bert"


EMBEDDING = Module("model.embed_tokens", "token_embd", ("vocab_size", "hidden_size"))
FINAL_NORM = Module("model.norm", "output_norm", ("hidden_size",))
OUTPUT = Module("lm_head", "output", ("vocab_size", "hidden_size"))

_ATTENTION_NORM = Module("input_layernorm", "attn_norm", ("hidden_size",))
_QUERY = Module("self_attn.q_proj", "attn_q", ("query_size", "hidden_size"), takes_bias=True)
_KEY = Module("self_attn.k_proj", "attn_k", ("kv_size", "hidden_size"), takes_bias=True)
_VALUE = Module("self_attn.v_proj", "attn_v", ("kv_size", "hidden_size"), takes_bias=True)
_ATTENTION_OUTPUT = Module("self_attn.o_proj", "attn_output", ("hidden_size", "query_size"))
_MLP_NORM = Module("post_attention_layernorm", "ffn_norm", ("hidden_size",))
_MLP = (
    Module("mlp.gate_proj", "ffn_gate", ("intermediate_size", "hidden_size")),
    Module("mlp.up_proj", "ffn_up", ("intermediate_size", "hidden_size")),
    Module("mlp.down_proj", "ffn_down", ("hidden_size", "intermediate_size")),
)

_LLAMA_LAYER = (
    _ATTENTION_NORM,
    replace(_QUERY, interleave_heads=True),
    replace(_KEY, interleave_heads=True),
    _VALUE,
    replace(_ATTENTION_OUTPUT, takes_bias=True),
    _MLP_NORM,
    *(replace(module, takes_bias=True) for module in _MLP),
)
_QWEN2_LAYER = (_ATTENTION_NORM, _QUERY, _KEY, _VALUE, _ATTENTION_OUTPUT, _MLP_NORM, *_MLP)
_QWEN3_LAYER = (
    *_QWEN2_LAYER,
    Module("self_attn.q_norm", "attn_q_norm", ("head_size",)),
    Module("self_attn.k_norm", "attn_k_norm", ("head_size",)),
)

_MISTRAL_DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
    "use_sliding_window": True,
}
_QWEN_DEFAULTS = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32_768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}

# By the class that config.json names.
ARCHITECTURES = {
    "LlamaForCausalLM": Architecture("llama", _LLAMA_LAYER),
    "MistralForCausalLM": Architecture("llama", _LLAMA_LAYER, _MISTRAL_DEFAULTS),
    "Qwen2ForCausalLM": Architecture(
        "qwen2", _QWEN2_LAYER, _QWEN_DEFAULTS, heads_fill_hidden_size=True
    ),
    "Qwen3ForCausalLM": Architecture("qwen3", _QWEN3_LAYER, _QWEN_DEFAULTS | {"head_dim": 128}),
}
# Saved without the output layer, as embedding models are.
ARCHITECTURES |= {
    name.replace("ForCausalLM", "Model"): family for name, family in ARCHITECTURES.items()
}

ENCODERS = {
    "BertModel": EncoderArchitecture(),
    "BertForMaskedLM": EncoderArchitecture(),
    "BertForSequenceClassification": EncoderArchitecture(("pooler.dense", "classifier")),
    "XLMRobertaModel": EncoderArchitecture(counts_from_padding=True),
    "XLMRobertaForMaskedLM": EncoderArchitecture(counts_from_padding=True),
    "XLMRobertaForSequenceClassification": EncoderArchitecture(
        ("classifier.dense", "classifier.out_proj"), counts_from_padding=True
    ),
}
