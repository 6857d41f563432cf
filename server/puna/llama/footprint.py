"""The memory that a context and its model take, parsed from llama.cpp's log."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from llama_cpp import llama_cpp as lib

from puna.llama.base_context import BaseContext
from puna.llama.devices import list_gpus
from puna.llama.log import Buffer
from puna.messages.sizes import MIB, Footprint, GpuShare, Growth, LayerSize, MemoryNeeds, Workspace

# A cache logs whether it is a window's, each layer that it has, and then its size.
_CACHE = re.compile(
    r"(?P<window> SWA KV cache)|layer +(?P<layer>\d+): dev = (?P<device>\S+)"
    r"|^(?P<cache>\w+): size = +(?P<mib>[\d.]+) MiB \( *(?P<cells>\d+)",
    re.MULTILINE,
)
_MASK_BYTES = 8  # Each pair of a batch's token and a cell has this much in masks.
_SCORE_BYTES = 4  # Without flash attention, each head also has a score for each pair.


class _LayerCache(NamedTuple):
    layer: int
    gpu: str | None
    growth: Growth
    state: int


def footprint(
    context: BaseContext, others: Sequence[Buffer] = (), draft: BaseContext | None = None
) -> Footprint:
    """Sum the buffers that exist, as llama.cpp's count of "offloaded" layers is only its intent."""
    model, layout = context.model, context.model.layout
    contexts = [context, draft] if draft else [context]
    models = {each.model for each in contexts}  # A model's own heads are among its weights.
    weights = [buffer for each in models for buffer in each.buffers]
    weights_size = sum(each.size for each in models)
    working = [buffer for each in contexts for buffer in each.buffers]
    beside_weights = [*working, *model.adapters.buffers, *others]
    buffers, movable = weights + beside_weights, weights + working
    caches = list(_layer_caches(context))
    # The pool has measured how a GPU's work space grows, but may have measured nothing for RAM.
    shares = [
        GpuShare(
            gpu.name,
            _size(buffers, gpu.name),
            _sum(each.growth for each in caches if each.gpu == gpu.name),
            gpu.shares_ram,
            _size(movable, gpu.name),
        )
        for gpu in list_gpus()
        if any(buffer.gpu == gpu.name for buffer in buffers)
    ]
    in_ram = [each.growth for each in caches if each.gpu is None]
    if any(each.growth != Growth() for each in caches):
        in_ram.append(Growth(_workspace_per_cell(context)))
    copied = sum(buffer.size for buffer in weights if not buffer.is_mapped)
    mapped = max(0, weights_size - copied - layout.paged_bytes)
    places = [None, *(share.name for share in shares if share.shares_ram)]
    return Footprint(
        cells=context.capacity,
        # With all on GPUs, RAM has only the input, and Ollama's clients expect "100% GPU".
        total_bytes=(
            sum(share.size for share in shares)
            if shares and layout.is_all_on_gpus(model.layers)
            else weights_size + sum(buffer.size for buffer in beside_weights)
        ),
        mapped_bytes=mapped,
        ram_growth=_sum(in_ram),
        gpus=tuple(shares),
        window_cells=context.window_cells - (context.all_cells - context.capacity),
        layers=model.layers,
        layout=layout,
        has_moved=model.has_moved,
        movable_ram=mapped + sum(b.size for b in movable if b.gpu in places and not b.is_mapped),
    )


def dry_needs(context: BaseContext) -> MemoryNeeds:
    """The needs of one dry context. All weights count as the input's."""
    caches = list(_layer_caches(context))
    layers = tuple(
        LayerSize(
            weights=0,
            cache=_sum(each.growth for each in caches if each.layer == index),
            state=sum(each.state for each in caches if each.layer == index),
        )
        for index in range(context.model.layers)
    )
    compute = Counter[str | None]()
    for buffer in context.buffers:
        compute[buffer.gpu] += buffer.size if buffer.purpose == "compute" else 0
    in_ram = compute.pop(None, 0)
    on_gpu = max(compute.values(), default=0)
    workspace = Workspace(
        context.micro_batch_size,
        device=on_gpu or in_ram,
        host=in_ram if on_gpu else 0,
        window_cells=context.window_cells,
    )
    return MemoryNeeds(layers, context.model.size, context.all_cells, workspace)


def _layer_caches(context: BaseContext) -> Iterator[_LayerCache]:
    members: dict[int, str] = {}
    is_window = False
    for match in _CACHE.finditer(context.captured_log.text_with(" SWA ", "dev = ", "size = ")):
        if match["window"]:
            is_window = True
        elif match["layer"]:
            members[int(match["layer"])] = match["device"]
        else:
            members = members or dict.fromkeys(range(context.model.layers - 1), "CPU")
            size, cells = int(float(match["mib"]) * MIB) // len(members), int(match["cells"])
            state, growth = 0, Growth(-(-size // context.all_cells))
            if "recurrent" in match["cache"]:
                state, growth = size, Growth()
            elif is_window and cells <= context.window_cells:
                growth = Growth(per_window_cell=-(-size // cells))
            for layer, device in members.items():
                yield _LayerCache(layer, Buffer(device, "KV", size).gpu, growth, state)
            members, is_window = {}, False


def _workspace_per_cell(context: BaseContext) -> int:
    """Bound how the work space in RAM grows: by its masks and scores, and at most in proportion."""
    heads: int = 0 if context.has_flash_attention else lib.llama_model_n_head(context.model.pointer)
    size = _size([buffer for buffer in context.buffers if buffer.purpose == "compute"], None)
    per_pair = _MASK_BYTES + _SCORE_BYTES * heads
    return min(context.micro_batch_size * per_pair, -(-size // context.all_cells))


def _sum(parts: Iterable[Growth]) -> Growth:
    growths = list(parts)
    return Growth(sum(g.per_cell for g in growths), sum(g.per_window_cell for g in growths))


def _size(buffers: list[Buffer], gpu: str | None) -> int:
    return sum(buffer.size for buffer in buffers if buffer.gpu == gpu)
