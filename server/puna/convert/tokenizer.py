"""A checkpoint's tokens and how text is split into them, in GGUF's terms."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from gguf import GGUFWriter, TokenType
from pydantic import NonNegativeInt

from puna.convert.checkpoint import WAY_OUT, damaged, read_optional_json
from puna.convert.model_config import CONFIG_FILE
from puna.convert.tokenizer_files import (
    SENTENCEPIECE_FILE,
    TOKENIZER_FILE,
    AddedToken,
    Stage,
    Token,
    TokenizerConfig,
    TokenizerFile,
    read_sentencepiece,
    steps_of,
)
from puna.errors import ModelFileError

_EACH_DIGIT = r"\p{N}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_WORDS = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")

_LLAMA3 = "|".join((_WORDS, r"\p{N}{1,3}", _SYMBOLS + r"[\r\n]*", _SPACES))
_QWEN2 = "|".join((_WORDS, _EACH_DIGIT, _SYMBOLS + r"[\r\n]*", _SPACES))
_TEKKEN = "|".join((*_CASED_WORDS, _EACH_DIGIT, _SYMBOLS + r"[\r\n/]*", _SPACES))

ADDED_TOKENS_FILE = "added_tokens.json"

_SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
# Checkpoints often leave such markers unflagged, and a user's text must not pass for one.
_MARKER = re.compile(r"<([|\N{FULLWIDTH VERTICAL LINE}]).*\1>")
_NEVER_MERGED = -1e9


# Names the way that a byte-level tokenizer splits text before it merges. A GGUF cannot hold the
# patterns, only the name of a set that is built into llama.cpp.
@dataclass(frozen=True, slots=True)
class _Splitting:
    patterns: tuple[str, ...]
    ignore_merges: bool = False  # a word that is in the vocabulary is taken whole


_NAMES = {
    _Splitting((_GPT2,)): "gpt-2",
    _Splitting((_EACH_DIGIT, _GPT2)): "smollm",
    _Splitting((_LLAMA3,), ignore_merges=True): "llama-bpe",
    _Splitting((_LLAMA3,)): "smaug-bpe",
    _Splitting((_QWEN2,)): "qwen2",
    _Splitting((_TEKKEN,), ignore_merges=True): "tekken",
}


def pre_tokenizer_name(tokenizer: TokenizerFile) -> str:
    patterns = tuple(
        pattern for step in steps_of(tokenizer.pre_tokenizer) for pattern in _patterns_of(step)
    )
    splitting = _Splitting(patterns, tokenizer.model.ignore_merges)
    if splitting not in _NAMES:
        described = " then ".join(patterns) or "nothing"
        if splitting.ignore_merges:
            described += ", with ignore_merges"
        raise ModelFileError(
            f"{TOKENIZER_FILE} has an unknown pre-tokenizer (it splits by {described}), "
            f"so text would be tokenised wrongly: {WAY_OUT}"
        )
    return _NAMES[splitting]


def _patterns_of(step: Stage) -> Iterator[str]:
    """A step that is no plain split gives a description, which matches no known pattern."""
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
            yield regex  # the same split, as the known patterns leave no text between matches
        case _:
            yield " ".join(filter(None, (step.type, step.behavior, *step.pattern.values())))


@dataclass(slots=True)
class GgufVocabulary:
    # GGUF's words for byte-level BPE, SentencePiece's BPE, WordPiece and Unigram.
    algorithm: Literal["gpt2", "llama", "bert", "t5"]
    tokens: dict[int, Token]
    pre_tokenizer: str = "default"
    merges: list[str] = field(default_factory=list)
    adds_space_prefix: bool = False
    settings: dict[str, bool | bytes] = field(default_factory=dict)  # by GGUF key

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
        for key, value in self.settings.items():
            if isinstance(value, bool):
                writer.add_bool(key, value)
            else:
                writer.add_array(key, value)


def read_vocabulary(
    folder: Path, tokenizer: TokenizerFile | None, settings: TokenizerConfig, size: int
) -> GgufVocabulary:
    """Gives exactly `size` tokens, one for each row of the embedding."""
    if tokenizer and tokenizer.is_byte_level:
        vocabulary = _from_byte_level(tokenizer)
    elif (folder / SENTENCEPIECE_FILE).exists():
        vocabulary = _from_sentencepiece(folder / SENTENCEPIECE_FILE)
    elif tokenizer:
        vocabulary = _from_sentencepiece_merges(tokenizer)
    else:
        raise ModelFileError(f"the checkpoint has no {TOKENIZER_FILE} or {SENTENCEPIECE_FILE}")
    complete_vocabulary(vocabulary, folder, tokenizer, settings, size)
    return vocabulary


def complete_vocabulary(
    vocabulary: GgufVocabulary,
    folder: Path,
    tokenizer: TokenizerFile | None,
    settings: TokenizerConfig,
    size: int,
) -> None:
    """Adds the added tokens, and fills the rows that are left."""
    if (needed := max(vocabulary.tokens, default=0) + 1) > size:
        raise ModelFileError(
            f"the tokenizer has {needed} tokens, but {CONFIG_FILE} gives a vocab_size of {size}"
        )
    if vocabulary.is_sentencepiece:
        _require_byte_tokens(vocabulary)
        if settings.add_prefix_space is not None:
            vocabulary.adds_space_prefix = settings.add_prefix_space
    for token_id, added in _added_tokens(folder, tokenizer, settings).items():
        if token_id < size:  # a padding token is often added without a row
            _add_token(vocabulary, token_id, added)
    for token_id in range(size):
        if token_id not in vocabulary.tokens:
            vocabulary.tokens[token_id] = Token(f"[PAD{token_id}]", TokenType.UNUSED, _NEVER_MERGED)
    _require_distinct_tokens(vocabulary)


def _from_byte_level(tokenizer: TokenizerFile) -> GgufVocabulary:
    normalizers = _normalizers(tokenizer, supported={"NFC"})
    tokens = {token_id: Token(text) for text, token_id in _bpe_ids(tokenizer).items()}
    if not tokenizer.model.merges:
        raise damaged(Path(TOKENIZER_FILE), "it has no merges")
    return GgufVocabulary(
        "gpt2",
        tokens,
        pre_tokenizer=pre_tokenizer_name(tokenizer),
        merges=_merges(tokenizer),
        settings={"tokenizer.ggml.normalizer.nfc": True} if "NFC" in normalizers else {},
    )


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


def _added_tokens(
    folder: Path, tokenizer: TokenizerFile | None, settings: TokenizerConfig
) -> dict[int, AddedToken]:
    """Three files may list them; the newer format wins."""
    oldest = read_optional_json(folder / ADDED_TOKENS_FILE, dict[str, NonNegativeInt])
    added = {token_id: AddedToken(content=text) for text, token_id in oldest.items()}
    if tokenizer:
        added |= {token.id: token for token in tokenizer.added_tokens}
    return added | settings.added_tokens_decoder


def _add_token(vocabulary: GgufVocabulary, token_id: int, added: AddedToken) -> None:
    known = vocabulary.tokens.get(token_id)
    if known and known.type in (TokenType.UNKNOWN, TokenType.BYTE) and known.text == added.content:
        return
    if added.special or _MARKER.fullmatch(added.content):
        vocabulary.tokens[token_id] = Token(added.content, TokenType.CONTROL)
    else:
        # llama.cpp looks for these in the raw text, where a space is still a space.
        text = added.content
        if vocabulary.is_sentencepiece:
            text = text.replace(_SPACE_MARK, " ")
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


def unsupported_tokenizer(feature: str, source: str = TOKENIZER_FILE) -> ModelFileError:
    return ModelFileError(f"{source} uses {feature}, which is not supported: {WAY_OUT}")
