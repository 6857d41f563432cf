"""A checkpoint's config.json: which model it is, and how large."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from gguf import GGUFWriter
from pydantic import BaseModel, Field, PositiveFloat, model_validator

from puna.errors import ModelFileError
from puna.importing.architectures import (
    ARCHITECTURES,
    EMBEDDING,
    FINAL_NORM,
    OUTPUT,
    Architecture,
    Module,
)
from puna.importing.files import WAY_OUT, damaged, read_json
from puna.importing.rope import Rope

CONFIG_FILE = "config.json"

# Bounded, since lists of these lengths are built before any weight has been seen.
_Size = Annotated[int, Field(gt=0, le=2**22)]
_Count = Annotated[int, Field(gt=0, le=2**12)]


class _Identity(BaseModel):
    """What every config.json has in common, whatever its architecture."""

    architectures: list[str] | None = None
    model_type: str = ""
    quantization_config: dict[str, Any] | None = None
    quantization: dict[str, Any] | None = None  # MLX's spelling

    @property
    def class_name(self) -> str:
        return self.architectures[0] if self.architectures else self.model_type


class ModelConfig(_Identity):
    vocab_size: _Size
    hidden_size: _Size
    intermediate_size: _Size
    num_hidden_layers: _Count
    num_attention_heads: _Count
    num_key_value_heads: _Count | None = None
    head_dim: _Count | None = None
    max_position_embeddings: Annotated[int, Field(gt=0, lt=2**32)] = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    rope_theta: PositiveFloat | None = None
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None
    sliding_window: int | None = None
    use_sliding_window: bool | None = None
    max_window_layers: int | None = None  # Qwen's layers slide only from this one on
    layer_types: list[str] | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_family_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        family = ARCHITECTURES[_Identity.model_validate(given).class_name]
        return {**family.defaults, **given}

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.class_name]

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
    def rope(self) -> Rope:
        rope = self.rope_scaling or self.rope_parameters or Rope()
        if self.rope_theta and "rope_theta" not in rope.model_fields_set:
            return rope.model_copy(update={"rope_theta": self.rope_theta})
        return rope

    @property
    def effective_window(self) -> int | None:
        """How far back some layer looks, if that is less than the context."""
        if self.layer_types:
            any_layer_slides = "sliding_attention" in self.layer_types
        else:
            any_layer_slides = (self.max_window_layers or 0) < self.num_hidden_layers
        window = self.sliding_window if self.use_sliding_window and any_layer_slides else None
        return window if window and window < self.max_position_embeddings else None

    @property
    def weight_count(self) -> int:
        modules = self.modules(with_output=not self.tie_word_embeddings)
        return sum(math.prod(self.shape_of(module)) for module in modules)

    def shape_of(self, module: Module) -> tuple[int, ...]:
        return tuple(getattr(self, dimension) for dimension in module.shape)

    def modules(self, *, with_output: bool) -> Iterator[Module]:
        """The model's parts under their full names, in the order in which they run."""
        yield EMBEDDING
        for layer in range(self.num_hidden_layers):
            for module in self.architecture.layer:
                yield replace(
                    module,
                    source=f"model.layers.{layer}.{module.source}",
                    target=f"blk.{layer}.{module.target}",
                )
        yield FINAL_NORM
        if with_output:
            yield OUTPUT

    def write(self, writer: GGUFWriter) -> None:
        writer.add_vocab_size(self.vocab_size)
        writer.add_context_length(self.max_position_embeddings)
        writer.add_block_count(self.num_hidden_layers)
        writer.add_embedding_length(self.hidden_size)
        writer.add_feed_forward_length(self.intermediate_size)
        writer.add_head_count(self.num_attention_heads)
        writer.add_head_count_kv(self.kv_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(self.rms_norm_eps)
        writer.add_rope_dimension_count(self.head_size)
        self.rope.write(writer, self.max_position_embeddings)


def read_config(folder: Path) -> ModelConfig:
    """Refuses a model that cannot be converted faithfully."""
    path = folder / CONFIG_FILE
    _check_identity(read_json(path, _Identity))
    config = read_json(path, ModelConfig)
    if config.num_attention_heads % config.kv_heads:
        raise damaged(path, "num_attention_heads is not a multiple of num_key_value_heads")
    if config.head_size == 0 or config.head_size % 2:
        raise damaged(path, f"heads of size {config.head_size} cannot be rotated in pairs")
    if config.architecture.heads_fill_hidden_size and config.query_size != config.hidden_size:
        raise _unsupported(f"a head_dim of {config.head_size} in a {config.class_name}")
    if config.hidden_act not in ("silu", "swish"):
        raise _unsupported(f"the activation {config.hidden_act!r}")
    if feature := config.rope.unsupported_feature:
        raise _unsupported(feature)
    return config


def _check_identity(identity: _Identity) -> None:
    if not identity.class_name:
        # `ollama create` drops the names of subfolders, so another config.json can take its place.
        raise ModelFileError(
            f"{CONFIG_FILE} names no architecture; if a subfolder of the checkpoint has a "
            f"{CONFIG_FILE} too, move that one away"
        )
    if identity.class_name not in ARCHITECTURES:
        raise ModelFileError(
            f"the architecture {identity.class_name} cannot be converted from safetensors "
            f"(supported: {', '.join(ARCHITECTURES)}): {WAY_OUT}"
        )
    if settings := identity.quantization_config or identity.quantization:
        method = settings.get("quant_method", "an unnamed method")
        raise ModelFileError(
            f"the checkpoint is already quantised, by {method}: use the unquantised original "
            f"with a type such as Q4_K_M, or {WAY_OUT}"
        )


def _unsupported(feature: str) -> ModelFileError:
    return ModelFileError(f"{CONFIG_FILE} asks for {feature}, which is not supported: {WAY_OUT}")
