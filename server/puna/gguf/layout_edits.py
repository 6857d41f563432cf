"""Declares how each family's text model goes from Ollama's layout to llama.cpp's.

Ollama's runner has each family's pre-tokenizer and some defaults in its code, whatever the file
says, so most families set them here.
"""

import base64
import math
import re
from dataclasses import replace

from puna.errors import ModelFileError
from puna.gguf import tower_edits as towers
from puna.gguf.translation_plan import (
    BF16,
    EARLY_MXFP4,
    F16,
    F32,
    MXFP4,
    Kept,
    OutputTensor,
    Rule,
    Selection,
    Translation,
    TranslationPlan,
    copied,
    dimension,
)

_PRE = "tokenizer.ggml.pre"
_ADD_BOS = "tokenizer.ggml.add_bos_token"
_ADD_SPACE = "tokenizer.ggml.add_space_prefix"
_TOKENS, _TOKEN_TYPES = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"
_EPSILON = "attention.layer_norm_rms_epsilon"
_WINDOW_PATTERN = "attention.sliding_window_pattern"
_MXFP4_FILE = 38
_NORMAL_TOKEN, _BYTE_TOKEN = 1, 6


def _sections(key: str, default: tuple[int, ...]) -> Rule:
    """Ollama lists three sections of M-RoPE, and llama.cpp wants four."""
    return lambda plan: (*(plan.integers(key) or default), 0, 0, 0)[:4]


def _interleaved_sections(key: str, default: tuple[int, ...]) -> Rule:
    """Pairs of a head go to time, height and width in turn, and Qwen gives the last few to time.

    llama.cpp would not rotate those at all. A longer section rotates them rightly for text, and
    they turn too slowly for the difference to matter within an image.
    """

    def sections(plan: TranslationPlan) -> tuple[int, ...]:
        own = (*(plan.integers(key) or default), 0, 0)[:3]
        pairs = plan.size("rope.dimension_count", plan.size("attention.key_length")) // 2
        return (*(max(size, len(range(n, pairs, 3))) for n, size in enumerate(own)), 0)

    return sections


def _clean_yarn(plan: TranslationPlan) -> None:
    """Ollama also writes the keys of a scaling that is not in use, on which llama.cpp aborts."""
    scaling = plan.full_key("rope.scaling.")
    if plan.value("rope.scaling.type") not in ("yarn", "linear"):
        plan.metadata.pop(f"{scaling}type", None)
    for name in ("beta_fast", "beta_slow"):
        if plan.value(f"rope.scaling.{name}"):
            plan.metadata[f"{scaling}yarn_{name}"] = plan.metadata.pop(scaling + name)


def _cut_vocabulary(plan: TranslationPlan) -> None:
    """Ollama's tokens and its tables of embeddings may differ in number. All get the least."""
    names = ("token_embd.weight", "per_layer_token_embd.weight", "output.weight")
    tables = [each for each in plan.tensors if each.name in names and len(each.shape) == 2]
    rows = plan.find("token_embd.weight").shape[1]
    size = min(rows, plan.source.length(_TOKENS), *(each.shape[1] for each in tables))
    for key in (_TOKENS, _TOKEN_TYPES, "tokenizer.ggml.scores"):
        if plan.source.length(key):
            plan.metadata[key] = Kept(key, size)
    plan.tensors = [plan.rows(t.name, 0, size) if t in tables else t for t in plan.tensors]


def _correct_gemma3_sizes(plan: TranslationPlan) -> None:
    """Ollama corrects softcapping and RoPE as it loads, and tells Google's sizes by layer count."""
    header, layers = plan.source, plan.value("block_count")
    if header.integer("gemma3.attention.sliding_window", 0) < header.context_length:
        if layers == 26:
            plan.metadata.pop("gemma3.final_logit_softcapping", None)
        elif layers in (34, 48, 62):
            plan.metadata.setdefault("gemma3.rope.scaling.type", "linear")
            plan.metadata["gemma3.rope.scaling.factor"] = 8.0


GEMMA3 = Translation(
    defaults={
        "rope.freq_base": copied("rope.global.freq_base", 1e6),
        "rope.freq_base_swa": copied("rope.local.freq_base", 1e4),
        _EPSILON: 1e-6,
        _ADD_SPACE: False,
    },
    keys={"rope.global.freq_base": None, "rope.local.freq_base": None},
    steps=(_correct_gemma3_sizes, _cut_vocabulary),
    projector=towers.GEMMA3_TOWER,
)

EMBEDDING_GEMMA = Translation(
    architecture="gemma-embedding",
    names={"^dense.0.": "^dense_2.", "^dense.1.": "^dense_3.", "^norm.": "^output_norm."},
    defaults=GEMMA3.defaults,
    keys={
        "attention.causal": None,
        _WINDOW_PATTERN: None,
        "dense_2_feat_in": dimension("dense_2.weight", 0),
        "dense_2_feat_out": dimension("dense_2.weight", 1),
        "dense_3_feat_in": dimension("dense_3.weight", 0),
        "dense_3_feat_out": dimension("dense_3.weight", 1),
    },
    steps=(_cut_vocabulary,),
)


def _check_shared_layers(plan: TranslationPlan, first_shared: int) -> None:
    """In llama.cpp, layers without their own keys and values use those of the two before them."""
    pattern, layers = plan.integers(_WINDOW_PATTERN), plan.size("block_count")
    shared = plan.source.integer(plan.full_key("attention.shared_kv_layers"), 0)
    donors = pattern[max(0, first_shared - 2) : first_shared]
    if layers - shared != min(first_shared, layers) or (shared and donors != (True, False)):
        raise ModelFileError("llama.cpp cannot share keys and values between layers as it does")


def _check_gemma3n(plan: TranslationPlan) -> None:
    """llama.cpp has these numbers of Google's two sizes in its code, and does not read them."""
    _check_shared_layers(plan, first_shared=20)
    scales = plan.source.items(plan.full_key("activation_sparsity_scale"))
    for layer, scale in enumerate(scales):
        if not isinstance(scale, float) or abs(max(0, scale) - 1.645 * (layer < 10)) > 0.001:
            raise ModelFileError("llama.cpp can only compute it with ten layers 95% sparse")


def _mark_byte_tokens(plan: TranslationPlan) -> None:
    """The published vocabulary came from tokenizer.json, which does not tell bytes from text."""
    tokens = plan.source.items(_TOKENS, stop=plan.find("token_embd.weight").shape[1])
    kinds = list(plan.integers(_TOKEN_TYPES)[: len(tokens)])
    for index, token in enumerate(map(str, tokens[: len(kinds)])):
        if re.fullmatch(r"<0x[0-9A-F]{2}>", token):
            kinds[index] = _BYTE_TOKEN
        elif token.startswith("<unused"):
            kinds[index] = _NORMAL_TOKEN
    if kinds:
        plan.metadata[_TOKEN_TYPES] = tuple(kinds)


GEMMA3N = Translation(
    requires={
        "altup.num_inputs": 4,
        "altup.active_idx": 0,
        "embedding_length_per_layer_input": 256,
    },
    defaults={"rope.freq_base_swa": copied("rope.freq_base_local", 1e4), _ADD_SPACE: False},
    keys={"tokenizer.ggml.model": "llama"},
    steps=(_check_gemma3n, _cut_vocabulary, _mark_byte_tokens),
)


def _check_gemma4(plan: TranslationPlan) -> None:
    shared = plan.source.integer("gemma4.attention.shared_kv_layers", 0)
    _check_shared_layers(plan, plan.size("block_count") - shared)


GEMMA4 = Translation(
    names={
        ".ffn_gate_inp.per_expert_scale": ".ffn_down_exps.scale",
        ".layer_scalar$": ".layer_output_scale.weight$",
        ".attn_post_norm.": ".post_attention_norm.",
        ".ffn_pre_norm.": ".ffn_norm.",
        ".ffn_pre_norm_": ".pre_ffw_norm_",
        ".ffn_post_norm": ".post_ffw_norm",
    },
    defaults={"final_logit_softcapping": 0.0, "embedding_length_per_layer_input": 0},
    keys={"tokenizer.ggml.model": "gemma4", _ADD_SPACE: False},
    steps=(_check_gemma4, _cut_vocabulary),
    projector=towers.GEMMA4_TOWER,
)


def _gpt_oss_tensors(tensor: OutputTensor) -> list[OutputTensor]:
    kind = MXFP4 if tensor.kind == EARLY_MXFP4 else tensor.kind
    if kind in (F16, BF16) and (tensor.name.endswith(".bias") or len(tensor.shape) == 1):
        kind = F32
    if ".ffn_gate_up_exps." not in tensor.name:
        return [replace(tensor, kind=kind)]
    if len(tensor.shape) < 2 or tensor.shape[-2] % 2:
        raise ModelFileError(f"its tensor {tensor.name} has the shape {tensor.shape}")
    *row, rows, experts = tensor.shape
    return [
        OutputTensor(
            tensor.sources,
            tensor.name.replace("gate_up", part),
            (*row, rows // 2, experts),
            kind,
            Selection(math.prod(row), 2, (half,)),
        )
        for half, part in enumerate(("gate", "up"))
    ]


def _unfuse_gpt_oss(plan: TranslationPlan) -> None:
    """Early files alternate gate's rows with up's, and use types that llama.cpp cannot compute."""
    plan.tensors = [part for tensor in plan.tensors for part in _gpt_oss_tensors(tensor)]
    width = plan.find("blk.0.ffn_gate_exps.weight").shape[1]
    plan.metadata.setdefault("gptoss.expert_feed_forward_length", width)


GPT_OSS = Translation(
    architecture="gpt-oss",
    names={
        ".attn_out.": ".attn_output.",
        ".ffn_norm.": ".post_attention_norm.",
        ".attn_sinks$": ".attn_sinks.weight$",
    },
    defaults={"rope.scaling.type": "yarn"},
    keys={"general.file_type": _MXFP4_FILE, _PRE: "gpt-4o"},
    steps=(_unfuse_gpt_oss,),
)

QWEN25_VL = Translation(
    architecture="qwen2vl",
    keys={_PRE: "qwen2", "rope.dimension_sections": _sections("rope.mrope_section", (16, 24, 24))},
    projector=towers.QWEN25_TOWER,
)

QWEN3_VL = Translation(
    keys={
        _PRE: "qwen2",
        "rope.dimension_sections": _interleaved_sections("mrope_sections", (24, 20, 20)),
        "n_deepstack_layers": lambda plan: len(plan.integers("vision.deepstack_visual_indexes")),
        "expert_feed_forward_length": lambda plan: (
            plan.find("ffn_down_exps.weight").shape[0] if plan.value("expert_count") else None
        ),
    },
    projector=towers.QWEN3_TOWER,
)


def _list_recurrent_layers(plan: TranslationPlan) -> None:
    """Ollama marks a recurrent layer by giving it no KV heads."""
    if heads := plan.integers("attention.head_count_kv"):
        plan.metadata[plan.full_key("attention.head_count_kv")] = max(heads)
    if 0 in heads:
        plan.metadata[plan.full_key("attention.recurrent_layers")] = tuple(n == 0 for n in heads)


QWEN35 = Translation(
    requires={"ssm.v_head_reordered": True},
    names={".ssm_dt$": ".ssm_dt.bias$"},
    keys={
        "rope.dimension_sections": _interleaved_sections("rope.dimension_sections", (11, 11, 10))
    },
    steps=(_list_recurrent_layers,),
    projector=towers.QWEN3_TOWER,
)

QWEN3_NEXT = Translation(
    architecture="qwen3next",
    names=QWEN35.names,
    keys={_PRE: "qwen2"},
    steps=(_list_recurrent_layers,),
)

MISTRAL3 = Translation(
    defaults={
        _ADD_BOS: True,
        # With both of these keys, the magnitude of YaRN cancels out.
        "rope.scaling.yarn_log_multiplier": lambda plan: float(
            all(plan.value(f"rope.scaling.{key}") for key in ("mscale", "mscale_all_dim"))
        ),
        "attention.temperature_scale": lambda plan: (
            plan.number("rope.scaling_beta", 0.1)
            if plan.value("rope.scaling.original_context_length")
            else None
        ),
    },
    keys={_PRE: "tekken"},
    steps=(_clean_yarn,),
    projector=towers.MISTRAL3_TOWER,
)

GLM_4_7_FLASH = Translation(
    architecture="deepseek2",
    names={".attn_out.": ".attn_output.", ".exp_probs_b$": ".exp_probs_b.bias$"},
    defaults={
        "expert_group_count": 1,
        "expert_group_used_count": 1,
        "expert_gating_func": 2,
        "expert_weights_norm": True,
        _ADD_BOS: False,
    },
    # The two programs give the lengths of the latent head and of the full heads opposite names.
    keys={
        _PRE: "glm4",
        "attention.head_count_kv": 1,
        "attention.key_length": dimension("attn_kv_a_mqa.weight", 1),
        "attention.value_length": dimension("attn_v_b.weight", 0),
        "attention.key_length_mla": lambda plan: (
            plan.find("attn_k_b.weight").shape[0] + plan.size("rope.dimension_count")
        ),
        "attention.value_length_mla": dimension("attn_v_b.weight", 1),
    },
)

GLM_OCR = Translation(
    architecture="glm4",
    names={
        ".attn_out.": ".attn_output.",
        ".post_attn_norm.": ".post_attention_norm.",
        ".post_ffn_norm.": ".post_ffw_norm.",
    },
    defaults={"rope.dimension_count": copied("attention.key_length"), _ADD_BOS: False},
    keys={
        _PRE: "chatglm-bpe",
        "rope.dimension_sections": _sections("rope.mrope_section", (16, 24, 24)),
    },
    steps=(lambda plan: plan.join((".ffn_gate.", ".ffn_up."), ".ffn_up."),),
    projector=towers.GLM_OCR_TOWER,
)

OLMO3 = Translation(
    architecture="olmo2",
    # llama.cpp works out YaRN's attention factor itself, and would apply this one on top.
    keys={_PRE: "dbrx", "rope.scaling.attn_factor": None},
    steps=(_clean_yarn,),
)

LFM2 = Translation(
    names={"^output_norm.": "^token_embd_norm."},
    keys={_PRE: "lfm2", "feed_forward_length": dimension("ffn_gate.weight", 1)},
)

LAGUNA = Translation(
    requires={"rope.swa.scaling.factor": 1.0},
    names={".attn_g.": ".attn_gate."},
    defaults={
        "rope.freq_base_swa": copied("rope.swa.freq_base", 1e4),
        "rope.dimension_count_swa": copied("rope.swa.dimension_count"),
    },
    steps=(_clean_yarn,),
)


def _latent_size(plan: TranslationPlan) -> int | None:
    has_latent = any(".ffn_latent_down." in tensor.name for tensor in plan.tensors)
    return plan.find("ffn_latent_down.weight").shape[1] if has_latent else None


NEMOTRON3 = Translation(
    architecture=lambda header: (
        "nemotron_h_moe"
        if header.metadata.get(f"{header.architecture}.expert_count")
        else "nemotron_h"
    ),
    names={".ffn_latent_in.": ".ffn_latent_down.", ".ffn_latent_out.": ".ffn_latent_up."},
    defaults={"moe_latent_size": _latent_size, _ADD_BOS: False},
    keys={_PRE: "pixtral"},
    projector=towers.NEMOTRON3_TOWER,
)


def _check_llama4(plan: TranslationPlan) -> None:
    """llama.cpp normalises queries and keys unless there are 128 experts, as in Maverick."""
    if plan.value("use_qk_norm") == (plan.value("expert_count") == 128):
        raise ModelFileError("llama.cpp cannot follow its use_qk_norm")


# Its tower is not translated, because llama.cpp's gives other numbers than Ollama's.
LLAMA4 = Translation(
    requires={"attention.chunk_size": 8192},
    defaults={_ADD_BOS: True},
    keys={_PRE: "llama4"},
    steps=(_check_llama4,),
)

# Its tower is not translated, because llama.cpp scrambles the positions within an image's tiles.
DEEPSEEK_OCR = Translation(
    architecture="deepseek2-ocr",
    defaults={
        _EPSILON: 1e-6,
        _ADD_BOS: True,
        "expert_feed_forward_length": dimension("ffn_down_exps.weight", 0),
        "expert_shared_count": lambda plan: (
            plan.find("ffn_down_shexp.weight").shape[0]
            // plan.find("ffn_down_exps.weight").shape[0]
        ),
    },
    keys={_PRE: "deepseek-v3"},
)


def _decode_charsmap(plan: TranslationPlan) -> bytes:
    letters = plan.source.each_item("tokenizer.ggml.precompiled_charsmap")
    try:
        return base64.b64decode("".join(letters), validate=True)
    except ValueError:
        raise ModelFileError("its tokenizer's character map is not base64") from None


SNOWFLAKE = Translation(keys={"tokenizer.ggml.precompiled_charsmap": _decode_charsmap})

# This one is a projector of its own, so all of it is kept.
EARLY_LLAVA = Translation(hidden=(), keys={"clip.projector_type": "mlp"})
