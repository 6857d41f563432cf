"""A request's `options`, which are also a model's parameters."""

import dataclasses
import difflib
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints

from puna import limits
from puna.errors import BadRequestError
from puna.messages.generate import CacheUse, Sampling
from puna.util.validation import Fields, Integer, in_lower_case, listed

DEFAULT_REPLY_LIMIT = 32_768
_BANNED = -1e9  # It is finite, so that banning every token still leaves a distribution.

# Frontends still send these, and they have no effect in Ollama either.
RETIRED_OPTIONS = frozenset({
    "tfs_z", "penalize_newline", "low_vram", "f16_kv", "logits_all", "vocab_only", "use_mlock",
    "numa", "num_gqa", "embedding_only",
})  # fmt: skip
# What clients send for "not set", which must not undo a model's parameter.
_UNSET = {"rope_frequency_base": 0, "rope_frequency_scale": 0, "rope_scaling": ""}


def _biases(value: object) -> dict[int, float]:
    """Reads OpenAI's {"id": bias} or llama-server's [[id, bias]]; a bias of false is a ban."""
    if isinstance(value, dict | list) and len(value) > limits.MAX_BIASES:
        raise ValueError(limits.over_limit(len(value), limits.MAX_BIASES))
    biases = {}
    pairs = value.items() if isinstance(value, dict) else value
    try:
        for token, bias in pairs:  # type: ignore[attr-defined]
            biases[int(str(token))] = _BANNED if bias is False else min(max(bias, _BANNED), 1e9)
    except (TypeError, ValueError):
        raise ValueError("must map token ids to numbers") from None
    return biases


def _unset_or_within(low: float, high: float) -> AfterValidator:
    def check(value: float) -> float:
        if value and not low <= value <= high:
            raise ValueError(f"must be from {low:g} to {high:g}, or 0 for the model's own")
        return value

    return AfterValidator(check)


# The bounds keep every logit finite, and every value inside its C type.
Number = Annotated[float, Field(ge=-1e6, le=1e6)]
Amount = Annotated[float, Field(ge=0, le=1e6)]
_Texts = list[Annotated[str, StringConstraints(max_length=limits.MAX_STOP_LENGTH)]]
Stops = Annotated[_Texts, Field(max_length=limits.MAX_STOPS), BeforeValidator(listed)]
Breakers = Annotated[_Texts, Field(max_length=limits.MAX_BREAKERS), BeforeValidator(listed)]


class Options(Fields):
    temperature: Number = 0.8
    top_k: Integer = 40
    top_p: Amount = 0.9
    min_p: Amount = 0
    typical_p: Amount = 1
    seed: Integer = -1
    repeat_penalty: Amount = 1
    repeat_last_n: Integer = 64
    presence_penalty: Number = 0
    frequency_penalty: Number = 0
    logit_bias: Annotated[dict[int, float], BeforeValidator(_biases)] = Field(default_factory=dict)
    mirostat: Integer = Field(0, ge=0, le=2)
    mirostat_tau: Amount = 5
    mirostat_eta: Amount = 0.1
    dry_multiplier: Amount = 0
    dry_base: Amount = 1.75
    dry_allowed_length: Integer = Field(2, ge=0, lt=2**31)
    dry_penalty_last_n: Integer = -1
    dry_sequence_breakers: Breakers = Field(default=["\n", ":", '"', "*"])
    xtc_probability: Amount = 0
    xtc_threshold: Amount = 0.1

    num_predict: Integer | None = None
    stop: Stops = Field(default_factory=list)
    num_keep: Integer = 4

    prompt_cache: Annotated[CacheUse, BeforeValidator(in_lower_case)] = "all"
    draft_num_predict: Integer = -1

    num_ctx: Integer = 0
    num_batch: Integer = 0
    num_thread: Integer = 0
    num_gpu: Integer = Field(-1, ge=-(2**31), lt=2**31)
    main_gpu: Integer = Field(0, ge=0, lt=2**31)
    use_mmap: bool | None = None

    rope_frequency_base: Annotated[float, _unset_or_within(1.01, 1e12)] = 0
    rope_frequency_scale: Annotated[float, _unset_or_within(1e-4, 100)] = 0
    rope_scaling: Annotated[
        Literal["linear", "yarn", "none", ""], BeforeValidator(in_lower_case)
    ] = ""

    def sampling(self, num_ctx: int) -> Sampling:
        def window(length: int) -> int:
            return num_ctx if length < 0 else min(length, num_ctx)

        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(Sampling)}
        values.update(
            top_k=min(max(self.top_k, 0), 2**31 - 1),
            repeat_penalty=max(self.repeat_penalty, 1e-3) if self.repeat_penalty else 1,
            repeat_last_n=window(self.repeat_last_n),
            dry_penalty_last_n=window(self.dry_penalty_last_n),
            logit_bias=tuple(self.logit_bias.items()),
            dry_sequence_breakers=tuple(self.dry_sequence_breakers),
        )
        return Sampling(**values)

    @property
    def threads(self) -> int | None:
        return self.num_thread if self.num_thread > 0 else None

    @property
    def reply_limit(self) -> int | None:
        """The most tokens in a reply, or None where only the context ends it."""
        if self.num_predict is None:
            return DEFAULT_REPLY_LIMIT
        return self.num_predict if self.num_predict > 0 else None


def merge_options(
    parameters: Mapping[str, Any], overrides: Mapping[str, Any], *, within: str = "options"
) -> Options:
    """Key by key, a request's options win over the model's parameters, then the defaults."""
    if len(overrides) > limits.MAX_OPTIONS:
        raise BadRequestError(f"{within}: {limits.over_limit(len(overrides), limits.MAX_OPTIONS)}")
    given = {key.lower(): value for key, value in overrides.items() if value is not None}
    for key, unset in _UNSET.items():
        if key in parameters and given.get(key) == unset:
            del given[key]
    return Options.read({**parameters, **given}, within=within)


def draft_limits(
    options: Options, parameters: Mapping[str, Any], overrides: Mapping[str, Any]
) -> tuple[int | None, int | None]:
    """Return the cap on every draft, and the cap on a draft model's or MTP heads'.

    A publisher tunes draft_num_predict for the model's own draft, so unless it is 0, it leaves
    lookups in the prompt alone. `options` merges the model's `parameters` and a request's
    `overrides`, and a 0 in either turns all drafts off.
    """
    if parameters.get("draft_num_predict") == 0:
        return 0, 0
    limit = options.draft_num_predict if options.draft_num_predict >= 0 else None
    is_asked = any(k.lower() == "draft_num_predict" and v is not None for k, v in overrides.items())
    return limit if is_asked or limit == 0 else None, limit


def unknown_options(options: Mapping[str, Any]) -> list[str]:
    """Returns a warning for each unknown option."""
    unknown = [
        key for key, value in options.items() if value is not None and key.lower() not in _ACCEPTED
    ]
    warnings = []
    for key in unknown[:16]:
        nearest = difflib.get_close_matches(key[:64], PARAMETER_TYPES, n=1, cutoff=0.8)
        hint = f"; did you mean {nearest[0]!r}?" if nearest else "."
        warnings.append(f"The option {key[:64]!r} is unknown and was ignored{hint}")
    return warnings


def _parameter_types() -> dict[str, type]:
    kinds: dict[str, type] = {"integer": int, "number": float, "boolean": bool, "string": str}
    kinds |= {"array": list, "object": dict}
    schemas = Options.model_json_schema()["properties"]
    return {
        name: kinds[schema.get("anyOf", [schema])[0]["type"]] for name, schema in schemas.items()
    }


# What a Modelfile's PARAMETER may set.
PARAMETER_TYPES = _parameter_types()
_ACCEPTED = PARAMETER_TYPES.keys() | RETIRED_OPTIONS
