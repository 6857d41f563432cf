"""The model families that can be converted, as tables of their tensors' names and shapes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

_WIDTH = ("hidden_size",)
SQUARE = ("hidden_size", "hidden_size")


@dataclass(frozen=True, slots=True)
class Module:
    """A weight and perhaps a bias, with their names in the checkpoint and in the GGUF."""

    source: str
    target: str
    shape: tuple[str, ...]  # Each size is named by an attribute of the model's config.
    takes_bias: bool = False  # llama.cpp refuses a file with a bias that it would not use.
    # transformers rotates a head's two halves against each other; some GGUF architectures rotate
    # neighbouring rows, and need them reordered.
    interleave_heads: bool = False
    keeps_f32: bool = False  # Small tensors that affect every token are never quantised.

    def in_layer(self, source_prefix: str, layer: int) -> "Module":
        source = f"{source_prefix}.{layer}.{self.source}"
        return replace(self, source=source, target=f"blk.{layer}.{self.target}")


@dataclass(frozen=True, slots=True)
class DecoderArchitecture:
    gguf_name: str
    layer: tuple[Module, ...]
    # transformers assumes these values for the keys that config.json omits.
    defaults: Mapping[str, int] = field(default_factory=dict)
    heads_fill_hidden_size: bool = False  # llama.cpp ignores head_dim for this family.


@dataclass(frozen=True, slots=True)
class EncoderArchitecture:
    head: tuple[str, str] | None = None  # These are a reranker's last two layers.
    counts_from_padding: bool = False  # RoBERTa's positions start after the padding token's id.
    gguf_name: str = "bert"


EMBEDDING = Module("model.embed_tokens", "token_embd", ("vocab_size", "hidden_size"))
FINAL_NORM = Module("model.norm", "output_norm", _WIDTH)
OUTPUT = Module("lm_head", "output", ("vocab_size", "hidden_size"))

_ATTENTION_NORM = Module("input_layernorm", "attn_norm", _WIDTH)
_QUERY = Module("self_attn.q_proj", "attn_q", ("query_size", "hidden_size"), takes_bias=True)
_KEY = Module("self_attn.k_proj", "attn_k", ("kv_size", "hidden_size"), takes_bias=True)
_VALUE = Module("self_attn.v_proj", "attn_v", ("kv_size", "hidden_size"), takes_bias=True)
_ATTENTION_OUTPUT = Module("self_attn.o_proj", "attn_output", ("hidden_size", "query_size"))
_MLP_NORM = Module("post_attention_layernorm", "ffn_norm", _WIDTH)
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

# The keys are the class names in config.json.
DECODERS = {
    "LlamaForCausalLM": DecoderArchitecture("llama", _LLAMA_LAYER),
    "MistralForCausalLM": DecoderArchitecture("llama", _LLAMA_LAYER, _MISTRAL_DEFAULTS),
    "Qwen2ForCausalLM": DecoderArchitecture(
        "qwen2", _QWEN2_LAYER, _QWEN_DEFAULTS, heads_fill_hidden_size=True
    ),
    "Qwen3ForCausalLM": DecoderArchitecture(
        "qwen3", _QWEN3_LAYER, _QWEN_DEFAULTS | {"head_dim": 128}
    ),
}
# Embedding models are saved without the output layer, under a class such as Qwen3Model.
DECODERS |= {name.replace("ForCausalLM", "Model"): family for name, family in DECODERS.items()}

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

POSITIONS = Module(
    "embeddings.position_embeddings",
    "position_embd",
    ("max_position_embeddings", "hidden_size"),
    keeps_f32=True,
)
ENCODER_INPUT = (
    Module("embeddings.word_embeddings", "token_embd", ("vocab_size", "hidden_size")),
    Module(
        "embeddings.token_type_embeddings",
        "token_types",
        ("type_vocab_size", "hidden_size"),
        keeps_f32=True,
    ),
    POSITIONS,
    Module("embeddings.LayerNorm", "token_embd_norm", _WIDTH, takes_bias=True),
)
ENCODER_LAYER = (
    Module("attention.self.query", "attn_q", SQUARE),
    Module("attention.self.key", "attn_k", SQUARE),
    Module("attention.self.value", "attn_v", SQUARE),
    Module("attention.output.dense", "attn_output", SQUARE),
    Module("attention.output.LayerNorm", "attn_output_norm", _WIDTH),
    Module("intermediate.dense", "ffn_up", ("intermediate_size", "hidden_size")),
    Module("output.dense", "ffn_down", ("hidden_size", "intermediate_size")),
    Module("output.LayerNorm", "layer_output_norm", _WIDTH),
)

_PREFIXES = ("bert.", "roberta.")
_OLD_SUFFIXES = {".gamma": ".weight", ".beta": ".bias"}
# These heads are left over from pre-training, and an embedding does not use them.
UNUSED_PREFIXES = ("pooler.", "cls.", "lm_head.")


def plain_name(name: str) -> str:
    """Normalises a tensor's name, which varies with the transformers class and version."""
    for prefix in _PREFIXES:
        name = name.removeprefix(prefix)
    stem, dot, last = name.rpartition(".")
    return stem + _OLD_SUFFIXES.get(dot + last, dot + last)
