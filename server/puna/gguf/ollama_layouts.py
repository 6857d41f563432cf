"""Recognises the GGUFs that Ollama publishes in its own layouts, which llama.cpp cannot load."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import BinaryIO

from puna.gguf.header import STRING, Array, HeaderContents, read_start
from puna.gguf.layout_edits import GEMMA3, GPT_OSS, Translation

_MEDIA_KEYS = r"(vision|audio|mm)\."
_MEDIA_TENSORS = r"^(v|a|mm)\."

# Some families can be told only by their tensor names, which come after the vocabulary in the file.
# This many bytes reach past even Gemma's vocabulary.
START_BYTES = 16 * 2**20
PROJECTOR_SUFFIX = ".mmproj"  # This marks the translation that holds the vision tensors.


@dataclass(frozen=True, slots=True)
class OllamaLayout:
    """A file matches if any of `keys`, `tensors` and `predicate` does, or if none is set.

    They must not misfire on a partly downloaded header, which may still lack keys and tensors.
    """

    family: str
    architectures: tuple[str, ...]
    keys: str = ""  # a pattern for what follows "<architecture>." in a key
    tensors: str = ""  # a pattern to search for in tensor names
    predicate: Callable[[HeaderContents], bool] | None = None
    hf_repo: str = ""  # a repository on hf.co that has this family in llama.cpp's layout
    translation: Translation | None = None

    def matches(self, contents: HeaderContents) -> bool:
        if contents.architecture not in self.architectures:
            return False
        key = rf"{re.escape(contents.architecture)}\.({self.keys})"
        return bool(
            not (self.keys or self.tensors or self.predicate)
            or (self.keys and any(re.match(key, name) for name in contents.metadata))
            or (self.tensors and any(re.search(self.tensors, t.name) for t in contents.tensors))
            or (self.predicate and self.predicate(contents))
        )

    @property
    def refusal(self) -> str:
        """Whole sentences that say what to pull instead. The caller adds the model's name."""
        problem = f"Ollama publishes {self.family} in a GGUF layout that llama.cpp cannot load."
        example = f", such as hf.co/{self.hf_repo}" if self.hf_repo else ", if there is one"
        return f"{problem} Pull a GGUF of it that was made for llama.cpp instead{example}."


def _has_charsmap_as_text(contents: HeaderContents) -> bool:
    charsmap = contents.metadata.get("tokenizer.ggml.precompiled_charsmap")
    return isinstance(charsmap, Array) and charsmap.kind == STRING


def _has_sentencepiece(contents: HeaderContents) -> bool:
    return contents.text("tokenizer.ggml.model") == "llama"


def _has_uneven_embeddings(contents: HeaderContents) -> bool:
    names = ("token_embd.weight", "per_layer_token_embd.weight")
    return len({tensor.shape[1:] for tensor in contents.tensors if tensor.name in names}) > 1


def _is_unfinished_gemma3(contents: HeaderContents) -> bool:
    embedding = contents.tensor("token_embd.weight")
    return embedding is not None and (
        embedding.shape[1:] != (contents.length("tokenizer.ggml.tokens"),)
        or "gemma3.attention.layer_norm_rms_epsilon" not in contents.metadata
    )


# The first layout that matches wins.
OLLAMA_LAYOUTS = (
    OllamaLayout(
        "embeddinggemma",
        ("gemma3",),
        tensors=r"^dense\.0\.",
        hf_repo="ggml-org/embeddinggemma-300M-qat-q4_0-GGUF",
    ),
    OllamaLayout(
        "gemma3",
        ("gemma3",),
        keys=rf"{_MEDIA_KEYS}|rope\.(local|global)\.",
        tensors=_MEDIA_TENSORS,
        predicate=_is_unfinished_gemma3,
        hf_repo="ggml-org/gemma-3-4b-it-GGUF",
        translation=GEMMA3,
    ),
    OllamaLayout("gpt-oss", ("gptoss",), hf_repo="ggml-org/gpt-oss-20b-GGUF", translation=GPT_OSS),
    OllamaLayout(
        "gemma3n",
        ("gemma3n",),
        tensors=_MEDIA_TENSORS,
        predicate=_has_uneven_embeddings,
        hf_repo="ggml-org/gemma-3n-E4B-it-GGUF",
    ),
    OllamaLayout(
        "gemma4",
        ("gemma4",),
        keys=_MEDIA_KEYS,
        tensors=rf"{_MEDIA_TENSORS}|^model\.vision_tower\.",
        predicate=_has_sentencepiece,
        hf_repo="ggml-org/gemma-4-E4B-it-GGUF",
    ),
    OllamaLayout("qwen2.5vl", ("qwen25vl",), hf_repo="ggml-org/Qwen2.5-VL-7B-Instruct-GGUF"),
    OllamaLayout(
        "qwen3-vl",
        ("qwen3vl", "qwen3vlmoe"),
        keys=rf"{_MEDIA_KEYS}|mrope_sections",
        tensors=_MEDIA_TENSORS,
        hf_repo="ggml-org/Qwen3-VL-2B-Instruct-GGUF",
    ),
    OllamaLayout(
        "qwen3.5",
        ("qwen35", "qwen35moe"),
        keys=rf"{_MEDIA_KEYS}|image_token_id|ssm\.v_head_reordered|rope\.mrope_interleaved",
        tensors=rf"{_MEDIA_TENSORS}|^mtp\.|\.ssm_dt$",
        hf_repo="unsloth/Qwen3.5-4B-GGUF",
    ),
    OllamaLayout(
        "qwen3-next",
        ("qwen3next",),
        tensors=r"\.ssm_dt$",
        hf_repo="Qwen/Qwen3-Next-80B-A3B-Instruct-GGUF",
    ),
    OllamaLayout(
        "mistral3",
        ("mistral3",),
        keys=rf"{_MEDIA_KEYS}|rope\.scaling(\.beta_fast|\.mscale_all_dim|_beta)",
        tensors=_MEDIA_TENSORS,
        hf_repo="ggml-org/Mistral-Small-3.1-24B-Instruct-2503-GGUF",
    ),
    OllamaLayout(
        "llama4",
        ("llama4",),
        keys=_MEDIA_KEYS,
        tensors=_MEDIA_TENSORS,
        hf_repo="ggml-org/Llama-4-Scout-17B-16E-Instruct-GGUF",
    ),
    OllamaLayout("llama3.2-vision", ("mllama",)),
    OllamaLayout(
        "lfm2",
        ("lfm2", "lfm2moe"),
        tensors=r"^output_norm\.weight$",
        hf_repo="LiquidAI/LFM2.5-2.6B-GGUF",
    ),
    OllamaLayout("olmo3", ("olmo3",), hf_repo="unsloth/Olmo-3-7B-Instruct-GGUF"),
    OllamaLayout("glm-4.7-flash", ("glm4moelite",), hf_repo="ggml-org/GLM-4.7-Flash-GGUF"),
    OllamaLayout("glm-ocr", ("glmocr",), hf_repo="ggml-org/GLM-OCR-GGUF"),
    OllamaLayout("deepseek-ocr", ("deepseekocr",), hf_repo="ggml-org/DeepSeek-OCR-GGUF"),
    OllamaLayout(
        "nemotron-3-super",
        ("nemotron_h_moe",),
        tensors=r"^mtp\.|\.ffn_latent_in\.",
        hf_repo="ggml-org/Nemotron-3-Super-120B-GGUF",
    ),
    OllamaLayout("nemotron3", ("nemotron_h_omni",)),
    OllamaLayout("laguna", ("laguna",), keys=r"rope\.swa\.", tensors=r"\.attn_g\.weight$"),
    OllamaLayout("snowflake-arctic-embed2", ("bert",), predicate=_has_charsmap_as_text),
)


def find_ollama_layout(contents: HeaderContents) -> OllamaLayout | None:
    return next((layout for layout in OLLAMA_LAYOUTS if layout.matches(contents)), None)


def refusal_for_start(file: BinaryIO) -> str | None:
    """Returns a refusal if the start of a download shows a layout that cannot be translated."""
    layout = find_ollama_layout(read_start(file, START_BYTES))
    return layout.refusal if layout and not layout.translation else None
