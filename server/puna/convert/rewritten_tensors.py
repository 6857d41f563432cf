"""Makes the bytes of the tensors that a translation stores, in small chunks."""

from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
from gguf import GGMLQuantizationType, quants

from puna.errors import ModelFileError
from puna.gguf.header import TENSOR_TYPES, Tensor, read_exactly, tensor_bytes
from puna.gguf.translation_plan import EARLY_MXFP4, F32, MXFP4, OutputTensor, Selection

_CHUNK_BYTES = 2**23


def tensor_chunks(source: BinaryIO, data_start: int, tensor: OutputTensor) -> Iterator[bytes]:
    for part in tensor.sources:
        source.seek(data_start + part.offset)
        for chunk in _chunks(source, part, tensor.selection):
            yield _convert(chunk, part, tensor)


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
        chunk = read_exactly(source, min(step, part.size - start))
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
