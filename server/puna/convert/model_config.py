"""Reads a checkpoint's config.json, and writes its sizes and RoPE settings as GGUF metadata."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from gguf import GGUFWriter, RopeScalingType
from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from puna.convert import architectures
from puna.convert.architectures import DECODERS, ENCODERS, SQUARE, DecoderArchitecture, Module
from puna.convert.checkpoint import (
    GGUF_ADVICE,
    SUBFOLDER_ADVICE,
    Floats,
    damaged,
    read_json,
    unsupported,
)
from puna.errors import ModelFileError

CONFIG_FILE = "config.json"

# "dynamic" only scales positions past the trained length, which are never served.
_ROPE_TYPES = ("default", "dynamic", "linear", "yarn", "llama3")
_MAX_CONTEXT = 2**31 - 1
_YARN_RAMP = (32, 1, True)  # These are the defaults of beta_fast, beta_slow and truncate.
_ENCODER_ACTIVATIONS = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")

# These are bounded because lists of such lengths are built before any weight has been seen.
Size = Annotated[int, Field(gt=0, le=2**22)]
Count = Annotated[int, Field(gt=0, le=2**12)]


class RopeConfig(BaseModel):
    """`rope_parameters`, or the older `rope_scaling`, of config.json."""

    rope_type: str | None = None
    type: str | None = None  # This is the older name of rope_type.
    rope_theta: PositiveFloat = 10_000
    factor: PositiveFloat = 1
    original_max_position_embeddings: PositiveInt | None = None

    low_freq_factor: PositiveFloat = 1
    high_freq_factor: PositiveFloat = 4

    attention_factor: PositiveFloat | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    beta_fast: float = 32
    beta_slow: float = 1
    truncate: bool = True

    @property
    def kind(self) -> str:
        return self.rope_type or self.type or "default"

    @property
    def yarn_length(self) -> int:
        """The context length that YaRN extends the model to, or 0 if that is not stated."""
        original = self.original_max_position_embeddings if self.kind == "yarn" else None
        return int(min(original * self.factor, _MAX_CONTEXT)) if original else 0

    def write(self, writer: GGUFWriter, context_length: int) -> None:
        writer.add_rope_freq_base(self.rope_theta)
        if self.kind in ("linear", "yarn"):
            writer.add_rope_scaling_type(RopeScalingType(self.kind))
            writer.add_rope_scaling_factor(self.factor)
        if self.kind == "yarn":
            original = self.original_max_position_embeddings or context_length
            writer.add_rope_scaling_orig_ctx_len(original)
            # llama.cpp multiplies this with YaRN's usual magnitude.
            if (correction := self._attention_magnitude() / self._yarn_magnitude(1)) != 1:
                writer.add_rope_scaling_attn_factors(correction)

    def frequency_divisors(self, head_size: int) -> Floats | None:
        """Llama 3 divides low frequencies by `factor`, keeps high ones and blends the rest."""
        if self.kind != "llama3":
            return None
        wavelengths = 2 * math.pi * self.rope_theta ** (np.arange(0, head_size, 2) / head_size)
        rotations = (self.original_max_position_embeddings or 8192) / wavelengths
        share_kept = np.interp(rotations, (self.low_freq_factor, self.high_freq_factor), (0, 1))
        return np.asarray(1 / (share_kept + (1 - share_kept) / self.factor), np.float32)

    def _attention_magnitude(self) -> float:
        if self.attention_factor:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self._yarn_magnitude(self.mscale) / self._yarn_magnitude(self.mscale_all_dim)
        return self._yarn_magnitude(1)

    def _yarn_magnitude(self, weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(self.factor, 1))


class ConfigIdentity(BaseModel):
    """The fields that are read first, to learn whether the architecture is supported."""

    architectures: list[str] | None = None
    model_type: str = ""
    quantization_config: dict[str, Any] | None = None
    quantization: dict[str, Any] | None = None  # MLX uses this name.

    @property
    def class_name(self) -> str:
        return self.architectures[0] if self.architectures else self.model_type


class _TransformerConfig(ConfigIdentity):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Count
    num_attention_heads: Count

    def shape_of(self, module: Module) -> tuple[int, ...]:
        return tuple(getattr(self, dimension) for dimension in module.shape)

    def _write_sizes(self, writer: GGUFWriter) -> None:
        writer.add_block_count(self.num_hidden_layers)
        writer.add_embedding_length(self.hidden_size)
        writer.add_feed_forward_length(self.intermediate_size)
        writer.add_head_count(self.num_attention_heads)


class DecoderConfig(_TransformerConfig):
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Annotated[int, Field(gt=0, lt=2**32)] = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    rope_theta: PositiveFloat | None = None
    rope_scaling: RopeConfig | None = None
    rope_parameters: RopeConfig | None = None
    sliding_window: int | None = None
    use_sliding_window: bool | None = None
    max_window_layers: int | None = None  # Qwen's layers slide only from this one on.
    layer_types: list[str] | None = None
    is_causal: bool = True  # Some embedding models let each token see the whole text.

    @model_validator(mode="before")
    @classmethod
    def _with_family_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        family = DECODERS[ConfigIdentity.model_validate(given).class_name]
        return {**family.defaults, **given}

    @property
    def architecture(self) -> DecoderArchitecture:
        return DECODERS[self.class_name]

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def query_size(self) -> int:
        return self.num_attention_heads * self.head_size

    @property
    def kv_size(self) -> int:
        return self.kv_heads * self.head_size

    @property
    def rope(self) -> RopeConfig:
        rope = self.rope_scaling or self.rope_parameters or RopeConfig()
        if self.rope_theta and "rope_theta" not in rope.model_fields_set:
            return rope.model_copy(update={"rope_theta": self.rope_theta})
        return rope

    @property
    def trained_length(self) -> int:
        """Users add YaRN as model cards tell them to, without raising the stated length."""
        return max(self.max_position_embeddings, self.rope.yarn_length)

    @property
    def effective_window(self) -> int | None:
        """The sliding window, if any layer has one that is shorter than the context."""
        if self.layer_types:
            any_layer_slides = "sliding_attention" in self.layer_types
        else:
            any_layer_slides = (self.max_window_layers or 0) < self.num_hidden_layers
        window = self.sliding_window if self.use_sliding_window and any_layer_slides else None
        return window if window and window < self.trained_length else None

    @property
    def weight_count(self) -> int:
        modules = self.modules(with_output=not self.tie_word_embeddings)
        return sum(math.prod(self.shape_of(module)) for module in modules)

    def modules(self, *, with_output: bool) -> Iterator[Module]:
        """Yields the modules under their full names, in the order in which they run."""
        yield architectures.EMBEDDING
        for layer in range(self.num_hidden_layers):
            for module in self.architecture.layer:
                yield module.in_layer("model.layers", layer)
        yield architectures.FINAL_NORM
        if with_output:
            yield architectures.OUTPUT

    def write(self, writer: GGUFWriter) -> None:
        writer.add_vocab_size(self.vocab_size)
        # llama.cpp has no sliding window for these families, so it is exact only up to that length.
        writer.add_context_length(self.effective_window or self.trained_length)
        self._write_sizes(writer)
        writer.add_head_count_kv(self.kv_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(self.rms_norm_eps)
        writer.add_rope_dimension_count(self.head_size)
        if not self.is_causal:
            writer.add_causal_attention(False)
        self.rope.write(writer, self.max_position_embeddings)


class EncoderConfig(_TransformerConfig):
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
    def architecture(self) -> architectures.EncoderArchitecture:
        return ENCODERS[self.class_name]

    @property
    def label_count(self) -> int:
        return len(self.id2label) if self.id2label else self.num_labels

    @property
    def first_position(self) -> int:
        """The row of the position embedding that a text's first token uses."""
        if not self.architecture.counts_from_padding:
            return 0
        return (1 if self.pad_token_id is None else self.pad_token_id) + 1

    @property
    def weight_count(self) -> int:
        return sum(math.prod(self.shape_of(module)) for module in self.modules())

    def modules(self) -> Iterator[Module]:
        yield from architectures.ENCODER_INPUT
        for layer in range(self.num_hidden_layers):
            for module in architectures.ENCODER_LAYER:
                yield replace(module.in_layer("encoder.layer", layer), takes_bias=True)
        if self.architecture.head:
            pooler, classifier = self.architecture.head
            yield Module(pooler, "cls", SQUARE, takes_bias=True, keeps_f32=True)
            shape = ("label_count", "hidden_size")
            yield Module(classifier, "cls.output", shape, takes_bias=True, keeps_f32=True)

    def write(self, writer: GGUFWriter) -> None:
        writer.add_context_length(self.max_position_embeddings - self.first_position)
        self._write_sizes(writer)
        writer.add_layer_norm_eps(self.layer_norm_eps)
        writer.add_causal_attention(False)
        writer.add_token_type_count(self.type_vocab_size)


ModelConfig = DecoderConfig | EncoderConfig


def read_config(folder: Path) -> ModelConfig:
    """Refuses a model that cannot be converted faithfully."""
    path = folder / CONFIG_FILE
    identity = read_json(path, ConfigIdentity)
    _check_identity(identity)
    return _read_encoder(path) if identity.class_name in ENCODERS else _read_decoder(path)


def _read_encoder(path: Path) -> EncoderConfig:
    config = read_json(path, EncoderConfig)
    if config.hidden_size % config.num_attention_heads:
        raise damaged(path, "hidden_size is not a multiple of num_attention_heads")
    if config.first_position >= config.max_position_embeddings:
        raise damaged(path, "pad_token_id leaves no position for a text")
    if config.hidden_act not in _ENCODER_ACTIVATIONS:
        raise unsupported(CONFIG_FILE, f"the activation {config.hidden_act!r}")
    if config.position_embedding_type != "absolute":
        raise unsupported(CONFIG_FILE, f"positions of the type {config.position_embedding_type!r}")
    if config.is_decoder:
        raise unsupported(CONFIG_FILE, "a BERT that decodes")
    if config.architecture.head and config.label_count != 1:
        feature = f"a classifier with {config.label_count} labels, where a reranker has one score"
        raise unsupported(CONFIG_FILE, feature)
    return config


def _read_decoder(path: Path) -> DecoderConfig:
    config = read_json(path, DecoderConfig)
    if config.num_attention_heads % config.kv_heads:
        raise damaged(path, "num_attention_heads is not a multiple of num_key_value_heads")
    if config.head_size == 0 or config.head_size % 2:
        raise damaged(path, f"heads of size {config.head_size} cannot be rotated in pairs")
    if config.architecture.heads_fill_hidden_size and config.query_size != config.hidden_size:
        raise unsupported(CONFIG_FILE, f"a head_dim of {config.head_size} in a {config.class_name}")
    if config.hidden_act not in ("silu", "swish"):
        raise unsupported(CONFIG_FILE, f"the activation {config.hidden_act!r}")
    rope = config.rope
    if rope.kind not in _ROPE_TYPES:
        raise unsupported(CONFIG_FILE, f"RoPE scaling of type {rope.kind!r}")
    if rope.kind == "yarn" and (rope.beta_fast, rope.beta_slow, rope.truncate) != _YARN_RAMP:
        raise unsupported(CONFIG_FILE, "YaRN with its own beta_fast, beta_slow or truncate")
    return config


def _check_identity(identity: ConfigIdentity) -> None:
    if not identity.class_name:
        raise ModelFileError(f"{CONFIG_FILE} names no architecture; {SUBFOLDER_ADVICE}")
    if identity.class_name not in DECODERS | ENCODERS:
        raise ModelFileError(
            f"the architecture {identity.class_name} cannot be converted from safetensors "
            f"(supported: {', '.join(DECODERS | ENCODERS)}): {GGUF_ADVICE}"
        )
    if quantization := identity.quantization_config or identity.quantization:
        method = quantization.get("quant_method", "an unnamed method")
        raise ModelFileError(
            f"the checkpoint is already quantised, by {method}: use the unquantised original "
            f"with a type such as Q4_K_M, or {GGUF_ADVICE}"
        )
