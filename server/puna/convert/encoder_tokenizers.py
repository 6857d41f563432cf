"""Converts an encoder's tokenizer, WordPiece or Unigram, to a GGUF vocabulary."""

import base64
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from gguf import GGUFWriter, Keys, TokenType
from pydantic import Field, TypeAdapter, ValidationError

from puna.convert.checkpoint import damaged, read_text
from puna.convert.tokenizer import GgufVocabulary, complete_vocabulary, unsupported_tokenizer
from puna.convert.tokenizer_files import (
    TOKENIZER_FILE,
    WORDPIECE_FILE,
    Token,
    TokenizerFile,
    TokenizerFiles,
    steps_of,
)
from puna.errors import ModelFileError
from puna.llama.wordpiece import WORD_START

_CONTINUATION = "##"
_ScoredPieces = TypeAdapter(list[tuple[str, Annotated[float, Field(ge=-1e30, le=1e30)]]])


@dataclass(frozen=True, slots=True)
class EncoderTokenIds:
    """The special tokens around a text, or a pair of them."""

    cls: int
    sep: int
    unk: int
    pad: int | None
    separates_twice: bool

    def write(self, writer: GGUFWriter) -> None:
        writer.add_bos_token_id(self.cls)
        writer.add_uint32("tokenizer.ggml.cls_token_id", self.cls)  # Ollama reads this key.
        writer.add_eos_token_id(self.sep)
        writer.add_sep_token_id(self.sep)
        writer.add_unk_token_id(self.unk)
        if self.pad is not None:
            writer.add_pad_token_id(self.pad)
        writer.add_add_bos_token(True)
        writer.add_add_eos_token(True)
        writer.add_add_sep_token(self.separates_twice)


def read_encoder_tokenizer(
    files: TokenizerFiles, size: int
) -> tuple[GgufVocabulary, EncoderTokenIds]:
    tokenizer = files.tokenizer
    if tokenizer and isinstance(tokenizer.model.vocab, list):
        vocabulary = _from_unigram(tokenizer, tokenizer.model.vocab)
        defaults = {"cls": "<s>", "sep": "</s>", "unk": "<unk>", "pad": "<pad>"}
    else:
        vocabulary = _from_wordpiece(files)
        defaults = {
            "cls": "[CLS]",
            "sep": "[SEP]",
            "unk": "[UNK]",
            "pad": "[PAD]",
            "mask": "[MASK]",
        }
    ids = {token.text: token_id for token_id, token in vocabulary.tokens.items()}
    role_ids: dict[str, int] = {}
    for role, text in defaults.items():
        text = files.config.text_of(role) or text
        if (token_id := ids.get(text, ids.get(WORD_START + text))) is not None:
            kind = TokenType.UNKNOWN if role == "unk" else TokenType.CONTROL
            role_ids[role], vocabulary.tokens[token_id] = token_id, Token(text, kind)
        elif role not in ("pad", "mask"):
            raise ModelFileError(f"the tokenizer has no {text}, which is its {role}_token")
    complete_vocabulary(vocabulary, files, size)
    separates_twice = vocabulary.algorithm == "t5"
    return vocabulary, EncoderTokenIds(
        role_ids["cls"], role_ids["sep"], role_ids["unk"], role_ids.get("pad"), separates_twice
    )


def _from_wordpiece(files: TokenizerFiles) -> GgufVocabulary:
    folder, tokenizer, config = files.folder, files.tokenizer, files.config
    lowercases, strips_accents = True, None
    splits_ideographs = config.tokenize_chinese_chars
    if tokenizer:
        ids = _wordpiece_ids(tokenizer)
        [normalizer] = steps_of(tokenizer.normalizer)
        lowercases, strips_accents = normalizer.lowercase, normalizer.strip_accents
        splits_ideographs &= normalizer.handle_chinese_chars
    elif (folder / WORDPIECE_FILE).exists():
        lines = read_text(folder / WORDPIECE_FILE).removesuffix("\n").split("\n")
        ids = {text: token_id for token_id, text in enumerate(lines)}
    else:
        raise ModelFileError(f"the checkpoint has no {TOKENIZER_FILE} or {WORDPIECE_FILE}")
    if not splits_ideographs:
        raise unsupported_tokenizer("words of several Chinese characters", "the tokenizer")
    # transformers lets tokenizer_config.json override tokenizer.json.
    if config.do_lower_case is not None:
        lowercases = config.do_lower_case
    if config.strip_accents is not None:
        strips_accents = config.strip_accents
    elif strips_accents is None:
        strips_accents = lowercases

    def gguf_text(text: str) -> str:
        """WordPiece marks the pieces that continue a word, but GGUF marks those that start one."""
        is_continuation = text.startswith(_CONTINUATION) and text != _CONTINUATION
        return text.removeprefix(_CONTINUATION) if is_continuation else WORD_START + text

    return GgufVocabulary(
        "bert",
        {token_id: Token(gguf_text(text)) for text, token_id in ids.items()},
        extra_keys={
            "tokenizer.ggml.normalizer.lowercase": lowercases,
            "tokenizer.ggml.normalizer.strip_accents": strips_accents,
        },
    )


def _wordpiece_ids(tokenizer: TokenizerFile) -> dict[str, int]:
    model = tokenizer.model
    # The oldest files do not name their model's type.
    if model.continuing_subword_prefix != _CONTINUATION or not isinstance(model.vocab, dict):
        raise unsupported_tokenizer(f"a {model.type} model without WordPiece's {_CONTINUATION}")
    _require_steps(tokenizer, "normalizer", [["BertNormalizer"]])
    _require_steps(tokenizer, "pre_tokenizer", [["BertPreTokenizer"]])
    return model.vocab


def _from_unigram(tokenizer: TokenizerFile, listed: list[object]) -> GgufVocabulary:
    normalizers = [["Precompiled"], ["Precompiled", "Replace"], ["Precompiled", "Strip", "Replace"]]
    _require_steps(tokenizer, "normalizer", normalizers)
    _require_steps(tokenizer, "pre_tokenizer", [["Metaspace"], ["WhitespaceSplit", "Metaspace"]])
    try:
        pieces = _ScoredPieces.validate_python(listed)
        character_map = base64.b64decode(next(steps_of(tokenizer.normalizer)).precompiled_charsmap)
    except (ValidationError, ValueError):
        raise damaged(Path(TOKENIZER_FILE), "its Unigram model cannot be read") from None
    return GgufVocabulary(
        "t5",
        {token_id: Token(text, score=score) for token_id, (text, score) in enumerate(pieces)},
        adds_space_prefix=True,
        extra_keys={
            Keys.Tokenizer.REMOVE_EXTRA_WS: True,
            Keys.Tokenizer.PRECOMPILED_CHARSMAP: character_map,
        },
    )


def _require_steps(
    tokenizer: TokenizerFile, stage: Literal["normalizer", "pre_tokenizer"], known: list[list[str]]
) -> None:
    steps = [step.type for step in steps_of(getattr(tokenizer, stage))]
    if steps not in known:
        raise unsupported_tokenizer(f"the {stage} {' and '.join(steps) or '(none)'}")
