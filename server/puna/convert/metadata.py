"""All that a checkpoint says apart from its weights, which becomes the GGUF's metadata."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from gguf import GGUFWriter, Keys, PoolingType
from pydantic import BaseModel, ConfigDict

from puna.convert.architectures import EncoderConfig
from puna.convert.checkpoint import (
    LOST_SUBFOLDERS,
    WAY_OUT,
    read_bytes,
    read_json,
    read_optional_json,
    read_text,
)
from puna.convert.encoder_tokenizers import WORDPIECE_FILE, EncoderTokenIds, read_encoder_tokenizer
from puna.convert.model_config import CONFIG_FILE, ModelConfig, read_config
from puna.convert.special_tokens import (
    GENERATION_CONFIG_FILE,
    SPECIAL_TOKENS_FILE,
    SpecialTokenIds,
    read_special_tokens,
)
from puna.convert.tokenizer import ADDED_TOKENS_FILE, GgufVocabulary, read_vocabulary
from puna.convert.tokenizer_files import (
    SENTENCEPIECE_FILE,
    TEKKEN_FILE,
    TEKKEN_SETTINGS,
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
    TokenizerConfig,
    TokenizerFile,
    read_tekken,
)
from puna.errors import ModelFileError

MODULES_FILE = "modules.json"
POOLING_FILE = f"1_Pooling/{CONFIG_FILE}"

_FLAG = "pooling_mode_"
_MODES = {
    "mean": PoolingType.MEAN,
    "mean_tokens": PoolingType.MEAN,
    "cls": PoolingType.CLS,
    "cls_token": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
}

_TEMPLATE_FILE = "chat_template.jinja"
_CARD_FILE = "README.md"

METADATA_FILES = (
    CONFIG_FILE,
    GENERATION_CONFIG_FILE,
    TOKENIZER_FILE,
    SENTENCEPIECE_FILE,
    TEKKEN_FILE,
    TOKENIZER_CONFIG_FILE,
    SPECIAL_TOKENS_FILE,
    ADDED_TOKENS_FILE,
    _TEMPLATE_FILE,
    _CARD_FILE,
    WORDPIECE_FILE,
    MODULES_FILE,
    POOLING_FILE,
)

_FRONT_MATTER = re.compile(r"---\r?\n(.*?)\n---", re.DOTALL)
_LICENSE_LINE = re.compile(r"^(license(?:_name|_link)?):(?:\s+-)?[ \t]+[\"']?([^\"'\r\n]+)", re.M)


class _Step(BaseModel):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]


class _Settings(BaseModel):
    model_config = ConfigDict(extra="allow")
    pooling_mode: str | list[str] = []  # older files have a flag for each mode instead

    @property
    def modes(self) -> list[str]:
        flags = (key for key, is_on in (self.model_extra or {}).items() if is_on is True)
        flagged = [key.removeprefix(_FLAG) for key in flags if key.startswith(_FLAG)]
        named = self.pooling_mode
        return ([named] if isinstance(named, str) else named) or flagged


@dataclass(frozen=True, slots=True)
class Pooling:
    type: PoolingType
    normalises: bool = False
    is_assumed: bool = False

    def write(self, writer: GGUFWriter) -> None:
        writer.add_pooling_type(self.type)
        writer.add_bool(f"{writer.arch}.normalize_embeddings", self.normalises)  # Ollama's key


def read_pooling(folder: Path, config: ModelConfig | EncoderConfig) -> Pooling | None:
    """None for a model that generates."""
    is_encoder = isinstance(config, EncoderConfig)
    if isinstance(config, EncoderConfig) and config.architecture.head:
        return Pooling(PoolingType.RANK)
    if not (folder / MODULES_FILE).exists():
        if is_encoder:
            return Pooling(PoolingType.MEAN, is_assumed=True)
        has_no_head = config.class_name.endswith("Model")
        return Pooling(PoolingType.LAST, is_assumed=True) if has_no_head else None
    steps = read_json(folder / MODULES_FILE, list[_Step])
    kinds = [step.kind for step in steps]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise _unsupported(MODULES_FILE, f"the steps {', '.join(kinds) or '(none)'}")
    if PurePosixPath(steps[1].path, CONFIG_FILE) != PurePosixPath(POOLING_FILE):
        raise _unsupported(MODULES_FILE, f"pooling settings that are not in {POOLING_FILE}")
    if not (folder / POOLING_FILE).exists():
        raise ModelFileError(
            f"the checkpoint has no {POOLING_FILE}, which {MODULES_FILE} lists; {LOST_SUBFOLDERS}"
        )
    modes = read_json(folder / POOLING_FILE, _Settings).modes
    if len(modes) != 1 or modes[0] not in _MODES:
        raise _unsupported(POOLING_FILE, f"pooling by {' and '.join(modes) or 'no mode'}")
    return Pooling(_MODES[modes[0]], normalises="Normalize" in kinds)


def _unsupported(file: str, feature: str) -> ModelFileError:
    return ModelFileError(f"{file} asks for {feature}, which is not supported: {WAY_OUT}")


@dataclass(frozen=True, slots=True)
class Metadata:
    config: ModelConfig | EncoderConfig
    pooling: Pooling | None  # of an embedding model or a reranker
    vocabulary: GgufVocabulary
    special_tokens: SpecialTokenIds | EncoderTokenIds
    cleans_spaces: bool
    chat_templates: dict[str, str]  # by name; the usual one is "default"
    license: dict[str, str]  # by GGUF key

    @property
    def warnings(self) -> list[str]:
        warnings = []
        if self.pooling and self.pooling.is_assumed:
            warnings.append(
                f"the checkpoint has no {MODULES_FILE} to say how it embeds a text, "
                f"so it gets {self.pooling.type.name.lower()} pooling"
            )
        if isinstance(self.config, ModelConfig) and (window := self.config.effective_window):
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
    pooling = read_pooling(folder, config)
    tokenizer, settings = _read_tokenizer(folder)
    special: SpecialTokenIds | EncoderTokenIds
    if isinstance(config, EncoderConfig):
        vocabulary, special = read_encoder_tokenizer(folder, tokenizer, settings, config.vocab_size)
    else:
        vocabulary = read_vocabulary(folder, tokenizer, settings, config.vocab_size)
        special = read_special_tokens(folder, tokenizer, settings, vocabulary)
    return Metadata(
        config=config,
        pooling=pooling,
        vocabulary=vocabulary,
        special_tokens=special,
        cleans_spaces=bool(settings.clean_up_tokenization_spaces),
        chat_templates=_read_chat_templates(folder / _TEMPLATE_FILE, settings),
        license=_read_license(folder / _CARD_FILE),
    )


def _read_tokenizer(folder: Path) -> tuple[TokenizerFile | None, TokenizerConfig]:
    settings = read_optional_json(folder / TOKENIZER_CONFIG_FILE, TokenizerConfig)
    if (folder / TOKENIZER_FILE).exists():
        return read_json(folder / TOKENIZER_FILE, TokenizerFile), settings
    if (folder / TEKKEN_FILE).exists():
        given = {name: value for name, value in settings if value is not None}
        return read_tekken(folder / TEKKEN_FILE), TEKKEN_SETTINGS.model_copy(update=given)
    return None, settings


def _read_chat_templates(template_file: Path, settings: TokenizerConfig) -> dict[str, str]:
    if template_file.exists():
        return {"default": read_text(template_file)}
    if isinstance(settings.chat_template, str):
        return {"default": settings.chat_template}
    return {
        re.sub(r"\W", "_", named.name, flags=re.ASCII): named.template
        for named in settings.chat_template or []
    }


def _read_license(card: Path) -> dict[str, str]:
    """A model card is prose, so no fault in it stops a conversion."""
    text = read_bytes(card).decode("utf-8-sig", errors="replace") if card.exists() else ""
    front_matter = _FRONT_MATTER.match(text)
    lines = _LICENSE_LINE.findall(front_matter[1]) if front_matter else []
    return {f"general.{key.replace('_', '.')}": value.strip() for key, value in lines}
