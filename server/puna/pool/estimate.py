"""Arithmetic on measured sizes: what each layer weighs, and how large a KV cache may be."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from puna.gguf.header import HeaderContents
from puna.messages.generate import KvDemand
from puna.messages.sizes import GIB, MIB, Experts, Footprint, MemoryNeeds

SLACK_BYTES = 512 * MIB
_BLOCK = re.compile(r"blk\.(\d{1,6})\.")
_EXPERTS = re.compile(r"blk\.(\d{1,6})\.(ffn_(?:up|down|gate|gate_up)_(?:ch)?exps)\.")

INITIAL_CELLS = 4096
CELL_STEP = 256  # llama.cpp rounds a cache up to a multiple of this.
MAX_CELLS = 2**31 - CELL_STEP
RESERVE_BYTES = 256 * MIB  # This is left for other programs, in RAM and on each GPU.
_MAX_SNAPSHOT_BYTES = 4 * GIB


def experts_in(header: HeaderContents) -> tuple[Experts, ...]:
    sizes = Counter[tuple[int, str]]()
    for tensor in header.tensors:
        if match := _EXPERTS.match(tensor.name):
            sizes[int(match[1]), match[2]] += tensor.size
    return tuple(Experts(layer, kind, size) for (layer, kind), size in sorted(sizes.items()))


def with_weights(dry: MemoryNeeds, header: HeaderContents) -> MemoryNeeds:
    """Divide the weights among the layers. A dry load has only their sum, in `input_weights`."""
    tensors = {tensor.name: tensor.size for tensor in header.tensors}
    output = len(dry.layers) - 1
    sizes = Counter[int]()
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
    layers, all_experts = [], experts_in(header)
    for index, (layer, lack) in enumerate(zip(dry.layers, lacking, strict=True)):
        experts = tuple(each for each in all_experts if each.layer == index)
        weights = sizes[index] + unlisted * lack // sum(lacking) - sum(e.size for e in experts)
        layers.append(replace(layer, weights=weights, experts=experts))
    used = header.integer(f"{header.architecture}.expert_used_count", 1)
    count = header.integer(f"{header.architecture}.expert_count", 1)
    return replace(
        dry,
        layers=tuple(layers),
        input_weights=inputs,
        tied_weights=tied,
        active_experts=min(1, used / max(1, count)),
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
    """Well above what any such model takes. With this much RAM free, no dry load is needed."""
    cache = cells * blocks * width * 6  # This assumes 16-bit K and V, and wide, ungrouped heads.
    states = recurrent_states * blocks * width * 2048
    compute = batch_size * width * (256 + (cells // 8 if has_dense_attention else 0))
    masks = batch_size * cells * 8  # A model with a sliding window has two.
    return 2 * weights + cache + states + compute + masks + SLACK_BYTES


def snapshot_bytes(free_bytes: int) -> int:
    """The RAM for each model's snapshots, where no setting gives it."""
    return min(max(0, free_bytes) // 8, _MAX_SNAPSHOT_BYTES)


def snapshot_headroom(spare_ram: int, models: int) -> int:
    """What each model's snapshots may still take. Half is kept for KV caches, which matter more."""
    return max(0, spare_ram - RESERVE_BYTES) // (2 * max(1, models))


def affordable_cells(
    footprint: Footprint, spare_ram: int, spare_vram: Mapping[str, int], workspace_per_cell: int = 0
) -> int:
    """The largest cache that can be moved to, on every device that has a part of it.

    The old cache is freed first, but its contents wait in RAM until the new one has them. So a
    move costs a GPU only the difference, and RAM up to the whole size of the new cache.
    """
    window = footprint.window_cells

    def is_too_large(cells: int) -> bool:
        ram = footprint.ram_growth.at(cells, window)
        workspace = workspace_per_cell * (cells - footprint.cells)
        for share in footprint.gpus:
            added = footprint.growth_to(cells, share.growth) + workspace
            if added > max(0, spare_vram.get(share.name, 0) - RESERVE_BYTES):
                return True
            ram += share.growth.at(footprint.cells, window) + (added if share.shares_ram else 0)
        return ram > spare_ram - RESERVE_BYTES

    sizes = range(0, MAX_CELLS + 1, CELL_STEP)
    return sizes[max(0, bisect_left(sizes, True, key=is_too_large) - 1)]


def round_up_cells(cells: int) -> int:
    return -(-cells // CELL_STEP) * CELL_STEP


def grant_cells(demand: KvDemand, affordable: int) -> int:
    """The size that a full cache should have next, which may be the one it has."""
    # Doubling keeps the time spent moving in proportion to the final size.
    doubled = max(2 * demand.capacity, round_up_cells(demand.wanted))
    if demand.essential > demand.capacity:
        return max(demand.capacity, min(doubled, affordable))
    # Idle sequences only save time, so they never get memory that is getting scarce.
    return doubled if doubled <= affordable // 2 else demand.capacity
