"""Reads a GGUF's metadata and tensor list, trusting none of its counts.

The gguf package could do this too, but it would bring numpy into the front process.
"""

import math
import os
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from puna.errors import ModelFileError

# Each ggml type has a name, the number of values in a block, and the size of a block in bytes.
TENSOR_TYPES = {
    0: ("F32", 1, 4),
    1: ("F16", 1, 2),
    2: ("Q4_0", 32, 18),
    3: ("Q4_1", 32, 20),
    4: ("MXFP4", 32, 17),  # Ollama's first gpt-oss files use this, with the values reordered.
    6: ("Q5_0", 32, 22),
    7: ("Q5_1", 32, 24),
    8: ("Q8_0", 32, 34),
    9: ("Q8_1", 32, 36),
    10: ("Q2_K", 256, 84),
    11: ("Q3_K", 256, 110),
    12: ("Q4_K", 256, 144),
    13: ("Q5_K", 256, 176),
    14: ("Q6_K", 256, 210),
    15: ("Q8_K", 256, 292),
    16: ("IQ2_XXS", 256, 66),
    17: ("IQ2_XS", 256, 74),
    18: ("IQ3_XXS", 256, 98),
    19: ("IQ1_S", 256, 50),
    20: ("IQ4_NL", 32, 18),
    21: ("IQ3_S", 256, 110),
    22: ("IQ2_S", 256, 82),
    23: ("IQ4_XS", 256, 136),
    24: ("I8", 1, 1),
    25: ("I16", 1, 2),
    26: ("I32", 1, 4),
    27: ("I64", 1, 8),
    28: ("F64", 1, 8),
    29: ("IQ1_M", 256, 56),
    30: ("BF16", 1, 2),
    34: ("TQ1_0", 256, 54),
    35: ("TQ2_0", 256, 66),
    39: ("MXFP4", 32, 17),
    40: ("NVFP4", 64, 36),
    41: ("Q1_0", 128, 18),
    42: ("Q2_0", 64, 18),
    43: ("F8_E4M3", 1, 1),
}

# The keys are the values of general.file_type.
FILE_TYPE_NAMES = {
    0: "F32",
    1: "F16",
    2: "Q4_0",
    3: "Q4_1",
    4: "MXFP4",  # Only Ollama writes this one.
    7: "Q8_0",
    8: "Q5_0",
    9: "Q5_1",
    10: "Q2_K",
    11: "Q3_K_S",
    12: "Q3_K_M",
    13: "Q3_K_L",
    14: "Q4_K_S",
    15: "Q4_K_M",
    16: "Q5_K_S",
    17: "Q5_K_M",
    18: "Q6_K",
    19: "IQ2_XXS",
    20: "IQ2_XS",
    21: "Q2_K_S",
    22: "IQ3_XS",
    23: "IQ3_XXS",
    24: "IQ1_S",
    25: "IQ4_NL",
    26: "IQ3_S",
    27: "IQ3_M",
    28: "IQ2_S",
    29: "IQ2_M",
    30: "IQ4_XS",
    31: "IQ1_M",
    32: "BF16",
    36: "TQ1_0",
    37: "TQ2_0",
    38: "MXFP4_MOE",
    39: "NVFP4",
    40: "Q1_0",
    41: "Q2_0",
    42: "F8_E4M3",
}

STRING, ARRAY = 8, 9
USUAL_ALIGNMENT = 32
MEAN_POOLING, RANK_POOLING = 1, 4
TEXT_POOLINGS = (1, 2, 3)  # These take the mean, the first token and the last.
_SCALARS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_SIZE = struct.Struct("<Q")
_OLD_MAGICS = (b"lmgg", b"fmgg", b"tjgg", b"algg")
# These limits are far above any real model's, yet low enough to refuse a false count at once.
_MAX_ENTRIES = 2**17
_MAX_ARRAY_ITEMS = 2**23  # This counts all arrays together.
_MAX_HEADER_BYTES = 2**28
_MAX_VALUES = 2**63 - 1  # ggml counts a tensor's values in an int64.
_MAX_STRING_BYTES = 2**26
# Arrays of strings are skipped a window at a time, which is sized by a guess at their length.
_WINDOW_BYTES = 2**18
_TYPICAL_STRING_BYTES = 64


@dataclass(frozen=True, slots=True)
class Array:
    """An array's place in the file. Vocabularies are large, so arrays are read only on request."""

    kind: int
    length: int
    offset: int


@dataclass(frozen=True, slots=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    kind: int
    offset: int

    @property
    def type_name(self) -> str:
        return TENSOR_TYPES.get(self.kind, ("unknown",))[0]

    @property
    def size(self) -> int:
        return tensor_bytes(self.shape, self.kind)


def tensor_bytes(shape: tuple[int, ...], kind: int) -> int:
    _, block_values, block_bytes = TENSOR_TYPES.get(kind, ("", 1, 0))
    return math.prod(shape) // block_values * block_bytes


@dataclass(frozen=True, slots=True)
class HeaderContents:
    metadata: dict[str, Any]
    tensors: list[Tensor]
    _by_name: dict[str, Tensor] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def architecture(self) -> str:
        return self.text("general.architecture") or "unknown"

    @property
    def file_type(self) -> str:
        return FILE_TYPE_NAMES.get(self.integer("general.file_type", -1), "unknown")

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors)

    @property
    def context_length(self) -> int:
        """The trained length, or 0 if the file does not say."""
        return max(0, self.integer(f"{self.architecture}.context_length", 0))

    @property
    def chat_template(self) -> str:
        return self.text("tokenizer.chat_template")

    @property
    def pooling(self) -> int:
        return self.integer(f"{self.architecture}.pooling_type", -1)

    @property
    def is_embedder(self) -> bool:
        """Whether the model outputs vectors or scores instead of text."""
        return self.pooling >= 0 or "bert" in self.architecture

    @property
    def is_reranker(self) -> bool:
        if self.pooling > 0 or not self.is_embedder:
            return self.pooling == RANK_POOLING
        return any(tensor.name.startswith("cls.") for tensor in self.tensors)

    def text(self, key: str) -> str:
        value = self.metadata.get(key)
        return value if isinstance(value, str) else ""

    def tensor(self, name: str) -> Tensor | None:
        if not self._by_name:
            self._by_name.update({tensor.name: tensor for tensor in reversed(self.tensors)})
        return self._by_name.get(name)

    def length(self, key: str) -> int:
        """Returns the length of an array, or 0 if the key is not one."""
        value = self.metadata.get(key)
        return value.length if isinstance(value, Array) else 0

    def integer(self, key: str, default: int) -> int:
        value = self.metadata.get(key)
        return value if isinstance(value, int) else default


@dataclass(frozen=True, slots=True)
class Header(HeaderContents):
    path: Path
    data_start: int  # Tensors' offsets count from this position in the file.
    spans: dict[str, range]  # Each key's type and value lie at these bytes of the file.

    def offset_of_item(self, array: Array, index: int) -> int:
        with _opened(self.path) as reader:
            reader.position = array.offset
            reader.skip(array.kind, index)
            return reader.position

    def items(self, key: str, start: int = 0, stop: int | None = None) -> list[Any]:
        """Reads a slice of an array from the file. A missing array is empty."""
        return list(self.each_item(key, start, stop))

    def each_item(self, key: str, start: int = 0, stop: int | None = None) -> Iterator[Any]:
        array = self.metadata.get(key)
        if not isinstance(array, Array) or not (wanted := range(array.length)[start:stop]):
            return
        with _opened(self.path) as reader:
            reader.position = array.offset
            reader.skip(array.kind, wanted.start)
            yield from (reader.value(array.kind) for _ in wanted)


def read_header(path: Path) -> Header:
    """Errors read like "is truncated", so the caller must put the file's name in front."""
    with _opened(path) as reader:
        contents = HeaderContents({}, [])
        spans = _read_into(contents, reader)
        alignment = contents.integer("general.alignment", USUAL_ALIGNMENT)
        if alignment <= 0 or alignment.bit_count() != 1:
            raise ModelFileError(f"is damaged: its alignment of {alignment} is not a power of two")
        start = -(-reader.position // alignment) * alignment
        end = max((start + tensor.offset + tensor.size for tensor in contents.tensors), default=0)
        if end > reader.size:
            raise ModelFileError(f"is truncated: it has {reader.size} of {end} bytes")
        return Header(contents.metadata, contents.tensors, path, start, spans)


def read_start(file: BinaryIO, size: int) -> HeaderContents:
    """Reads as much of the header as the file's first `size` bytes hold, which may be nothing."""
    contents, reader = HeaderContents({}, []), _Reader(file)
    reader.size = min(reader.size, size)
    with suppress(ModelFileError, struct.error, OverflowError):
        _read_into(contents, reader)
    return contents


def read_exactly(source: BinaryIO, size: int) -> bytes:
    data = source.read(size)
    if len(data) < size:
        raise ModelFileError("its file was cut short while it was read")
    return data


def _read_into(contents: HeaderContents, reader: "_Reader") -> dict[str, range]:
    magic = reader.read_bytes(4)
    if magic in _OLD_MAGICS:
        raise ModelFileError("is in the old GGML format; get a GGUF of this model")
    if magic != b"GGUF":
        raise ModelFileError("is not a GGUF file")
    if (version := reader.scalar("I")) not in (2, 3):
        raise ModelFileError(f"is GGUF version {version}; only little-endian 2 and 3 are read")
    tensor_count = reader.count("tensors", _MAX_ENTRIES)
    key_count = reader.count("metadata keys", _MAX_ENTRIES)
    spans = {}
    for _ in range(key_count):
        key, start = reader.string(), reader.position
        contents.metadata[key] = reader.value(reader.scalar("I"))
        spans[key] = range(start, reader.position)
    for _ in range(tensor_count):
        contents.tensors.append(reader.tensor())
    return spans


@contextmanager
def _opened(path: Path) -> Iterator["_Reader"]:
    status = path.stat()
    if status.st_size < 4 or not stat.S_ISREG(status.st_mode):
        raise ModelFileError("is not a GGUF file")
    with path.open("rb") as file:
        try:
            yield _Reader(file)
        except (struct.error, OverflowError):
            raise ModelFileError("is truncated or damaged: its header runs past its end") from None


class _Reader:
    """Reads without mmap, since overwriting a mapped file would kill this process."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.size = file.seek(0, os.SEEK_END)
        self.position = 0
        self._items_left = _MAX_ARRAY_ITEMS

    def read_bytes(self, size: int) -> bytes:
        self._file.seek(self.position)
        self._advance(size)
        return self._file.read(size)

    def scalar(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.read_bytes(struct.calcsize(f"<{code}")))[0]

    def count(self, what: str, limit: int) -> int:
        count: int = self.scalar("Q")
        if count > limit:
            raise ModelFileError(f"is damaged: its header claims {count} {what}")
        return count

    def string(self) -> str:
        size = self.count("bytes in a string", _MAX_STRING_BYTES)
        return self.read_bytes(size).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == STRING:
            return self.string()
        if kind != ARRAY:
            return self.scalar(_struct_code(kind))
        array = Array(self.scalar("I"), self.count("array items", self._items_left), self.position)
        if array.kind == ARRAY:
            raise ModelFileError("has an array of arrays, which llama.cpp cannot read")
        self._items_left -= array.length
        self.skip(array.kind, array.length)
        return array

    def skip(self, kind: int, count: int) -> None:
        if kind != STRING:
            self._advance(count * struct.calcsize(f"<{_struct_code(kind)}"))
            return
        while count:
            self._file.seek(self.position)
            window = self._file.read(min(_WINDOW_BYTES, count * _TYPICAL_STRING_BYTES))
            offset, size_at = 0, _SIZE.unpack_from
            last = max(0, len(window) - _SIZE.size)
            while count and offset <= last:
                offset += _SIZE.size + size_at(window, offset)[0]
                count -= 1
            self._advance(offset)

    def tensor(self) -> Tensor:
        name, dimensions = self.string(), self.scalar("I")
        if dimensions > 4:
            raise ModelFileError(f"is damaged: a tensor claims {dimensions} dimensions")
        shape = tuple(self.scalar("Q") for _ in range(dimensions))
        if math.prod(filter(None, shape)) > _MAX_VALUES:
            raise ModelFileError(f"is damaged: a tensor claims the shape {shape}")
        return Tensor(name, shape, self.scalar("I"), self.scalar("Q"))

    def _advance(self, size: int) -> None:
        self.position += size
        if self.position > self.size:
            raise struct.error
        if self.position > _MAX_HEADER_BYTES:
            raise ModelFileError(f"is damaged: its header is over {_MAX_HEADER_BYTES >> 20} MiB")


def _struct_code(kind: int) -> str:
    if kind not in _SCALARS:
        raise ModelFileError(f"is damaged: its header has a value of unknown type {kind}")
    return _SCALARS[kind]
