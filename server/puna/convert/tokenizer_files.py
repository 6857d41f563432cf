"""Parses a checkpoint's tokenizer: tokenizer.json, SentencePiece's model or Mistral's Tekken."""

import struct
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Annotated, Any

from gguf import TokenType
from pydantic import Base64Bytes, BaseModel, Field, NonNegativeInt

from puna.convert.checkpoint import damaged, read_bytes, read_json, read_optional_json

TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
SENTENCEPIECE_FILE = "tokenizer.model"
TEKKEN_FILE = "tekken.json"
WORDPIECE_FILE = "vocab.txt"
ADDED_TOKENS_FILE = "added_tokens.json"
SPECIAL_TOKENS_FILE = "special_tokens_map.json"
GENERATION_CONFIG_FILE = "generation_config.json"
TOKENIZER_FILES = (
    GENERATION_CONFIG_FILE,
    TOKENIZER_FILE,
    SENTENCEPIECE_FILE,
    TEKKEN_FILE,
    TOKENIZER_CONFIG_FILE,
    SPECIAL_TOKENS_FILE,
    ADDED_TOKENS_FILE,
    WORDPIECE_FILE,
)

# These are field numbers in sentencepiece_model.proto.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_PIECE_TEXT, _PIECE_SCORE, _PIECE_TYPE = 1, 2, 3
_TRAINER_ALGORITHM = 3
_NORMALIZER_ADDS_SPACE = 3
_ALGORITHMS = {1: "Unigram", 2: "BPE", 3: "Word", 4: "Char"}
# These are the wire types of a protocol buffer.
_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}

# Early Tekken files do not list their special tokens.
_EARLY_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)
# Byte-level BPE spells the bytes that do not print with the characters from U+0100 on.
_UNPRINTABLE = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_BYTE_CHARACTERS = {byte: 0x100 + index for index, byte in enumerate(_UNPRINTABLE)}

_Count = Annotated[int, Field(ge=0, le=2**22)]


class Stage(BaseModel):
    """A normaliser, pre-tokenizer or post-processor. Which fields apply depends on `type`."""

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
    vocab: dict[str, NonNegativeInt] | list[Any]  # Models other than BPE have a list.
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
    """tokenizer_config.json. The special_tokens_map.json of older checkpoints fits it too."""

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


@dataclass(frozen=True, slots=True)
class Token:
    text: str
    type: TokenType = TokenType.NORMAL
    score: float = 0


@dataclass(frozen=True, slots=True)
class SentencePieceModel:
    algorithm: str
    tokens: list[Token]
    adds_space_prefix: bool


@dataclass(frozen=True, slots=True)
class TokenizerFiles:
    folder: Path
    tokenizer: TokenizerFile | None  # Some models have only a tokenizer.model or a vocab.txt.
    config: TokenizerConfig


def read_tokenizer_files(folder: Path) -> TokenizerFiles:
    config = read_optional_json(folder / TOKENIZER_CONFIG_FILE, TokenizerConfig)
    tokenizer = None
    if (folder / TOKENIZER_FILE).exists():
        tokenizer = read_json(folder / TOKENIZER_FILE, TokenizerFile)
    elif (folder / TEKKEN_FILE).exists():
        tokenizer = _read_tekken(folder / TEKKEN_FILE)
        given = {name: value for name, value in config if value is not None}
        config = _TEKKEN_DEFAULTS.model_copy(update=given)
    return TokenizerFiles(folder, tokenizer, config)


def read_sentencepiece(path: Path) -> SentencePieceModel:
    try:
        model = _Protobuf(read_bytes(path))
        trainer, normalizer = model.child(_TRAINER), model.child(_NORMALIZER)
        return SentencePieceModel(
            algorithm=_ALGORITHMS[trainer.numbers.get(_TRAINER_ALGORITHM, 1)],
            tokens=[_token(_Protobuf(piece)) for piece in model.blobs[_PIECES]],
            adds_space_prefix=bool(normalizer.numbers.get(_NORMALIZER_ADDS_SPACE, True)),
        )
    except (ValueError, LookupError, OverflowError, struct.error) as error:
        raise damaged(path, "it is not a whole SentencePiece model") from error


class _Protobuf:
    """A protocol buffer's fields, by number."""

    def __init__(self, content: bytes) -> None:
        self.numbers: dict[int, int] = {}
        self.blobs: defaultdict[int, list[bytes]] = defaultdict(list)
        stream = BytesIO(content)
        while stream.tell() < len(content):
            field, wire_type = divmod(_read_varint(stream), 8)
            if wire_type == _VARINT:
                self.numbers[field] = _read_varint(stream)
                continue
            size = _read_varint(stream) if wire_type == _SIZED else _FIXED_BYTES[wire_type]
            if len(blob := stream.read(size)) < size:
                raise ValueError("a field runs past the end")
            self.blobs[field].append(blob)

    def child(self, field: int) -> "_Protobuf":
        return _Protobuf(self.blobs[field][0])


def _token(piece: _Protobuf) -> Token:
    scores = piece.blobs[_PIECE_SCORE]
    return Token(
        text=piece.blobs[_PIECE_TEXT][0].decode(),
        type=TokenType(piece.numbers.get(_PIECE_TYPE, 1)),  # GGUF numbers its types the same way.
        score=struct.unpack("<f", scores[0])[0] if scores else 0,
    )


def _read_varint(stream: BytesIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = stream.read(1)[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("a number is too long")


_TEKKEN_DEFAULTS = TokenizerConfig(
    bos_token="<s>", eos_token="</s>", unk_token="<unk>", pad_token="<pad>", add_bos_token=True
)


class _TekkenConfig(BaseModel):
    pattern: str
    default_vocab_size: _Count
    default_num_special_tokens: _Count


class _TekkenToken(BaseModel):
    rank: _Count
    token_bytes: Base64Bytes


class _TekkenSpecialToken(BaseModel):
    rank: _Count
    token_str: str


class _Tekken(BaseModel):
    config: _TekkenConfig
    vocab: list[_TekkenToken]
    special_tokens: list[_TekkenSpecialToken] | None = None


def _read_tekken(path: Path) -> TokenizerFile:
    """Returns a tokenizer.json that would split text in the same way."""
    tekken = read_json(path, _Tekken)
    special_count = tekken.config.default_num_special_tokens
    ids = {
        piece.token_bytes.decode("latin-1").translate(_BYTE_CHARACTERS): special_count + piece.rank
        for piece in sorted(tekken.vocab, key=lambda piece: piece.rank)
        if special_count + piece.rank < tekken.config.default_vocab_size
    }
    if not (merges := list(_merges(ids))):
        raise damaged(path, "none of its tokens is made of two others")
    names = {token.rank: token.token_str for token in tekken.special_tokens or ()}
    names = names or dict(enumerate(_EARLY_SPECIAL_TOKENS))
    steps = [
        Stage(type="Split", behavior="Isolated", pattern={"Regex": tekken.config.pattern}),
        Stage(type="ByteLevel", use_regex=False),
    ]
    return TokenizerFile(
        model=TokenizerModel(vocab=ids, merges=merges, ignore_merges=True),
        added_tokens=[
            NumberedToken(id=rank, content=names.get(rank, f"<SPECIAL_{rank}>"), special=True)
            for rank in range(special_count)
        ],
        pre_tokenizer=Stage(type="Sequence", pretokenizers=steps),
    )


def _merges(ids: dict[str, int]) -> Iterator[str]:
    """Tekken lists no merges: it joins any neighbours that form a token, lowest rank first."""
    for text in ids:
        cuts = ((text[:cut], text[cut:]) for cut in range(1, len(text)))
        pairs = [pair for pair in cuts if pair[0] in ids and pair[1] in ids]
        yield from map(" ".join, sorted(pairs, key=lambda pair: ids[pair[0]]))
