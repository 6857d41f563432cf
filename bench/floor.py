"""The least time that one token can take: that of reading its weights from memory."""

import time
from pathlib import Path

import numpy as np

from puna.gguf.header import read_header

_ROWS, _COLUMNS = 2**16, 2**12  # This makes a gibibyte, far more than a processor's cache.
_PASSES = 8


def bytes_per_token(model: Path) -> int:
    header = read_header(model)
    experts = header.integer(f"{header.architecture}.expert_count", 0)
    used = header.integer(f"{header.architecture}.expert_used_count", 0)
    # A token reads one row of the embedding, unless that is the output layer too.
    unread = "token_embd.weight" if header.tensor("output.weight") else None
    return sum(
        tensor.size * used // experts if "_exps." in tensor.name else tensor.size
        for tensor in header.tensors
        if tensor.name != unread
    )


def measure_bandwidth() -> float:
    """The most bytes a second that BLAS reads, on all cores, for a matrix times a vector."""
    matrix, vector = np.ones((_ROWS, _COLUMNS), np.float32), np.ones(_COLUMNS, np.float32)
    seconds = []
    for _ in range(_PASSES):
        started = time.perf_counter()
        np.dot(matrix, vector)
        seconds.append(time.perf_counter() - started)
    return matrix.nbytes / min(seconds)
