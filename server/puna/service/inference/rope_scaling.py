"""A model under the RoPE options: what llama.cpp is told, and how long a context that allows.

The options become overrides of the file's metadata. Like any other override, they decide which
names share a worker and which snapshots are valid. They reach sliding-window layers in exactly the
architectures where the file's own settings would.
"""

import math
from dataclasses import dataclass, replace

from puna.catalog.model import Model
from puna.gguf.header import Header
from puna.options import Options

_MAX_CONTEXT = 2**31 - 1
# llama.cpp's `llama_model_rope_type` is none for these architectures. Some have a table of
# positions, and would abort past its end.
_WITHOUT_ROPE = frozenset({
    "arwkv7", "bloom", "glm5-next", "gpt2", "gptj", "inkling2", "inkling2_loop", "jais", "jamba",
    "jina-bert-v2", "kimi-k3", "kimi-k31", "kimi-linear", "mamba", "mamba2", "metis16", "mpt",
    "nemotron_h", "nemotron_h_moe", "refact", "rwkv6", "rwkv6qwen2", "rwkv7", "starcoder",
})  # fmt: skip


@dataclass(frozen=True, slots=True)
class Rope:
    base: float
    factor: float  # This is the inverse of rope_frequency_scale.
    scaling: str

    @classmethod
    def of(cls, header: Header) -> "Rope":
        """Read a file's settings, with llama.cpp's defaults for those that it lacks."""

        def number(key: str) -> float:
            value = header.metadata.get(f"{header.architecture}.rope.{key}")
            return float(value) if isinstance(value, int | float) and 0 < value < math.inf else 0

        scaling = header.text(f"{header.architecture}.rope.scaling.type") or "linear"
        factor = number("scaling.factor") or number("scale_linear") or 1.0
        return cls(number("freq_base") or 10_000.0, 1.0 if scaling == "none" else factor, scaling)

    def under(self, options: Options) -> "Rope":
        """Clients send a scale of 1 as their default, so it leaves the file's own scaling alone."""
        base = options.rope_frequency_base or self.base
        if options.rope_scaling == "none":
            return Rope(base, 1.0, self.scaling if self.factor == 1 else "none")
        factor = 1 / options.rope_frequency_scale if _scales(options) else self.factor
        if factor == 1:
            return replace(self, base=base)
        inherited = "linear" if self.scaling == "none" else self.scaling
        return Rope(base, factor, options.rope_scaling or inherited)


def with_rope_options(model: Model, options: Options) -> Model:
    """Options that change nothing add no override, so the model keeps its worker and snapshots."""
    if not (_is_asked(options) and _has_rope(model.header)):
        return model
    own = Rope.of(model.header)
    asked = own.under(options)
    values: list[tuple[str, float | str, bool]] = [
        ("freq_base", asked.base, math.isclose(asked.base, own.base)),
        ("scaling.factor", asked.factor, math.isclose(asked.factor, own.factor)),
        ("scaling.type", asked.scaling, asked.scaling == own.scaling),
    ]
    prefix = f"{model.loaded_architecture}.rope."
    changes = tuple((prefix + key, value) for key, value, is_own in values if not is_own)
    weights = replace(model.weights, overrides=model.weights.overrides + changes)
    return replace(model, weights=weights)


def longest_context(header: Header, options: Options) -> int:
    """Return the ceiling on num_ctx, or 0 if the file does not state its trained length."""
    trained = header.context_length
    if not (trained and _is_asked(options) and _has_rope(header)):
        return trained
    own = Rope.of(header)
    asked = own.under(options)
    length = float(trained)
    if _scales(options) or asked.factor != own.factor:
        # The scale replaces the file's own, so it applies to the length before any scaling.
        original = _original_context(header) if own.factor != 1 else 0
        length = (original or trained / own.factor) * asked.factor
    # A higher base lengthens the longest wavelength roughly in proportion.
    length *= max(1, asked.base / own.base)
    return min(max(1, round(length)), _MAX_CONTEXT)


def cells_for_long_rope(header: Header) -> int:
    """llama.cpp picks LongRoPE's factors by the cache's size. They must not change as it grows."""
    if not header.tensor("rope_factors_long.weight"):
        return 0
    return _original_context(header) or header.context_length


def ineffective_rope_options(header: Header, options: Options) -> list[str]:
    """Return a warning if the RoPE options cannot have an effect."""
    if not _is_asked(options):
        return []
    if not _has_rope(header):
        return [f"The RoPE options were ignored, as {header.architecture} models do not use RoPE."]
    if options.rope_scaling == "none":
        return ["rope_frequency_scale was ignored, as rope_scaling is none."] * _scales(options)
    if options.rope_scaling and Rope.of(header).under(options).factor == 1:
        return [
            f"rope_scaling {options.rope_scaling} has no effect without a rope_frequency_scale, "
            "such as 0.25 for four times the context."
        ]
    return []


def _original_context(header: Header) -> int:
    """Return the length before the file's own scaling, or 0 if the file does not state it."""
    return header.integer(f"{header.architecture}.rope.scaling.original_context_length", 0)


def _scales(options: Options) -> bool:
    return options.rope_frequency_scale not in (0, 1)


def _is_asked(options: Options) -> bool:
    return bool(options.rope_frequency_base or options.rope_scaling or _scales(options))


def _has_rope(header: Header) -> bool:
    return header.architecture not in _WITHOUT_ROPE and not header.tensor("position_embd.weight")
