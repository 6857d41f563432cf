"""From a count of cells to llama.cpp's position. They differ after an image, with M-RoPE."""

from collections.abc import Sequence
from typing import NamedTuple


class Grid(NamedTuple):
    """The cells from `start` to `end` take only `positions`, and cannot be told apart by them."""

    start: int
    end: int
    positions: int


def position_of(index: int, grids: Sequence[Grid]) -> int:
    """Within a grid it is the grid's first. So a range has all of one if it has its last cell."""
    saved = 0
    for start, end, positions in grids:
        if index < end:
            return min(index, start) - saved
        saved += end - start - positions
    return index - saved
