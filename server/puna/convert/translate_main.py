"""The process that translates one GGUF from Ollama's layout, a few megabytes at a time, so that the
front stays small and quick.
"""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from filelock import FileLock

from puna.errors import ModelFileError
from puna.gguf.header import (
    ARRAY,
    STRING,
    TENSOR_TYPES,
    USUAL_ALIGNMENT,
    Array,
    Header,
    Tensor,
    read_header,
)
from puna.gguf.layout_edits import (
    BF16,
    EARLY_MXFP4,
    F16,
    Kept,
    OutputTensor,
    TranslationPlan,
    Value,
)
from puna.gguf.ollama_layouts import PROJECTOR_SUFFIX, find_ollama_layout
from puna.ipc.channel import Parent
from puna.util.disk import atomic_file_in, remove_abandoned_files, require_free_space, writing_in
from puna.util.stamps import Stamp

_CHUNK_BYTES = 2**23
_SPARE_DISK_BYTES = 2**26
_NEW_SCALARS = {bool: (7, "?"), int: (4, "I"), float: (6, "f")}


def write_translation(header: Header, plan: TranslationPlan, destination: Path) -> None:
    with header.path.open("rb") as source:
        entries = [_text(key) + _value(header, source, v) for key, v in plan.metadata.items()]
        size = 0
        for piece in plan.tensors:
            dimensions = len(piece.shape)
            place = struct.pack(f"<I{dimensions}QIQ", dimensions, *piece.shape, piece.kind, size)
            entries.append(_text(piece.name) + place)
            size += _size(piece) + len(_padding(_size(piece)))
        counts = struct.pack("<IQQ", 3, len(plan.tensors), len(plan.metadata))
        head = b"".join([b"GGUF", counts, *entries])
        needed = len(head) + size + _SPARE_DISK_BYTES
        remedy = "make room, or set PUNA_HOME to a larger disk"
        require_free_space(destination.parent, needed, "the copy", remedy=remedy)
        with atomic_file_in(destination.parent) as atomic_file:
            atomic_file.write(head + _padding(len(head)))
            for piece in plan.tensors:
                source.seek(header.data_start + piece.source.offset)
                for chunk in _chunks(source, piece):
                    atomic_file.write(_recoded(chunk, piece))
                atomic_file.write(_padding(_size(piece)))
            atomic_file.publish(destination)


def _value(header: Header, source: BinaryIO, value: Value) -> bytes:
    """With its type. Kept values are copied as bytes, so no type or odd token changes."""
    if isinstance(value, str):
        return struct.pack("<I", STRING) + _text(value)
    if isinstance(value, tuple):
        return struct.pack(f"<IIQ{len(value)}f", ARRAY, _NEW_SCALARS[float][0], len(value), *value)
    if not isinstance(value, Kept):
        kind, code = _NEW_SCALARS[type(value)]
        return struct.pack(f"<I{code}", kind, value)
    array = header.metadata[value.key]
    if isinstance(array, Array) and value.length is not None and value.length < array.length:
        source.seek(array.offset)
        items = _read(source, header.offset_of_item(array, value.length) - array.offset)
        return struct.pack("<IIQ", ARRAY, array.kind, value.length) + items
    span = header.spans[value.key]
    source.seek(span.start)
    return _read(source, len(span))


def _chunks(source: BinaryIO, piece: OutputTensor) -> Iterator[bytes]:
    """The source's bytes that the piece keeps, in whole blocks."""
    kind = piece.source.kind
    if kind not in TENSOR_TYPES:
        raise ModelFileError(f"its tensor {piece.source.name} is of the unknown type {kind}")
    kept = Tensor("", piece.shape, kind, 0).size
    if not kept:
        return
    if piece.half is None:
        unit, total = TENSOR_TYPES[kind][2], kept
    else:
        unit, total = 2 * Tensor("", piece.shape[:-2], kind, 0).size, 2 * kept  # a pair of rows
    step = unit * max(1, _CHUNK_BYTES // unit)
    for start in range(0, total, step):
        chunk = _read(source, min(step, total - start))
        if piece.half is not None:
            chunk = (
                np.frombuffer(chunk, np.uint8).reshape(-1, 2, unit // 2)[:, piece.half].tobytes()
            )
        yield chunk


def _recoded(chunk: bytes, piece: OutputTensor) -> bytes:
    kind = piece.source.kind
    if kind == piece.kind:
        return chunk
    if kind == BF16:
        return bytes(np.frombuffer(chunk, "<u2").astype("<u4") << 16)
    if kind == F16:
        return np.frombuffer(chunk, "<f2").astype("<f4").tobytes()
    assert kind == EARLY_MXFP4
    # After its scale, a block has 32 values of four bits. Ollama had them in order; ggml's byte i
    # holds the values i and i + 16.
    blocks = np.frombuffer(chunk, np.uint8).reshape(-1, 17).copy()
    first, second = blocks[:, 1:9].copy(), blocks[:, 9:].copy()
    blocks[:, 1::2] = (first & 0x0F) | (second << 4)
    blocks[:, 2::2] = (first >> 4) | (second & 0xF0)
    return blocks.tobytes()


def _read(source: BinaryIO, size: int) -> bytes:
    data = source.read(size)
    if len(data) < size:
        raise ModelFileError("its file was cut short while it was read")
    return data


def _size(piece: OutputTensor) -> int:
    return Tensor(piece.name, piece.shape, piece.kind, 0).size


def _text(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data


def _padding(size: int) -> bytes:
    return bytes(-size % USUAL_ALIGNMENT)


def _translate(source: Path, destination: Path) -> None:
    folder = destination.parent
    with writing_in(folder), FileLock(folder / "lock"):  # another server may share PUNA_HOME
        if destination.exists():
            return
        remove_abandoned_files(folder)
        for outdated in folder.glob(f"*{destination.suffix}"):
            outdated.unlink()
        stamp, header = Stamp.of(source), read_header(source)
        ollama_layout = find_ollama_layout(header)
        translation = ollama_layout.translation if ollama_layout else None
        if translation and destination.suffix == PROJECTOR_SUFFIX:
            translation = translation.projector
        if translation:
            write_translation(header, translation.plan(header), destination)
        if not (destination.exists() and stamp.is_current()):
            destination.unlink(missing_ok=True)
            raise ModelFileError("its file changed meanwhile; try again")


if __name__ == "__main__":
    Parent().serve(lambda paths, _: _translate(*paths))
