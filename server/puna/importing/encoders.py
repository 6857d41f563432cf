"""BERT and its kin, which embed a text or score a pair of them."""

import math
from collections.abc import Iterator
from dataclasses import replace

from gguf import GGUFWriter
from pydantic import NonNegativeInt, PositiveFloat

from puna.importing.architectures import (
    ENCODERS,
    ConfigIdentity,
    Count,
    EncoderArchitecture,
    Module,
    Size,
)

_WIDTH = ("hidden_size",)
_SQUARE = ("hidden_size", "hidden_size")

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
_ACTIVATIONS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")
_PREFIXES = ("bert.", "roberta.")
_OLD_SUFFIXES = {".gamma": ".weight", ".beta": ".bias"}
# What pre-training left, and an embedding does not pass through.
UNUSED_PREFIXES = ("pooler.", "cls.", "lm_head.")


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
