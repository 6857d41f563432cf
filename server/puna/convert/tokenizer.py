"""Converts a decoder's tokenizer, byte-level BPE or SentencePiece, to a GGUF vocabulary."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from gguf import GGUFWriter, TokenType
from pydantic import NonNegativeInt

from puna.convert.checkpoint import GGUF_ADVICE, damaged, read_optional_json
from puna.convert.model_config import CONFIG_FILE
from puna.convert.tokenizer_files import (
    ADDED_TOKENS_FILE,
    SENTENCEPIECE_FILE,
    TOKENIZER_FILE,
    AddedToken,
    Stage,
    Token,
    TokenizerFile,
    TokenizerFiles,
    read_sentencepiece,
    steps_of,
)
from puna.errors import ModelFileError
from puna.llama.wordpiece import WORD_START

_EACH_DIGIT = r"\p{N}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_WORDS = rf"{_CONTRACTION}|{_PREFIX}\p{{L}}+"
_CASED_WORDS = (f"{_PREFIX}{_UPPER}*{_LOWER}+", f"{_PREFIX}{_UPPER}+{_LOWER}*")

_LLAMA3 = "|".join((_WORDS, r"\p{N}{1,3}", _SYMBOLS + r"[\r\n]*", _SPACES))
_QWEN2 = "|".join((_WORDS, _EACH_DIGIT, _SYMBOLS + r"[\r\n]*", _SPACES))
_TEKKEN = "|".join((*_CASED_WORDS, _EACH_DIGIT, _SYMBOLS + r"[\r\n/]*", _SPACES))

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
# Checkpoints often fail to flag markers like <|end|> as special, which would let users forge them.
_MARKER = re.compile(r"<([|\N{FULLWIDTH VERTICAL LINE}]).*\1>")
_NEVER_MERGED = -1e9

# A GGUF cannot hold a pre-tokenizer's patterns, only the name of a set built into llama.cpp.
# The key's flag is `ignore_merges`, with which a word that is in the vocabulary is taken whole.
_PRE_TOKENIZER_NAMES: dict[tuple[tuple[str, ...], bool], str] = {
    ((_GPT2,), False): "gpt-2",
    ((_EACH_DIGIT, _GPT2), False): "smollm",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "smaug-bpe",
    ((_QWEN2,), False): "qwen2",
    ((_TEKKEN,), True): "tekken",
}


@dataclass(slots=True)
class GgufVocabulary:
    # These are GGUF's names for byte-level BPE, SentencePiece's BPE, WordPiece and Unigram.
    algorithm: Literal["gpt2", "llama", "bert", "t5"]
    tokens: dict[int, Token]
    pre_tokenizer: str = "default"
    merges: list[str] = field(default_factory=list)
    adds_space_prefix: bool = False
    extra_keys: dict[str, bool | bytes] = field(default_factory=dict)

    @property
    def is_sentencepiece(self) -> bool:
        return self.algorithm == "llama"

    def write(self, writer: GGUFWriter) -> None:
        tokens = [self.tokens[token_id] for token_id in range(len(self.tokens))]
        writer.add_tokenizer_model(self.algorithm)
        writer.add_tokenizer_pre(self.pre_tokenizer)
        writer.add_token_list([token.text for token in tokens])
        writer.add_token_types([int(token.type) for token in tokens])
        writer.add_add_space_prefix(self.adds_space_prefix)
        if self.algorithm in ("llama", "t5"):
            writer.add_token_scores([float(token.score) for token in tokens])
        writer.add_token_merges(self.merges)
        for key, value in self.extra_keys.items():
            if isinstance(value, bool):
                writer.add_bool(key, value)
            else:
                writer.add_array(key, value)


def read_vocabulary(files: TokenizerFiles, size: int) -> GgufVocabulary:
    """Returns exactly `size` tokens, one for each row of the embedding."""
    folder, tokenizer = files.folder, files.tokenizer
    if tokenizer and tokenizer.is_byte_level:
        vocabulary = _from_byte_level(tokenizer)
    elif (folder / SENTENCEPIECE_FILE).exists():
        vocabulary = _from_sentencepiece(folder / SENTENCEPIECE_FILE)
    elif tokenizer:
        vocabulary = _from_sentencepiece_merges(tokenizer)
    else:
        raise ModelFileError(f"the checkpoint has no {TOKENIZER_FILE} or {SENTENCEPIECE_FILE}")
    complete_vocabulary(vocabulary, files, size)
    return vocabulary


def complete_vocabulary(vocabulary: GgufVocabulary, files: TokenizerFiles, size: int) -> None:
    """Merges in the added tokens, and pads the vocabulary to `size`."""
    if (needed := max(vocabulary.tokens, default=0) + 1) > size:
        raise ModelFileError(
            f"the tokenizer has {needed} tokens, but {CONFIG_FILE} gives a vocab_size of {size}"
        )
    if vocabulary.is_sentencepiece:
        _require_byte_tokens(vocabulary)
        if files.config.add_prefix_space is not None:
            vocabulary.adds_space_prefix = files.config.add_prefix_space
    for token_id, added in _added_tokens(files).items():
        if token_id < size:  # A padding token is often added without a row of weights.
            _add_token(vocabulary, token_id, added)
    for token_id in range(size):
        if token_id not in vocabulary.tokens:
            vocabulary.tokens[token_id] = Token(f"[PAD{token_id}]", TokenType.UNUSED, _NEVER_MERGED)
    _require_distinct_tokens(vocabulary)


def unsupported_tokenizer(feature: str, source: str = TOKENIZER_FILE) -> ModelFileError:
    return ModelFileError(f"{source} uses {feature}, which is not supported: {GGUF_ADVICE}")


def _from_byte_level(tokenizer: TokenizerFile) -> GgufVocabulary:
    normalizers = _normalizers(tokenizer, supported={"NFC"})
    tokens = {token_id: Token(text) for text, token_id in _bpe_ids(tokenizer).items()}
    if not tokenizer.model.merges:
        raise damaged(Path(TOKENIZER_FILE), "it has no merges")
    return GgufVocabulary(
        "gpt2",
        tokens,
        pre_tokenizer=_pre_tokenizer_name(tokenizer),
        merges=_merges(tokenizer),
        extra_keys={"tokenizer.ggml.normalizer.nfc": True} if "NFC" in normalizers else {},
    )


def _pre_tokenizer_name(tokenizer: TokenizerFile) -> str:
    steps = steps_of(tokenizer.pre_tokenizer)
    patterns = tuple(pattern for step in steps for pattern in _patterns_of(step))
    key = (patterns, tokenizer.model.ignore_merges)
    if key not in _PRE_TOKENIZER_NAMES:
        described = " then ".join(patterns) or "nothing"
        if tokenizer.model.ignore_merges:
            described += ", with ignore_merges"
        raise ModelFileError(
            f"{TOKENIZER_FILE} has an unknown pre-tokenizer (it splits by {described}), "
            f"so text would be tokenised wrongly: {GGUF_ADVICE}"
        )
    return _PRE_TOKENIZER_NAMES[key]


def _patterns_of(step: Stage) -> Iterator[str]:
    """A step that is not a plain split yields its description, which no known pattern equals."""
    match step:
        case Stage(type="ByteLevel"):
            if step.add_prefix_space:
                yield "ByteLevel with add_prefix_space"
            if step.use_regex:
                yield _GPT2
        case Stage(type="Digits", individual_digits=True):
            yield _EACH_DIGIT
        case Stage(type="Split", behavior="Isolated", invert=False, pattern={"Regex": regex}):
            yield regex
        case Stage(type="Split", behavior="Removed", invert=True, pattern={"Regex": regex}):
            yield regex  # This splits alike, as known patterns leave no text between matches.
        case _:
            yield " ".join(filter(None, (step.type, step.behavior, *step.pattern.values())))


def _from_sentencepiece(path: Path) -> GgufVocabulary:
    model = read_sentencepiece(path)
    if model.algorithm != "BPE":
        raise unsupported_tokenizer(f"a {model.algorithm} model", path.name)
    tokens = dict(enumerate(model.tokens))
    return GgufVocabulary("llama", tokens, adds_space_prefix=model.adds_space_prefix)


def _from_sentencepiece_merges(tokenizer: TokenizerFile) -> GgufVocabulary:
    ids = _bpe_ids(tokenizer)
    adds_space_prefix = "Prepend" in _normalizers(tokenizer, supported={"Prepend", "Replace"})
    for step in steps_of(tokenizer.pre_tokenizer):
        if step.type != "Metaspace":
            raise unsupported_tokenizer(f"the pre-tokenizer {step.type}")
        adds_space_prefix |= step.prepend_scheme != "never" and step.add_prefix_space is not False

    # llama.cpp joins the pair whose result scores highest, so an earlier merge must score higher.
    scores: dict[str, float] = {}
    for rank, merge in enumerate(_merges(tokenizer)):
        scores.setdefault(merge.replace(" ", "", 1), -rank)

    def token(text: str) -> Token:
        if text == tokenizer.model.unk_token:
            return Token(text, TokenType.UNKNOWN)
        if _BYTE_TOKEN.fullmatch(text):
            return Token(text, TokenType.BYTE)
        return Token(text, score=scores.get(text, _NEVER_MERGED))

    tokens = {token_id: token(text) for text, token_id in ids.items()}
    return GgufVocabulary("llama", tokens, adds_space_prefix=adds_space_prefix)


def _bpe_ids(tokenizer: TokenizerFile) -> dict[str, int]:
    if tokenizer.model.type != "BPE" or not isinstance(tokenizer.model.vocab, dict):
        raise unsupported_tokenizer(f"a {tokenizer.model.type} model")
    return tokenizer.model.vocab


def _merges(tokenizer: TokenizerFile) -> list[str]:
    return [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer.model.merges]


def _normalizers(tokenizer: TokenizerFile, supported: set[str]) -> set[str]:
    used = {step.type for step in steps_of(tokenizer.normalizer)}
    if others := used - supported:
        raise unsupported_tokenizer(f"the normalizer {min(others)}")
    return used


def _added_tokens(files: TokenizerFiles) -> dict[int, AddedToken]:
    """Three files may list added tokens, and the newest format wins."""
    oldest = read_optional_json(files.folder / ADDED_TOKENS_FILE, dict[str, NonNegativeInt])
    added = {token_id: AddedToken(content=text) for text, token_id in oldest.items()}
    if files.tokenizer:
        added |= {token.id: token for token in files.tokenizer.added_tokens}
    return added | files.config.added_tokens_decoder


def _add_token(vocabulary: GgufVocabulary, token_id: int, added: AddedToken) -> None:
    known = vocabulary.tokens.get(token_id)
    if known and known.type in (TokenType.UNKNOWN, TokenType.BYTE) and known.text == added.content:
        return
    if added.special or _MARKER.fullmatch(added.content):
        vocabulary.tokens[token_id] = Token(added.content, TokenType.CONTROL)
    else:
        # llama.cpp looks for user-defined tokens in the raw text, where a space is still a space.
        text = (
            added.content.replace(WORD_START, " ") if vocabulary.is_sentencepiece else added.content
        )
        vocabulary.tokens[token_id] = Token(text, TokenType.USER_DEFINED)


def _require_byte_tokens(vocabulary: GgufVocabulary) -> None:
    # llama.cpp aborts on a character that it can neither find nor spell in bytes.
    if sum(token.type is TokenType.BYTE for token in vocabulary.tokens.values()) < 256:
        raise unsupported_tokenizer("a vocabulary without a token for every byte", "the tokenizer")


def _require_distinct_tokens(vocabulary: GgufVocabulary) -> None:
    # llama.cpp aborts while loading a vocabulary that repeats a token.
    seen: set[str] = set()
    for token in vocabulary.tokens.values():
        if token.text in seen:
            raise ModelFileError(f"the tokenizer gives two ids to the token {token.text!r}")
        seen.add(token.text)
