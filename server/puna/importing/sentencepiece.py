"""Reads tokenizer.model, a protocol buffer, without the sentencepiece library."""

import struct
from collections import defaultdict
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

from gguf import TokenType

from puna.importing.files import damaged, read_bytes

SENTENCEPIECE_FILE = "tokenizer.model"

# Field numbers of sentencepiece_model.proto.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_PIECE_TEXT, _PIECE_SCORE, _PIECE_TYPE = 1, 2, 3
_TRAINER_ALGORITHM = 3
_NORMALIZER_ADDS_SPACE = 3
_ALGORITHMS = {1: "Unigram", 2: "BPE", 3: "Word", 4: "Char"}

_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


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


def read_sentencepiece(path: Path) -> SentencePieceModel:
    try:
        model = _Message(read_bytes(path))
        trainer, normalizer = model.child(_TRAINER), model.child(_NORMALIZER)
        return SentencePieceModel(
            algorithm=_ALGORITHMS[trainer.numbers.get(_TRAINER_ALGORITHM, 1)],
            tokens=[_token(_Message(piece)) for piece in model.blobs[_PIECES]],
            adds_space_prefix=bool(normalizer.numbers.get(_NORMALIZER_ADDS_SPACE, True)),
        )
    except (ValueError, LookupError, OverflowError, struct.error) as error:
        raise damaged(path, "it is not a whole SentencePiece model") from error


class _Message:
    """A protocol buffer's fields, by number."""

    def __init__(self, content: bytes) -> None:
        self.numbers: dict[int, int] = {}
        self.blobs: defaultdict[int, list[bytes]] = defaultdict(list)
        stream = BytesIO(content)
        while stream.tell() < len(content):
            field, encoding = divmod(_read_varint(stream), 8)
            if encoding == _VARINT:
                self.numbers[field] = _read_varint(stream)
                continue
            size = _read_varint(stream) if encoding == _SIZED else _FIXED_BYTES[encoding]
            if len(blob := stream.read(size)) < size:
                raise ValueError("a field runs past the end")
            self.blobs[field].append(blob)

    def child(self, field: int) -> "_Message":
        return _Message(self.blobs[field][0])


def _token(piece: _Message) -> Token:
    scores = piece.blobs[_PIECE_SCORE]
    return Token(
        text=piece.blobs[_PIECE_TEXT][0].decode(),
        type=TokenType(piece.numbers.get(_PIECE_TYPE, 1)),  # GGUF numbers its types the same way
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
