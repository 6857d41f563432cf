"""The memory that a context and its model take, parsed from llama.cpp's log."""

import re
from collections import Counter
from collections.abc import Sequence

from puna.llama.base_context import BaseContext
from puna.llama.devices import list_gpus
from puna.llama.log import Buffer
from puna.messages.sizes import MIB, Footprint, GpuShare, LayerSize, MemoryNeeds

# A cache logs each layer that it has, and then its size.
_CACHE = re.compile(
    r"layer +(?P<layer>\d+): dev = |^(?P<cache>\w+): size = +(?P<mib>[\d.]+) MiB \(", re.MULTILINE
)


def footprint(context: BaseContext, others: Sequence[Buffer] = ()) -> Footprint:
    """Sum the buffers that exist, as llama.cpp's count of "offloaded" layers is only its intent."""
    model = context.model
    beside_weights = [*context.buffers, *model.adapters.buffers, *others]
    buffers = model.buffers + beside_weights

    def growth_per_cell(gpu: str | None) -> int:
        sizes = Counter[str]()
        for buffer in context.buffers:
            if buffer.gpu == gpu:
                sizes[buffer.purpose] += buffer.size
        # Only a part of the compute buffer grows with the cache, and llama.cpp does not say which.
        return -(-(sizes["KV"] + min(sizes["KV"], sizes["compute"])) // context.all_cells)

    shares = [
        GpuShare(gpu.name, _size(buffers, gpu.name), growth_per_cell(gpu.name), gpu.shares_ram)
        for gpu in list_gpus()
        if any(buffer.gpu == gpu.name for buffer in buffers)
    ]
    copied = sum(buffer.size for buffer in model.buffers if not buffer.is_mapped)
    # With every layer on GPUs, RAM has only the input, and Ollama's clients expect "100% GPU".
    is_all_on_gpus = bool(shares) and model.gpu_layers >= model.layers
    return Footprint(
        cells=context.capacity,
        total_bytes=(
            sum(share.size for share in shares)
            if is_all_on_gpus
            else model.size + sum(buffer.size for buffer in beside_weights)
        ),
        mapped_bytes=max(0, model.size - copied),
        ram_growth_per_cell=growth_per_cell(None),
        gpus=tuple(shares),
    )


def dry_needs(context: BaseContext) -> MemoryNeeds:
    """The needs of a dry load with all layers on one device. All weights count as the input's."""
    fixed, per_cell = Counter[int](), Counter[int]()
    members: list[int] = []
    for match in _CACHE.finditer("".join(context.captured_log.lines)):
        if match["layer"]:
            members.append(int(match["layer"]))
            continue
        members = members or list(range(context.model.layers - 1))
        for layer in members:
            size = int(float(match["mib"]) * MIB) // len(members)
            if "recurrent" in match["cache"]:
                fixed[layer] += size
            else:
                per_cell[layer] += -(-size // context.all_cells)
        members = []
    computing = [buffer for buffer in context.buffers if buffer.purpose == "compute"]
    in_ram = _size(computing, None)
    on_gpu = sum(buffer.size for buffer in computing) - in_ram
    return MemoryNeeds(
        tuple(LayerSize(fixed[index], per_cell[index]) for index in range(context.model.layers)),
        input_weights=context.model.size,
        largest_tensor=0,
        cells=context.all_cells,
        compute=on_gpu or in_ram,
        host_compute=in_ram if on_gpu else 0,
    )


def _size(buffers: list[Buffer], gpu: str | None) -> int:
    return sum(buffer.size for buffer in buffers if buffer.gpu == gpu)
