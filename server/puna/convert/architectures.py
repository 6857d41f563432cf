"""The model families that can be converted, as data: decoders, and BERT and its kin."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from gguf import GGUFWriter
from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat

# Bounded, since lists of these lengths are built before any weight has been seen.
Size = Annotated[int, Field(gt=0, le=2**22)]
Count = Annotated[int, Field(gt=0, le=2**12)]

_WIDTH = ("hidden_size",)
_SQUARE = ("hidden_size", "hidden_size")
_ACTIVATIONS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")
_PREFIXES = ("bert.", "roberta.")
_OLD_SUFFIXES = {".gamma": ".weight", ".beta": ".bias"}
# What pre-training left, and an embedding does not pass through.
UNUSED_PREFIXES = ("pooler.", "cls.", "lm_head.")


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

POSITIONS = Module(
    "embeddings.position_embeddings",
    "position_embd",
    ("max_position_embeddings", "hidden_size"),
    is_exact=True,
)
_INPUT = (
    Module("embeddings.word_embeddings", "token_embd", ("vocab_size", "hidden_size")),
    Module(
        "embeddings.token_type_embeddings",
        "token_types",
        ("type_vocab_size", "hidden_size"),
        is_exact=True,
    ),
    POSITIONS,
    Module("embeddings.LayerNorm", "token_embd_norm", _WIDTH, takes_bias=True),
)
_LAYER = (
    Module("attention.self.query", "attn_q", _SQUARE),
    Module("attention.self.key", "attn_k", _SQUARE),
    Module("attention.self.value", "attn_v", _SQUARE),
    Module("attention.output.dense", "attn_output", _SQUARE),
    Module("attention.output.LayerNorm", "attn_output_norm", _WIDTH),
    Module("intermediate.dense", "ffn_up", ("intermediate_size", "hidden_size")),
    Module("output.dense", "ffn_down", ("hidden_size", "intermediate_size")),
    Module("output.LayerNorm", "layer_output_norm", _WIDTH),
)


def usual_name(name: str) -> str:
    """A tensor's name, whichever class and version of transformers saved it."""
    for prefix in _PREFIXES:
        name = name.removeprefix(prefix)
    stem, dot, last = name.rpartition(".")
    return stem + _OLD_SUFFIXES.get(dot + last, dot + last)


class EncoderConfig(ConfigIdentity):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Count
    num_attention_heads: Count
    max_position_embeddings: Size = 512
    type_vocab_size: Count = 2
    layer_norm_eps: PositiveFloat = 1e-12
    hidden_act: str = "gelu"
    position_embedding_type: str = "absolute"
    is_decoder: bool = False
    pad_token_id: NonNegativeInt | None = None
    id2label: dict[str, str] | None = None
    num_labels: Count = 2

    @property
    def architecture(self) -> EncoderArchitecture:
        return ENCODERS[self.class_name]

    @property
    def label_count(self) -> int:
        return len(self.id2label) if self.id2label else self.num_labels

    @property
    def first_position(self) -> int:
        """The row of a text's first token. RoBERTa's kin count on from the padding token's id."""
        if not self.architecture.counts_from_padding:
            return 0
        return (1 if self.pad_token_id is None else self.pad_token_id) + 1

    @property
    def unsupported_feature(self) -> str | None:
        if self.hidden_act not in _ACTIVATIONS:
            return f"the activation {self.hidden_act!r}"
        if self.position_embedding_type != "absolute":
            return f"positions of the type {self.position_embedding_type!r}"
        if self.is_decoder:
            return "a BERT that decodes"
        if self.architecture.head and self.label_count != 1:
            return f"a classifier with {self.label_count} labels, where a reranker has one score"
        return None

    @property
    def weight_count(self) -> int:
        return sum(math.prod(self.shape_of(module)) for module in self.modules())

    def shape_of(self, module: Module) -> tuple[int, ...]:
        return tuple(getattr(self, dimension) for dimension in module.shape)

    def modules(self) -> Iterator[Module]:
        yield from _INPUT
        for layer in range(self.num_hidden_layers):
            for module in _LAYER:
                source, target = f"encoder.layer.{layer}.", f"blk.{layer}."
                yield replace(
                    module,
                    source=source + module.source,
                    target=target + module.target,
                    takes_bias=True,
                )
        if self.architecture.head:
            pooler, classifier = self.architecture.head
            yield Module(pooler, "cls", _SQUARE, takes_bias=True, is_exact=True)
            shape = ("label_count", "hidden_size")
            yield Module(classifier, "cls.output", shape, takes_bias=True, is_exact=True)

    def write(self, writer: GGUFWriter) -> None:
        writer.add_context_length(self.max_position_embeddings - self.first_position)
        writer.add_block_count(self.num_hidden_layers)
        writer.add_embedding_length(self.hidden_size)
        writer.add_feed_forward_length(self.intermediate_size)
        writer.add_head_count(self.num_attention_heads)
        writer.add_layer_norm_eps(self.layer_norm_eps)
        writer.add_causal_attention(False)
        writer.add_token_type_count(self.type_vocab_size)
