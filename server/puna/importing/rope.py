"""Says a checkpoint's rotary position settings in the terms that llama.cpp reads."""

import math

import numpy as np
from gguf import GGUFWriter, RopeScalingType
from pydantic import BaseModel, PositiveFloat, PositiveInt

from puna.importing.safetensors import Floats

# "dynamic" only stretches positions past the trained length, which are never served.
_SUPPORTED_KINDS = ("default", "dynamic", "linear", "yarn", "llama3")
_LONGEST_CONTEXT = 2**31 - 1
_YARN_RAMP = (32, 1, True)  # beta_fast, beta_slow, truncate


class RopeConfig(BaseModel):
    """`rope_parameters`, or the older `rope_scaling`, of config.json."""

    rope_type: str | None = None
    type: str | None = None  # the older spelling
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
    def unsupported_feature(self) -> str | None:
        if self.kind not in _SUPPORTED_KINDS:
            return f"RoPE scaling of type {self.kind!r}"
        if self.kind == "yarn" and (self.beta_fast, self.beta_slow, self.truncate) != _YARN_RAMP:
            return "YaRN with its own beta_fast, beta_slow or truncate"
        return None

    @property
    def yarn_length(self) -> int:
        """The context that YaRN stretches the model to, or 0 if the settings do not say."""
        original = self.original_max_position_embeddings if self.kind == "yarn" else None
        return int(min(original * self.factor, _LONGEST_CONTEXT)) if original else 0

    def write(self, writer: GGUFWriter, context_length: int) -> None:
        writer.add_rope_freq_base(self.rope_theta)
        if self.kind in ("linear", "yarn"):
            writer.add_rope_scaling_type(RopeScalingType(self.kind))
            writer.add_rope_scaling_factor(self.factor)
        if self.kind == "yarn":
            writer.add_rope_scaling_orig_ctx_len(
                self.original_max_position_embeddings or context_length
            )
            # llama.cpp multiplies this with YaRN's usual magnitude.
            if (correction := self._attention_magnitude() / self._yarn_magnitude(1)) != 1:
                writer.add_rope_scaling_attn_factors(correction)

    def frequency_divisors(self, head_size: int) -> Floats | None:
        """Llama 3 slows its long waves by `factor`, keeps its short ones and blends the rest."""
        if self.kind != "llama3":
            return None
        wavelengths = 2 * math.pi * self.rope_theta ** (np.arange(0, head_size, 2) / head_size)
        turns = (self.original_max_position_embeddings or 8192) / wavelengths
        share_kept = np.interp(turns, (self.low_freq_factor, self.high_freq_factor), (0, 1))
        return np.asarray(1 / (share_kept + (1 - share_kept) / self.factor), np.float32)

    def _attention_magnitude(self) -> float:
        if self.attention_factor:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self._yarn_magnitude(self.mscale) / self._yarn_magnitude(self.mscale_all_dim)
        return self._yarn_magnitude(1)

    def _yarn_magnitude(self, weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(self.factor, 1))
