"""The table of dialects: how each is told from llama.cpp's own layout, and what is done with it."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from puna.store.dialects.translations import GEMMA3, GPT_OSS, Translation
from puna.store.gguf_header import STRING, Array, Contents

_MEDIA_KEYS = r"(vision|audio|mm)\."
_MEDIA_TENSORS = r"^(v|a|mm)\."


@dataclass(frozen=True, slots=True)
class Dialect:
    """Any one mark tells it; with none listed, the architecture does.

    A mark must be sound on the start of a file too, where keys and tensors may be yet to come.
    """

    family: str
    architectures: tuple[str, ...]
    keys: str = ""  # a pattern for what follows "<architecture>." in a key
    tensors: str = ""  # a pattern to search for in tensor names
    other_mark: Callable[[Contents], bool] | None = None
    instead: str = ""  # a repository on hf.co that has this family in llama.cpp's layout
    translation: Translation | None = None

    def describes(self, contents: Contents) -> bool:
        if contents.architecture not in self.architectures:
            return False
        key = rf"{re.escape(contents.architecture)}\.({self.keys})"
        return bool(
            not (self.keys or self.tensors or self.other_mark)
            or (self.keys and any(re.match(key, name) for name in contents.metadata))
            or (self.tensors and any(re.search(self.tensors, t.name) for t in contents.tensors))
            or (self.other_mark and self.other_mark(contents))
        )

    @property
    def refusal(self) -> str:
        fault = f"Ollama publishes {self.family} in a GGUF layout that llama.cpp cannot load."
        example = f", such as hf.co/{self.instead}" if self.instead else ", if there is one"
        return f"{fault} Pull a GGUF of it that was made for llama.cpp instead{example}."


def _has_charsmap_as_text(contents: Contents) -> bool:
    charsmap = contents.metadata.get("tokenizer.ggml.precompiled_charsmap")
    return isinstance(charsmap, Array) and charsmap.kind == STRING


def _has_sentencepiece(contents: Contents) -> bool:
    return contents.text("tokenizer.ggml.model") == "llama"


def _has_uneven_embeddings(contents: Contents) -> bool:
    names = ("token_embd.weight", "per_layer_token_embd.weight")
    return len({tensor.shape[1:] for tensor in contents.tensors if tensor.name in names}) > 1


def _is_unfinished_gemma3(contents: Contents) -> bool:
    embedding = contents.tensor("token_embd.weight")
    return embedding is not None and (
        embedding.shape[1:] != (contents.length("tokenizer.ggml.tokens"),)
        or "gemma3.attention.layer_norm_rms_epsilon" not in contents.metadata
    )


# The first row that fits counts.
DIALECTS = (
    Dialect(
        "embeddinggemma",
        ("gemma3",),
        tensors=r"^dense\.0\.",
        instead="ggml-org/embeddinggemma-300M-qat-q4_0-GGUF",
    ),
    Dialect(
        "gemma3",
        ("gemma3",),
        keys=rf"{_MEDIA_KEYS}|rope\.(local|global)\.",
        tensors=_MEDIA_TENSORS,
        other_mark=_is_unfinished_gemma3,
        instead="ggml-org/gemma-3-4b-it-GGUF",
        translation=GEMMA3,
    ),
    Dialect("gpt-oss", ("gptoss",), instead="ggml-org/gpt-oss-20b-GGUF", translation=GPT_OSS),
    Dialect(
        "gemma3n",
        ("gemma3n",),
        tensors=_MEDIA_TENSORS,
        other_mark=_has_uneven_embeddings,
        instead="ggml-org/gemma-3n-E4B-it-GGUF",
    ),
    Dialect(
        "gemma4",
        ("gemma4",),
        keys=_MEDIA_KEYS,
        tensors=rf"{_MEDIA_TENSORS}|^model\.vision_tower\.",
        other_mark=_has_sentencepiece,
        instead="ggml-org/gemma-4-E4B-it-GGUF",
    ),
    Dialect("qwen2.5vl", ("qwen25vl",), instead="ggml-org/Qwen2.5-VL-7B-Instruct-GGUF"),
    Dialect(
        "qwen3-vl",
        ("qwen3vl", "qwen3vlmoe"),
        keys=rf"{_MEDIA_KEYS}|mrope_sections",
        tensors=_MEDIA_TENSORS,
        instead="ggml-org/Qwen3-VL-2B-Instruct-GGUF",
    ),
    Dialect(
        "qwen3.5",
        ("qwen35", "qwen35moe"),
        keys=rf"{_MEDIA_KEYS}|image_token_id|ssm\.v_head_reordered|rope\.mrope_interleaved",
        tensors=rf"{_MEDIA_TENSORS}|^mtp\.|\.ssm_dt$",
        instead="unsloth/Qwen3.5-4B-GGUF",
    ),
    Dialect(
        "qwen3-next",
        ("qwen3next",),
        tensors=r"\.ssm_dt$",
        instead="Qwen/Qwen3-Next-80B-A3B-Instruct-GGUF",
    ),
    Dialect(
        "mistral3",
        ("mistral3",),
        keys=rf"{_MEDIA_KEYS}|rope\.scaling(\.beta_fast|\.mscale_all_dim|_beta)",
        tensors=_MEDIA_TENSORS,
        instead="ggml-org/Mistral-Small-3.1-24B-Instruct-2503-GGUF",
    ),
    Dialect(
        "llama4",
        ("llama4",),
        keys=_MEDIA_KEYS,
        tensors=_MEDIA_TENSORS,
        instead="ggml-org/Llama-4-Scout-17B-16E-Instruct-GGUF",
    ),
    Dialect("llama3.2-vision", ("mllama",)),
    Dialect(
        "lfm2",
        ("lfm2", "lfm2moe"),
        tensors=r"^output_norm\.weight$",
        instead="LiquidAI/LFM2.5-2.6B-GGUF",
    ),
    Dialect("olmo3", ("olmo3",), instead="unsloth/Olmo-3-7B-Instruct-GGUF"),
    Dialect("glm-4.7-flash", ("glm4moelite",), instead="ggml-org/GLM-4.7-Flash-GGUF"),
    Dialect("glm-ocr", ("glmocr",), instead="ggml-org/GLM-OCR-GGUF"),
    Dialect("deepseek-ocr", ("deepseekocr",), instead="ggml-org/DeepSeek-OCR-GGUF"),
    Dialect(
        "nemotron-3-super",
        ("nemotron_h_moe",),
        tensors=r"^mtp\.|\.ffn_latent_in\.",
        instead="ggml-org/Nemotron-3-Super-120B-GGUF",
    ),
    Dialect("nemotron3", ("nemotron_h_omni",)),
    Dialect("laguna", ("laguna",), keys=r"rope\.swa\.", tensors=r"\.attn_g\.weight$"),
    Dialect("snowflake-arctic-embed2", ("bert",), other_mark=_has_charsmap_as_text),
)


def find_dialect(contents: Contents) -> Dialect | None:
    return next((dialect for dialect in DIALECTS if dialect.describes(contents)), None)
