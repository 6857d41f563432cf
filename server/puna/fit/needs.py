"""Joins the sizes of a model's tensors, from its header, to those that a dry load reports."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from puna.sizes import MIB, LayerSize, MemoryNeeds

SLACK_BYTES = 512 * MIB
_BLOCK = re.compile(r"blk\.(\d{1,6})\.")


def with_weights(dry: MemoryNeeds, tensors: Mapping[str, int]) -> MemoryNeeds:
    """A dry load gives only the sum of the weights, as `input_weights`. This shares it out."""
    output = len(dry.layers) - 1
    sizes: Counter[int] = Counter()
    inputs = 0
    for name, size in tensors.items():
        if block := _BLOCK.match(name):
            sizes[int(block[1])] += size
        elif name.startswith("output"):
            sizes[output] += size
        elif "token_embd" in name:
            inputs += size
    # What no name above accounts for goes to the blocks that seem to lack it.
    unlisted = max(0, dry.input_weights - inputs - sizes.total())
    tied = 0 if "output.weight" in tensors else tensors.get("token_embd.weight", 0)
    sizes[output] += tied
    largest_block = max((sizes[index] for index in range(output)), default=0)
    lacking = [largest_block - sizes[index] for index in range(output)] + [0]
    if not any(lacking):
        lacking = [1] * len(lacking)
    layers = tuple(
        LayerSize(layer.fixed + sizes[index] + unlisted * lack // sum(lacking), layer.per_cell)
        for index, (layer, lack) in enumerate(zip(dry.layers, lacking, strict=True))
    )
    largest = max((size for name, size in tensors.items() if _BLOCK.match(name)), default=0)
    return replace(
        dry, layers=layers, input_weights=inputs, largest_tensor=largest, tied_weights=tied
    )


def generous_bound(
    *,
    weights: int,
    blocks: int,
    width: int,
    cells: int,
    batch_size: int,
    recurrent_states: int,
    has_dense_attention: bool,
) -> int:
    """Well above what any such model takes. With this much RAM to spare, none is measured."""
    cache = cells * blocks * width * 6  # 16-bit K and V, of wide heads that are not grouped
    states = recurrent_states * blocks * width * 2048
    compute = batch_size * width * (256 + (cells // 8 if has_dense_attention else 0))
    masks = batch_size * cells * 8  # two, with a sliding window
    return 2 * weights + cache + states + compute + masks + SLACK_BYTES
