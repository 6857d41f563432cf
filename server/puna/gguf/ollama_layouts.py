"""Recognises the GGUFs that Ollama publishes in its own layouts, which llama.cpp cannot load."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import BinaryIO

from puna.gguf import layout_edits as edits
from puna.gguf.header import STRING, Array, HeaderContents, read_start
from puna.gguf.translation_plan import Translation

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
    translation: Translation | None  # It is None if llama.cpp cannot compute the family.
    keys: str = ""  # This pattern is for what follows "<architecture>." in a key.
    tensors: str = ""  # This pattern is searched for in tensor names.
    predicate: Callable[[HeaderContents], bool] | None = None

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
        """Whole sentences for a family without a translation. The caller adds the model's name."""
        return (
            f"Ollama publishes {self.family} in a GGUF layout that llama.cpp cannot load. "
            "Pull a GGUF of it that was made for llama.cpp instead, if there is one."
        )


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


def _is_qwen3_next(contents: HeaderContents) -> bool:
    """Ollama 0.24 converts it under qwen3.5's name, but leaves beta and alpha in one tensor."""
    endings = {tensor.name.split(".", 2)[-1] for tensor in contents.tensors}
    return "ssm_dt" in endings and (
        contents.architecture == "qwen3next" or "ssm_ba.weight" in endings
    )


def _lacks_projector_type(contents: HeaderContents) -> bool:
    keys = contents.metadata
    is_typed = "clip.projector_type" in keys or "clip.vision.projector_type" in keys
    return not is_typed and contents.tensor("mm.0.weight") is not None


# The first layout that matches wins.
OLLAMA_LAYOUTS = (
    OllamaLayout("embeddinggemma", ("gemma3",), edits.EMBEDDING_GEMMA, tensors=r"^dense\.0\."),
    OllamaLayout(
        "gemma3",
        ("gemma3",),
        edits.GEMMA3,
        keys=rf"{_MEDIA_KEYS}|rope\.(local|global)\.",
        tensors=_MEDIA_TENSORS,
        predicate=_is_unfinished_gemma3,
    ),
    OllamaLayout(
        "gemma3n",
        ("gemma3n",),
        edits.GEMMA3N,
        keys=r"rope\.freq_base_local",
        tensors=_MEDIA_TENSORS,
        predicate=_has_uneven_embeddings,
    ),
    OllamaLayout(
        "gemma4",
        ("gemma4",),
        edits.GEMMA4,
        keys=_MEDIA_KEYS,
        tensors=rf"{_MEDIA_TENSORS}|^model\.vision_tower\.",
        predicate=_has_sentencepiece,
    ),
    OllamaLayout("gpt-oss", ("gptoss",), edits.GPT_OSS),
    OllamaLayout("qwen2.5vl", ("qwen25vl",), edits.QWEN25_VL),
    OllamaLayout(
        "qwen3-vl",
        ("qwen3vl", "qwen3vlmoe"),
        edits.QWEN3_VL,
        keys=rf"{_MEDIA_KEYS}|mrope_sections",
        tensors=_MEDIA_TENSORS,
    ),
    OllamaLayout(
        "qwen3-next", ("qwen3next", "qwen35moe"), edits.QWEN3_NEXT, predicate=_is_qwen3_next
    ),
    OllamaLayout(
        "qwen3.5",
        ("qwen35", "qwen35moe"),
        edits.QWEN35,
        keys=rf"{_MEDIA_KEYS}|image_token_id|ssm\.v_head_reordered|rope\.mrope_interleaved",
        tensors=rf"{_MEDIA_TENSORS}|^mtp\.|\.ssm_dt$",
    ),
    OllamaLayout(
        "mistral3",
        ("mistral3",),
        edits.MISTRAL3,
        keys=rf"{_MEDIA_KEYS}|rope\.scaling(\.beta_fast|\.mscale_all_dim|_beta)",
        tensors=_MEDIA_TENSORS,
    ),
    OllamaLayout("llama4", ("llama4",), edits.LLAMA4, keys=_MEDIA_KEYS, tensors=_MEDIA_TENSORS),
    OllamaLayout("llama3.2-vision", ("mllama",), None),
    OllamaLayout("lfm2", ("lfm2", "lfm2moe"), edits.LFM2, tensors=r"^output_norm\.weight$"),
    OllamaLayout("olmo3", ("olmo3",), edits.OLMO3),
    OllamaLayout("glm-4.7-flash", ("glm4moelite",), edits.GLM_4_7_FLASH),
    OllamaLayout("glm-ocr", ("glmocr",), edits.GLM_OCR),
    OllamaLayout("deepseek-ocr", ("deepseekocr",), edits.DEEPSEEK_OCR),
    OllamaLayout(
        "nemotron-3-super",
        ("nemotron_h_moe",),
        edits.NEMOTRON3,
        tensors=r"^mtp\.|\.ffn_latent_in\.",
    ),
    OllamaLayout("nemotron3", ("nemotron_h_omni",), edits.NEMOTRON3),
    OllamaLayout(
        "laguna", ("laguna",), edits.LAGUNA, keys=r"rope\.swa\.", tensors=r"\.attn_g\.weight$"
    ),
    OllamaLayout(
        "snowflake-arctic-embed2", ("bert",), edits.SNOWFLAKE, predicate=_has_charsmap_as_text
    ),
    OllamaLayout("early LLaVA", ("clip",), edits.EARLY_LLAVA, predicate=_lacks_projector_type),
)


def find_ollama_layout(contents: HeaderContents) -> OllamaLayout | None:
    return next((layout for layout in OLLAMA_LAYOUTS if layout.matches(contents)), None)


def refusal_for_start(file: BinaryIO) -> str | None:
    """Returns a refusal if the start of a download shows a layout that cannot be translated."""
    layout = find_ollama_layout(read_start(file, START_BYTES))
    return layout.refusal if layout and not layout.translation else None
