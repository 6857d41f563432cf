"""Measures what a load would take, with llama.cpp's dry models, which allocate nothing."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from puna.llama.model import LlamaModel
from puna.messages.sizes import LayerSize, Layout, MemoryNeeds, Workspace
from puna.messages.worker import DryLoad, EngineSetup, LoadModel
from puna.worker.drafting import dry_draft
from puna.worker.startup import open_model

DryRun = Callable[[LlamaModel, LoadModel], MemoryNeeds]

_ALL_LAYERS = 2**16
_WIDE_BATCH_SIZE = 2048
_MASK_BYTES = 2
_MORE_CELLS = 65536  # A second cache, larger by this much, shows how the work space grows.


def measure(request: DryLoad, dry_run: DryRun) -> MemoryNeeds:
    """Measure the layers once, and the work space for each way of placing them."""
    load, gpus = request.load, request.gpus
    setup = load.engine

    def run(model: LlamaModel, setup: EngineSetup) -> MemoryNeeds:
        needs = dry_run(model, replace(load, engine=setup))
        if not setup.runner.has_slots:  # Its batch is as wide as its cache, so no line fits.
            return needs
        larger = replace(load, engine=replace(setup, cells=setup.cells + _MORE_CELLS))
        return replace(needs, whole=_line_through(needs, dry_run(model, larger)))

    one_device = Layout(tuple((name, _ALL_LAYERS) for name in gpus[:1]))
    with closing(open_model(load.weights, replace(setup, layout=one_device), is_dry=True)) as model:
        projector = load.weights.projector_memory if setup.runner.has_slots else 0
        needs = replace(run(model, setup), projector=projector)
        needs = _with_draft(needs, dry_draft(model, load))
        # Parsing the vocabulary is most of a dry load's time, and once is enough to check it.
        overrides = (*load.weights.overrides, *model.without_vocabulary().items())
        weights = replace(load.weights, overrides=overrides)

    def workspaces(layout: Layout, *batch_sizes: int) -> tuple[Workspace, ...]:
        with closing(open_model(weights, replace(setup, layout=layout), is_dry=True)) as model:
            return tuple(run(model, replace(setup, batch_size=n)).whole for n in batch_sizes)

    if gpus:
        is_widened = setup.runner.has_slots and setup.batch_size < _WIDE_BATCH_SIZE
        sizes = (setup.batch_size, _WIDE_BATCH_SIZE) if is_widened else (setup.batch_size,)
        # Paged weights are not repacked for the CPU, so a GPU can copy every one of them.
        half = Layout(((gpus[0], (len(needs.layers) + 1) // 2),), request.experts, is_paged=True)
        needs = replace(needs, partial=workspaces(half, *sizes))
    if len(gpus) > 1:
        spread = Layout(tuple((name, _ALL_LAYERS) for name in gpus))
        needs = replace(needs, pipelined=workspaces(spread, setup.batch_size)[0])
    return needs


def _with_draft(needs: MemoryNeeds, draft: LayerSize) -> MemoryNeeds:
    """A draft goes wherever the output layer does, and does not grow."""
    if not (size := draft.weights + draft.state):
        return needs
    *layers, output = needs.layers
    return replace(needs, layers=(*layers, replace(output, state=output.state + size)))


def _line_through(small: MemoryNeeds, large: MemoryNeeds) -> Workspace:
    one, other, cells = small.whole, large.whole, large.cells - small.cells
    # A mask can hide in a gap of the buffer at both sizes, and still show at a larger one.
    has_cache = any(layer.cache.per_cell for layer in small.layers)
    least = _MASK_BYTES * one.batch_size if has_cache else 0
    device = max(least, -((one.device - other.device) // cells))
    host = max(0, -((one.host - other.host) // cells))
    return replace(
        one,
        device=one.device - device * small.cells,
        host=one.host - host * small.cells,
        device_per_cell=device,
        host_per_cell=host,
    )
