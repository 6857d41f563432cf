"""The child process that rewrites a GGUF from Ollama's layout to llama.cpp's, in small chunks."""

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
    read_header,
    tensor_bytes,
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
_SCALAR_TYPES = {bool: (7, "?"), int: (4, "I"), float: (6, "f")}  # GGUF type, struct code


def write_translation(header: Header, plan: TranslationPlan, destination: Path) -> None:
    with header.path.open("rb") as source:
        entries = [_pack_text(k) + _pack_value(header, source, v) for k, v in plan.metadata.items()]
        size = 0
        for tensor in plan.tensors:
            dimensions = len(tensor.shape)
            info = struct.pack(f"<I{dimensions}QIQ", dimensions, *tensor.shape, tensor.kind, size)
            entries.append(_pack_text(tensor.name) + info)
            size += tensor.size + len(_padding(tensor.size))
        counts = struct.pack("<IQQ", 3, len(plan.tensors), len(plan.metadata))
        head = b"".join([b"GGUF", counts, *entries])
        needed = len(head) + size + _SPARE_DISK_BYTES
        remedy = "make room, or set PUNA_HOME to a larger disk"
        require_free_space(destination.parent, needed, "the copy", remedy=remedy)
        with atomic_file_in(destination.parent) as output:
            output.write(head + _padding(len(head)))
            for tensor in plan.tensors:
                source.seek(header.data_start + tensor.source.offset)
                for chunk in _chunks(source, tensor):
                    output.write(_convert_chunk(chunk, tensor))
                output.write(_padding(tensor.size))
            output.publish(destination)


def _pack_value(header: Header, source: BinaryIO, value: Value) -> bytes:
    """Encodes a type and a value. Kept values are copied raw, so that invalid UTF-8 survives."""
    if isinstance(value, str):
        return struct.pack("<I", STRING) + _pack_text(value)
    if isinstance(value, tuple):
        return struct.pack(f"<IIQ{len(value)}f", ARRAY, _SCALAR_TYPES[float][0], len(value), *value)
    if not isinstance(value, Kept):
        kind, code = _SCALAR_TYPES[type(value)]
        return struct.pack(f"<I{code}", kind, value)
    array = header.metadata[value.key]
    if isinstance(array, Array) and value.length is not None and value.length < array.length:
        source.seek(array.offset)
        items = _read_exactly(source, header.offset_of_item(array, value.length) - array.offset)
        return struct.pack("<IIQ", ARRAY, array.kind, value.length) + items
    span = header.spans[value.key]
    source.seek(span.start)
    return _read_exactly(source, len(span))


def _chunks(source: BinaryIO, tensor: OutputTensor) -> Iterator[bytes]:
    """Yields the source's bytes that go into the output tensor, in whole blocks."""
    kind = tensor.source.kind
    if kind not in TENSOR_TYPES:
        raise ModelFileError(f"its tensor {tensor.source.name} is of the unknown type {kind}")
    kept = tensor_bytes(tensor.shape, kind)
    if not kept:
        return
    if tensor.half is None:
        unit, total = TENSOR_TYPES[kind][2], kept
    else:
        unit, total = 2 * tensor_bytes(tensor.shape[:-2], kind), 2 * kept  # a pair of rows
    step = unit * max(1, _CHUNK_BYTES // unit)
    for start in range(0, total, step):
        chunk = _read_exactly(source, min(step, total - start))
        if tensor.half is not None:
            row_pairs = np.frombuffer(chunk, np.uint8).reshape(-1, 2, unit // 2)
            chunk = row_pairs[:, tensor.half].tobytes()
        yield chunk


def _convert_chunk(chunk: bytes, tensor: OutputTensor) -> bytes:
    kind = tensor.source.kind
    if kind == tensor.kind:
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


def _read_exactly(source: BinaryIO, size: int) -> bytes:
    data = source.read(size)
    if len(data) < size:
        raise ModelFileError("its file was cut short while it was read")
    return data


def _pack_text(text: str) -> bytes:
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
        layout = find_ollama_layout(header)
        translation = layout.translation if layout else None
        if translation and destination.suffix == PROJECTOR_SUFFIX:
            translation = translation.projector
        if translation:
            write_translation(header, translation.plan(header), destination)
        if not (destination.exists() and stamp.is_current()):
            destination.unlink(missing_ok=True)
            raise ModelFileError("its file changed meanwhile; try again")


if __name__ == "__main__":
    Parent().serve(lambda request, _: _translate(request.source, request.destination))
