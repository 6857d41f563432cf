"""BERT's segment ids, which tell a cross-encoder where the query ends and the document starts.

llama.cpp adds the first segment's vector to every token. So a token of the second is given as a
ready embedding, which has the difference between the two vectors added.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType, quants
from numpy.typing import NDArray


class Table:
    """A matrix in a GGUF, of any type, read by rows."""

    def __init__(self, path: Path, offset: int, rows: int, size: int, kind: int) -> None:
        self._rows = np.memmap(path, np.uint8, "r", offset, (rows, size // rows))
        self._kind = GGMLQuantizationType(kind)

    def read(self, rows: Sequence[int]) -> NDArray[np.float32]:
        values: NDArray[np.float32] = quants.dequantize(self._rows[list(rows)], self._kind)
        return values


class SecondSegment:
    def __init__(self, tokens: Table, segments: Table) -> None:
        self._tokens = tokens
        first, second = segments.read([0, 1])
        self._difference: NDArray[np.float32] = second - first

    def embeddings(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        return self._tokens.read(tokens) + self._difference
