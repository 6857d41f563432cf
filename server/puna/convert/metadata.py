"""Gathers the GGUF's metadata from a checkpoint: config, pooling, tokenizer and licence."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from gguf import GGUFWriter, Keys, PoolingType
from pydantic import BaseModel, ConfigDict

from puna.convert.checkpoint import SUBFOLDER_ADVICE, read_bytes, read_json, read_text, unsupported
from puna.convert.encoder_tokenizers import EncoderTokenIds, read_encoder_tokenizer
from puna.convert.model_config import (
    CONFIG_FILE,
    DecoderConfig,
    EncoderConfig,
    ModelConfig,
    read_config,
)
from puna.convert.special_tokens import SpecialTokenIds, read_special_tokens
from puna.convert.tokenizer import GgufVocabulary, read_vocabulary
from puna.convert.tokenizer_files import TOKENIZER_FILES, TokenizerConfig, read_tokenizer_files
from puna.errors import ModelFileError
from puna.util.text import decode_text

MODULES_FILE = "modules.json"
POOLING_FILE = f"1_Pooling/{CONFIG_FILE}"
_TEMPLATE_FILE = "chat_template.jinja"
_CARD_FILE = "README.md"
METADATA_FILES = (
    CONFIG_FILE,
    *TOKENIZER_FILES,
    _TEMPLATE_FILE,
    _CARD_FILE,
    MODULES_FILE,
    POOLING_FILE,
)

_MODE_FLAG = "pooling_mode_"
_POOLING_MODES = {
    "mean": PoolingType.MEAN,
    "mean_tokens": PoolingType.MEAN,
    "cls": PoolingType.CLS,
    "cls_token": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
}
_FRONT_MATTER = re.compile(r"---\r?\n(.*?)\n---", re.DOTALL)
_LICENSE_LINE = re.compile(r"^(license(?:_name|_link)?):(?:\s+-)?[ \t]+[\"']?([^\"'\r\n]+)", re.M)


class _PipelineStep(BaseModel):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]


class _PoolingConfig(BaseModel):
    model_config = ConfigDict(extra="allow")
    pooling_mode: str | list[str] = []  # Older files have a flag for each mode instead.

    @property
    def modes(self) -> list[str]:
        flags = (key for key, is_on in (self.model_extra or {}).items() if is_on is True)
        flagged = [key.removeprefix(_MODE_FLAG) for key in flags if key.startswith(_MODE_FLAG)]
        named = self.pooling_mode
        return ([named] if isinstance(named, str) else named) or flagged


@dataclass(frozen=True, slots=True)
class Pooling:
    type: PoolingType
    normalises: bool = False
    is_assumed: bool = False

    def write(self, writer: GGUFWriter) -> None:
        writer.add_pooling_type(self.type)
        writer.add_bool(f"{writer.arch}.normalize_embeddings", self.normalises)  # Ollama reads it.


@dataclass(frozen=True, slots=True)
class Metadata:
    config: ModelConfig
    pooling: Pooling | None  # Only embedding models and rerankers have one.
    vocabulary: GgufVocabulary
    special_tokens: SpecialTokenIds | EncoderTokenIds
    cleans_spaces: bool
    chat_templates: dict[str, str]  # The keys are names, and the main one is "default".
    license: dict[str, str]  # The keys are GGUF's.

    @property
    def warnings(self) -> list[str]:
        warnings = []
        if self.pooling and self.pooling.is_assumed:
            warnings.append(
                f"the checkpoint has no {MODULES_FILE} to say how it embeds a text, "
                f"so it gets {self.pooling.type.name.lower()} pooling"
            )
        if isinstance(self.config, DecoderConfig) and (window := self.config.effective_window):
            warnings.append(
                f"this model attends to a sliding window of {window} tokens, which llama.cpp lacks "
                f"for its family, so its context length is {window}"
            )
        return warnings

    def write(self, writer: GGUFWriter) -> None:
        for key, value in self.license.items():
            writer.add_string(key, value)
        self.config.write(writer)
        if self.pooling:
            self.pooling.write(writer)
        self.vocabulary.write(writer)
        self.special_tokens.write(writer)
        writer.add_bool("tokenizer.ggml.clean_spaces", self.cleans_spaces)

        # The writer's own method lists the names in an order that changes from run to run.
        writer.add_string(Keys.Tokenizer.CHAT_TEMPLATE, self.chat_templates.get("default", ""))
        names = sorted(self.chat_templates.keys() - {"default"})
        writer.add_array(Keys.Tokenizer.CHAT_TEMPLATES, names)
        for name in names:
            key = Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=name)
            writer.add_string(key, self.chat_templates[name])


def read_metadata(folder: Path) -> Metadata:
    """Needs only `METADATA_FILES`, so a model can be refused before its weights are fetched."""
    config = read_config(folder)
    pooling = _read_pooling(folder, config)
    files = read_tokenizer_files(folder)
    special: SpecialTokenIds | EncoderTokenIds
    if isinstance(config, EncoderConfig):
        vocabulary, special = read_encoder_tokenizer(files, config.vocab_size)
    else:
        vocabulary = read_vocabulary(files, config.vocab_size)
        special = read_special_tokens(files, vocabulary)
    return Metadata(
        config=config,
        pooling=pooling,
        vocabulary=vocabulary,
        special_tokens=special,
        cleans_spaces=bool(files.config.clean_up_tokenization_spaces),
        chat_templates=_read_chat_templates(folder / _TEMPLATE_FILE, files.config),
        license=_read_license(folder / _CARD_FILE),
    )


def _read_pooling(folder: Path, config: ModelConfig) -> Pooling | None:
    """Reads the sentence-transformers files. Returns None for a model that generates text."""
    if isinstance(config, EncoderConfig) and config.architecture.head:
        return Pooling(PoolingType.RANK)
    if not (folder / MODULES_FILE).exists():
        if isinstance(config, EncoderConfig):
            return Pooling(PoolingType.MEAN, is_assumed=True)
        has_no_head = config.class_name.endswith("Model")
        return Pooling(PoolingType.LAST, is_assumed=True) if has_no_head else None
    steps = read_json(folder / MODULES_FILE, list[_PipelineStep])
    kinds = [step.kind for step in steps]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise unsupported(MODULES_FILE, f"the steps {', '.join(kinds) or '(none)'}")
    if PurePosixPath(steps[1].path, CONFIG_FILE) != PurePosixPath(POOLING_FILE):
        raise unsupported(MODULES_FILE, f"pooling settings that are not in {POOLING_FILE}")
    if not (folder / POOLING_FILE).exists():
        raise ModelFileError(
            f"the checkpoint has no {POOLING_FILE}, which {MODULES_FILE} lists; {SUBFOLDER_ADVICE}"
        )
    modes = read_json(folder / POOLING_FILE, _PoolingConfig).modes
    if len(modes) != 1 or modes[0] not in _POOLING_MODES:
        raise unsupported(POOLING_FILE, f"pooling by {' and '.join(modes) or 'no mode'}")
    return Pooling(_POOLING_MODES[modes[0]], normalises="Normalize" in kinds)


def _read_chat_templates(template_file: Path, config: TokenizerConfig) -> dict[str, str]:
    if template_file.exists():
        return {"default": read_text(template_file)}
    if isinstance(config.chat_template, str):
        return {"default": config.chat_template}
    return {
        re.sub(r"\W", "_", named.name, flags=re.ASCII): named.template
        for named in config.chat_template or []
    }


def _read_license(card: Path) -> dict[str, str]:
    """Reads the model card's front matter. A malformed card must not stop a conversion."""
    text = decode_text(read_bytes(card), warn=lambda _: None) if card.exists() else ""
    front_matter = _FRONT_MATTER.match(text)
    lines = _LICENSE_LINE.findall(front_matter[1]) if front_matter else []
    return {f"general.{key.replace('_', '.')}": value.strip() for key, value in lines}
