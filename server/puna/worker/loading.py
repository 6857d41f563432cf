"""What a model's worker opens when it starts."""

from puna.engine.cache.disk import Disk, report
from puna.engine.cache.snapshots import Snapshots
from puna.errors import BadRequestError
from puna.llama.context import Context
from puna.llama.log import start_backend
from puna.llama.model import Model
from puna.snapshots.blocks import digest
from puna.worker.messages import CacheSetup, EngineSetup, Footprint, Load, Placement, Weights


def open_model(load: Load) -> Model:
    start_backend(verbose=load.verbose)
    placement = load.engine.placement if load.engine else Placement()
    return Model(
        load.weights.path,
        vocabulary_only=load.engine is None,
        overrides=dict(load.weights.overrides),
        gpu_layers=placement.gpu_layers,
        main_gpu=placement.main_gpu,
        use_mmap=placement.use_mmap,
    )


def open_context(model: Model, setup: EngineSetup) -> Context:
    if not model.can_generate:
        raise BadRequestError("encoder and diffusion models cannot generate text in Puna")
    return Context(
        model,
        cells=setup.cells,
        slots=setup.slots,
        batch_size=setup.batch_size,
        threads=setup.threads,
        flash_attention=setup.flash_attention,
    )


def open_snapshots(context: Context, weights: Weights, setup: CacheSetup) -> Snapshots:
    # llama.cpp would load a snapshot of any model of the same shape, so the key tells them apart.
    key = digest(ascii((weights.identity, weights.overrides, context.describe())).encode())
    if not context.model.can_be_saved:
        report("this architecture's KV cache cannot be saved, so prompts last only in their slots")
        return Snapshots(key, 0, None)
    disk = Disk(setup.home, weights.identity, key, setup.disk_bytes) if setup.disk_bytes else None
    return Snapshots(key, setup.ram_bytes, disk)


def measure(context: Context) -> Footprint:
    model = context.model
    copied = sum(buffer.size for buffer in model.buffers if "Mapped" not in buffer.device)
    buffers = model.buffers + context.buffers
    total = model.size + sum(buffer.size for buffer in context.buffers)
    return Footprint(
        cells=context.capacity,
        bytes_per_cell=context.bytes_per_cell,
        total_bytes=total,
        gpu_bytes=min(total, sum(buffer.size for buffer in buffers if buffer.is_on_gpu)),
        mapped_bytes=max(0, model.size - copied),
    )
