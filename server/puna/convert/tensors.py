"""Decides each GGUF tensor's name and type, and produces its bytes in bounded memory."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from gguf import GGML_QUANT_SIZES, quants
from gguf import GGMLQuantizationType as TensorType

from puna.convert.architectures import (
    EMBEDDING,
    OUTPUT,
    POSITIONS,
    UNUSED_PREFIXES,
    Module,
    plain_name,
)
from puna.convert.checkpoint import Floats, StoredTensor, damaged
from puna.convert.metadata import Metadata
from puna.convert.model_config import CONFIG_FILE, DecoderConfig, EncoderConfig, ModelConfig
from puna.errors import ModelFileError

_VALUES_AT_ONCE = 2**20
_F16_MAX = float(np.finfo(np.float16).max)
_MAX_VALUE = {TensorType.F16: _F16_MAX, TensorType.Q8_0: 127 * _F16_MAX}
# Older checkpoints saved these, though they follow from the config.
_DERIVED_SUFFIX = ".rotary_emb.inv_freq"


class OutOfRangeError(ModelFileError):
    """A weight is too large for the type that was asked for."""


@dataclass(frozen=True, slots=True)
class PlannedTensor:
    name: str
    shape: tuple[int, ...]
    type: TensorType
    read: Callable[[], Iterable[Floats]]
    keeps_f32: bool = False  # It is F32 on purpose, so it does not count as a fallback.

    @property
    def size_bytes(self) -> int:
        block_values, block_bytes = GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // block_values * block_bytes

    def encode(self) -> Iterator[bytes]:
        for rows in self.read():
            # The scale of a block of nearly zero weights has no finite inverse; it decodes as 0.
            with np.errstate(over="ignore", invalid="ignore"):
                encoded = quants.quantize(rows, self.type)
            yield encoded.tobytes()


def plan_tensors(
    metadata: Metadata, stored: dict[str, StoredTensor], matrix_type: TensorType | None
) -> list[PlannedTensor]:
    """Without a `matrix_type`, each matrix keeps the type that it is stored in."""
    config = metadata.config
    if isinstance(config, EncoderConfig):
        unclaimed = {plain_name(name): tensor for name, tensor in stored.items()}
        plan = _claim(config, config.modules(), unclaimed, matrix_type)
        unused: tuple[str, ...] = UNUSED_PREFIXES
    else:
        unclaimed = _decoder_names(config, stored)
        has_output = f"{OUTPUT.source}.weight" in unclaimed or not config.tie_word_embeddings
        modules = config.modules(with_output=has_output and not metadata.pooling)
        plan = _rope_tensors(config) + _claim(config, modules, unclaimed, matrix_type)
        unused = (f"{OUTPUT.source}.",)  # An embedding model does not need its output layer.
    if extras := [name for name in unclaimed if not name.startswith(unused)]:
        extra = unclaimed[min(extras)]
        raise ModelFileError(
            f"{extra.path.name} holds {extra.name}, which is no part of the "
            f"{config.class_name} that {CONFIG_FILE} describes"
        )
    return plan


def _decoder_names(
    config: DecoderConfig, stored: dict[str, StoredTensor]
) -> dict[str, StoredTensor]:
    embedding, output = f"{EMBEDDING.source}.weight", f"{OUTPUT.source}.weight"
    # A model that was saved without its output layer has no prefix on its names.
    prefix = "model." if embedding.removeprefix("model.") in stored else ""
    named = {prefix + name: stored[name] for name in stored if not name.endswith(_DERIVED_SUFFIX)}
    if config.tie_word_embeddings and embedding not in named and output in named:
        named[embedding] = named.pop(output)  # A tied pair is saved under either name.
    return named


def _rope_tensors(config: DecoderConfig) -> list[PlannedTensor]:
    if (divisors := config.rope.frequency_divisors(config.head_size)) is None:
        return []
    return [PlannedTensor("rope_freqs.weight", divisors.shape, TensorType.F32, lambda: [divisors])]


def _claim(
    config: ModelConfig,
    modules: Iterable[Module],
    unclaimed: dict[str, StoredTensor],
    matrix_type: TensorType | None,
) -> list[PlannedTensor]:
    """Plans each module's tensors, and removes them from `unclaimed`."""
    plan = []
    for module in modules:
        if f"{module.source}.weight" not in unclaimed:
            raise ModelFileError(f"the checkpoint's safetensors lack {module.source}.weight")
        if f"{module.source}.bias" in unclaimed and not module.takes_bias:
            raise ModelFileError(
                f"the checkpoint has {module.source}.bias, which llama.cpp does not support "
                f"in a {config.class_name}"
            )
        shape, head_size, first_row = config.shape_of(module), None, 0
        if isinstance(config, EncoderConfig):
            first_row = config.first_position if module is POSITIONS else 0
        elif module.interleave_heads:
            head_size = config.head_size
        for part, part_shape in (("weight", shape), ("bias", shape[:1])):
            if tensor := unclaimed.pop(f"{module.source}.{part}", None):
                _check_shape(tensor, part_shape)
                tensor = tensor.from_row(first_row)
                kind = TensorType.F32 if module.keeps_f32 else _choose_type(tensor, matrix_type)
                read = partial(_read, tensor, kind, head_size)
                name = f"{module.target}.{part}"
                plan.append(PlannedTensor(name, tensor.shape, kind, read, module.keeps_f32))
    return plan


def _check_shape(tensor: StoredTensor, expected: tuple[int, ...]) -> None:
    if tensor.shape != expected:
        raise ModelFileError(
            f"{tensor.name} in {tensor.path.name} has the shape {list(tensor.shape)}, "
            f"but {CONFIG_FILE} implies {list(expected)}"
        )


def _choose_type(tensor: StoredTensor, matrix_type: TensorType | None) -> TensorType:
    if len(tensor.shape) == 1:
        return TensorType.F32  # llama.cpp accepts no other type for norms and biases.
    if matrix_type is None:
        return tensor.type
    block_values, _ = GGML_QUANT_SIZES[matrix_type]
    return TensorType.F16 if tensor.shape[-1] % block_values else matrix_type


def _read(tensor: StoredTensor, target: TensorType, head_size: int | None) -> Iterator[Floats]:
    group_rows = head_size or 1
    group_values = group_rows * math.prod(tensor.shape[1:])
    for rows in tensor.read_rows(group_rows * max(1, _VALUES_AT_ONCE // group_values)):
        _check_range(rows, tensor, target)
        yield _interleave_halves(rows, head_size) if head_size else rows


def _check_range(rows: Floats, tensor: StoredTensor, target: TensorType) -> None:
    largest = float(np.abs(rows).max())
    if not math.isfinite(largest):
        raise damaged(tensor.path, f"{tensor.name} holds values that are not finite")
    if largest > _MAX_VALUE.get(target, math.inf):
        raise OutOfRangeError(
            f"{tensor.name} in {tensor.path.name} holds values too large for {target.name}: "
            "convert to BF16 instead"
        )


def _interleave_halves(rows: Floats, head_size: int) -> Floats:
    """Reorders each head's rows from a0 a1 .. b0 b1 .. to a0 b0 a1 b1 .."""
    order_in_head = np.arange(head_size).reshape(2, -1).T.ravel()
    head_starts = np.arange(0, len(rows), head_size)
    return rows[np.add.outer(head_starts, order_in_head).ravel()]
