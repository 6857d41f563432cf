"""The child process that rewrites a GGUF from Ollama's layout to llama.cpp's, in small chunks."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from filelock import FileLock
from gguf import GGMLQuantizationType, quants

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
    tensor_bytes,
)
from puna.gguf.ollama_layouts import PROJECTOR_SUFFIX, find_ollama_layout
from puna.gguf.translation_plan import (
    EARLY_MXFP4,
    F32,
    MXFP4,
    Kept,
    OutputTensor,
    Selection,
    TranslationPlan,
    Value,
)
from puna.ipc.channel import Parent
from puna.util.disk import atomic_file_in, remove_abandoned_files, require_free_space, writing_in
from puna.util.stamps import Stamp

_CHUNK_BYTES = 2**23
_SPARE_DISK_BYTES = 2**26
_SCALAR_TYPES = {bool: (7, "?"), int: (4, "I"), float: (6, "f")}  # GGUF type, struct code
_ITEM_TYPES = _SCALAR_TYPES | {int: (5, "i")}
_UINT8 = 0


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
                for part in tensor.sources:
                    source.seek(header.data_start + part.offset)
                    for chunk in _chunks(source, part, tensor.selection):
                        output.write(
                            chunk if tensor.is_unchanged else _convert(chunk, part, tensor)
                        )
                output.write(_padding(tensor.size))
            output.publish(destination)


def _pack_value(header: Header, source: BinaryIO, value: Value) -> bytes:
    """Encodes a type and a value. Kept values are copied raw, so that invalid UTF-8 survives."""
    if isinstance(value, str):
        return struct.pack("<I", STRING) + _pack_text(value)
    if isinstance(value, tuple):
        kind, code = _ITEM_TYPES[type(value[0])]
        return struct.pack(f"<IIQ{len(value)}{code}", ARRAY, kind, len(value), *value)
    if isinstance(value, bytes):
        return struct.pack("<IIQ", ARRAY, _UINT8, len(value)) + value
    if not isinstance(value, Kept):
        if isinstance(value, int) and not 0 <= value < 2**32:
            raise ModelFileError(f"its header gives the size {value}")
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


def _chunks(source: BinaryIO, part: Tensor, selection: Selection | None) -> Iterator[bytes]:
    """Yields the bytes that are selected from one tensor of the source, in whole blocks."""
    if part.kind not in TENSOR_TYPES:
        raise ModelFileError(f"its tensor {part.name} is of the unknown type {part.kind}")
    block = TENSOR_TYPES[part.kind][1]
    taken = selection or Selection(block, 1, (0,))
    run_bytes = tensor_bytes((taken.run,), part.kind)
    unit = run_bytes * taken.period
    if not unit or taken.run % block or part.size % unit:
        raise ModelFileError(f"its tensor {part.name} has the shape {part.shape}")
    step = unit * max(1, _CHUNK_BYTES // unit)
    for start in range(0, part.size, step):
        chunk = _read_exactly(source, min(step, part.size - start))
        if selection:
            runs = np.frombuffer(chunk, np.uint8).reshape(-1, taken.period, run_bytes)
            chunk = runs[:, taken.picks].tobytes()
        yield chunk


def _convert(chunk: bytes, part: Tensor, tensor: OutputTensor) -> bytes:
    if part.kind == tensor.kind:
        return chunk
    if (part.kind, tensor.kind) == (EARLY_MXFP4, MXFP4):
        return _reorder_mxfp4(chunk)
    try:
        values = quants.dequantize(np.frombuffer(chunk, np.uint8), GGMLQuantizationType(part.kind))
    except (NotImplementedError, ValueError):
        raise ModelFileError(f"its tensor {part.name} is of the type {part.type_name}") from None
    return values.astype("<f4" if tensor.kind == F32 else "<f2").tobytes()


def _reorder_mxfp4(chunk: bytes) -> bytes:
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
