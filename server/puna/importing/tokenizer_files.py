"""The parts of tokenizer.json and tokenizer_config.json that conversion needs."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, NonNegativeInt

TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"


class Stage(BaseModel):
    """A normaliser, pre-tokenizer or post-processor. Which fields count depends on `type`."""

    type: str
    normalizers: list["Stage"] = []
    pretokenizers: list["Stage"] = []
    processors: list["Stage"] = []

    pattern: dict[str, str] = {}
    behavior: str = ""
    invert: bool = False
    individual_digits: bool = False
    use_regex: bool = True
    add_prefix_space: bool | None = None
    prepend_scheme: str | None = None
    lowercase: bool = True
    strip_accents: bool | None = None
    handle_chinese_chars: bool = True
    precompiled_charsmap: str = ""
    single: list[dict[str, dict[str, Any]]] = []


def steps_of(stage: Stage | None) -> Iterator[Stage]:
    if stage and stage.type == "Sequence":
        for inner in (*stage.normalizers, *stage.pretokenizers, *stage.processors):
            yield from steps_of(inner)
    elif stage:
        yield stage


class AddedToken(BaseModel):
    content: str
    special: bool = False


class NumberedToken(AddedToken):
    id: NonNegativeInt


class TokenizerModel(BaseModel):
    type: str = "BPE"
    vocab: dict[str, NonNegativeInt] | list[Any]  # a list in models other than BPE
    merges: list[str] | list[tuple[str, str]] = []
    unk_token: str | None = None
    continuing_subword_prefix: str | None = None
    ignore_merges: bool = False


class TokenizerFile(BaseModel):
    model: TokenizerModel
    added_tokens: list[NumberedToken] = []
    normalizer: Stage | None = None
    pre_tokenizer: Stage | None = None
    post_processor: Stage | None = None

    @property
    def is_byte_level(self) -> bool:
        return any(step.type == "ByteLevel" for step in steps_of(self.pre_tokenizer))


class NamedTemplate(BaseModel):
    name: str
    template: str


class TokenizerConfig(BaseModel):
    """Also the shape of special_tokens_map.json, which older checkpoints keep apart."""

    bos_token: str | AddedToken | None = None
    eos_token: str | AddedToken | None = None
    unk_token: str | AddedToken | None = None
    pad_token: str | AddedToken | None = None
    cls_token: str | AddedToken | None = None
    sep_token: str | AddedToken | None = None
    mask_token: str | AddedToken | None = None
    do_lower_case: bool | None = None
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool = True
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    add_prefix_space: bool | None = None
    clean_up_tokenization_spaces: bool | None = None
    added_tokens_decoder: dict[NonNegativeInt, AddedToken] = {}
    chat_template: str | list[NamedTemplate] | None = None

    def text_of(self, role: str) -> str | None:
        named: str | AddedToken | None = getattr(self, f"{role}_token")
        return named.content if isinstance(named, AddedToken) else named
