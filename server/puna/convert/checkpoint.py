"""Reads a checkpoint's small files and its safetensors. Every error names the file."""

import math
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, BinaryIO, TypeVar

import numpy as np
from gguf import GGMLQuantizationType as TensorType
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, TypeAdapter, ValidationError

from puna.errors import BadRequestError, ModelFileError
from puna.util.text import decode_text

Schema = TypeVar("Schema")
Floats = NDArray[np.float32]

GGUF_ADVICE = (
    "if llama.cpp runs this model, get a GGUF of it or make one with convert_hf_to_gguf.py, "
    "and add that with `puna create`"
)
SUBFOLDER_ADVICE = (
    "`ollama create` sends config.json and a subfolder's, such as 1_Pooling/config.json, under one "
    "name, so use `puna create`"
)

_MAX_FILE_BYTES = 256 * 2**20  # This limits only the files that are read whole.
_LFS_POINTER_START = b"version https://git-lfs"

INDEX_FILE = "model.safetensors.index.json"
_SINGLE_FILE = "model.safetensors"
_NUMBERED_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors", re.ASCII)
SHARD_NAME = re.compile(r"\w[\w.+-]{0,200}\.safetensors", re.ASCII | re.IGNORECASE)
_MISTRAL_PREFIX = "consolidated"
# Some BERT checkpoints save these index buffers beside their weights.
_INDEX_BUFFERS = ("embeddings.position_ids", "embeddings.token_type_ids")

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # The safetensors format sets this limit.
_BYTES_PER_VALUE = {"F32": 4, "F16": 2, "BF16": 2}


def damaged(path: Path, reason: str) -> ModelFileError:
    return ModelFileError(f"{path.name} is damaged: {reason}")


def unsupported(file_name: str, feature: str) -> ModelFileError:
    return ModelFileError(f"{file_name} asks for {feature}, which is not supported: {GGUF_ADVICE}")


def read_bytes(path: Path) -> bytes:
    with _opened(path) as file:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise ModelFileError(
                f"{path.name} is over the limit of {_MAX_FILE_BYTES >> 20} MiB for such a file"
            )
        return file.read()


def read_text(path: Path) -> str:
    content = read_bytes(path)
    try:
        return decode_text(content).replace("\r\n", "\n")
    except BadRequestError as error:
        raise damaged(path, "it is not UTF-8 text") from error


def read_json(path: Path, schema: type[Schema]) -> Schema:
    return _validate_json(read_text(path), schema, path)


def read_optional_json(path: Path, schema: type[Schema]) -> Schema:
    """Returns the schema's defaults if the file is missing."""
    return read_json(path, schema) if path.exists() else schema()


class _ShardIndex(BaseModel):
    weight_map: dict[str, str]


class _TensorEntry(BaseModel):
    dtype: str
    shape: tuple[NonNegativeInt, ...]
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]


class _SafetensorsHeader(BaseModel):
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, _TensorEntry]
    metadata: Annotated[Any, Field(alias="__metadata__")] = None


@dataclass(frozen=True, slots=True)
class StoredTensor:
    name: str
    path: Path
    offset: int
    shape: tuple[int, ...]
    type: TensorType

    @property
    def _row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * _BYTES_PER_VALUE[self.type.name]

    def from_row(self, first: int) -> "StoredTensor":
        shape = (self.shape[0] - first, *self.shape[1:])
        return replace(self, offset=self.offset + first * self._row_bytes, shape=shape)

    def read_rows(self, rows_at_once: int) -> Iterator[Floats]:
        # The file is not mapped, because mapped pages would count as this process's memory.
        row_shape, row_bytes = self.shape[1:], self._row_bytes
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for first_row in range(0, self.shape[0], rows_at_once):
                rows = min(rows_at_once, self.shape[0] - first_row)
                content = file.read(rows * row_bytes)
                if len(content) < rows * row_bytes:
                    raise damaged(self.path, f"it ends inside {self.name}")
                yield self._decode(content).reshape(rows, *row_shape)

    def _decode(self, content: bytes) -> Floats:
        if self.type is TensorType.BF16:  # numpy has no BF16, which is a float32's upper half.
            return (np.frombuffer(content, "<u2").astype(np.uint32) << 16).view(np.float32)
        return np.frombuffer(content, f"<f{_BYTES_PER_VALUE[self.type.name]}").astype(np.float32)


def has_weights(file_names: Collection[str]) -> bool:
    return any(
        name in (_SINGLE_FILE, INDEX_FILE) or _NUMBERED_SHARD.fullmatch(name) for name in file_names
    )


def shard_names(folder: Path, file_names: Collection[str]) -> list[str]:
    """Returns the files that hold the weights. Only the index has to be in `folder` already."""
    if _SINGLE_FILE in file_names:
        return [_SINGLE_FILE]
    if INDEX_FILE not in file_names:
        numbered = sorted(filter(_NUMBERED_SHARD.fullmatch, file_names))
        return numbered or sorted(filter(SHARD_NAME.fullmatch, file_names))
    shards = sorted(set(read_json(folder / INDEX_FILE, _ShardIndex).weight_map.values()))
    for shard in shards:
        if not SHARD_NAME.fullmatch(shard):
            raise damaged(folder / INDEX_FILE, f"{shard!r} is not a safetensors file beside it")
        if shard not in file_names:
            raise ModelFileError(f"the checkpoint has no {shard}, which {INDEX_FILE} lists")
    return shards


def find_tensors(folder: Path) -> dict[str, StoredTensor]:
    names = {path.name for path in folder.iterdir()}
    consolidated = [name for name in names if name.startswith(_MISTRAL_PREFIX)]
    if consolidated and not any(map(SHARD_NAME.fullmatch, names.difference(consolidated))):
        raise ModelFileError(
            f"{min(consolidated)} is in Mistral's own layout, which is not supported: "
            f"use the repository's model*.safetensors, or {GGUF_ADVICE}"
        )
    shards = shard_names(folder, names.difference(consolidated))
    if not shards:
        raise ModelFileError(f"the checkpoint has no {_SINGLE_FILE}")
    tensors: dict[str, StoredTensor] = {}
    for shard in shards:
        for tensor in _read_header(folder / shard):
            if duplicate := tensors.get(tensor.name):
                raise damaged(tensor.path, f"{tensor.name} is also in {duplicate.path.name}")
            tensors[tensor.name] = tensor
    return tensors


def _read_header(path: Path) -> Iterator[StoredTensor]:
    with _opened(path) as file:
        file_bytes = path.stat().st_size
        header_bytes = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        data_start = _LENGTH_BYTES + header_bytes
        if header_bytes > _MAX_HEADER_BYTES or data_start > file_bytes:
            raise damaged(path, "it does not start with a whole safetensors header")
        header = _validate_json(file.read(header_bytes), _SafetensorsHeader, path)

    for name, entry in header.__pydantic_extra__.items():
        if name.endswith(_INDEX_BUFFERS):
            continue
        if entry.dtype not in _BYTES_PER_VALUE:
            raise ModelFileError(
                f"{path.name} stores {name} as {entry.dtype}, and only F32, F16 and BF16 can be "
                f"converted: use the unquantised checkpoint, or {GGUF_ADVICE}"
            )
        start, end = entry.data_offsets
        if end - start != math.prod(entry.shape) * _BYTES_PER_VALUE[entry.dtype]:
            raise damaged(path, f"the size of {name} does not fit its shape")
        if data_start + end > file_bytes:
            raise damaged(path, f"it is cut short at {file_bytes} bytes, before the end of {name}")
        yield StoredTensor(name, path, data_start + start, entry.shape, TensorType[entry.dtype])


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            if file.peek(len(_LFS_POINTER_START)).startswith(_LFS_POINTER_START):
                raise ModelFileError(
                    f"{path.name} is only a Git LFS pointer: run `git lfs pull` in its folder"
                )
            yield file
    except FileNotFoundError as error:
        raise ModelFileError(f"the checkpoint has no {path.name}") from error
    except OSError as error:
        raise ModelFileError(f"cannot read {path.name}: {error.strerror}") from error


def _validate_json(content: bytes | str, schema: type[Schema], source: Path) -> Schema:
    try:
        return TypeAdapter(schema).validate_json(content)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise damaged(source, f"{field}: {first['msg']}" if field else first["msg"]) from error
