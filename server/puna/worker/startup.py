"""How a worker starts: the requests before its load, and the model, context and cache it opens."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from puna.engine.prefix_cache.tiers import DiskTier, Snapshots, report
from puna.errors import BadRequestError, PunaError
from puna.gguf.splits import parts_of
from puna.ipc.channel import Parent
from puna.llama.backends import start_gpu_backend
from puna.llama.context import Context
from puna.llama.devices import kernels_version, list_gpus, load_cpu_backend, measure_gpu
from puna.llama.log import start_backend
from puna.llama.model import LlamaModel
from puna.messages.sizes import Gpu, MemoryNeeds
from puna.messages.worker import (
    CacheSetup,
    Devices,
    DryLoad,
    EngineSetup,
    ListDevices,
    Load,
    MeasureGpus,
    Ping,
    Weights,
)
from puna.snapshots.blocks import digest
from puna.util.bundle import library_folder


def wait_for_load(
    parent: Parent,
    requests: Iterator[tuple[int, object]],
    dry_load: Callable[[DryLoad], MemoryNeeds],
) -> tuple[int, Load]:
    """Answer what the pool asks in order to place a model, until it sends the `Load`."""
    while True:
        request_id, request = next(requests)
        match request:
            case Load():
                return request_id, request
            case Ping():
                parent.answer(request_id, lambda: None)
            case ListDevices():
                parent.answer(request_id, partial(_list_devices, request))
            case MeasureGpus():
                parent.answer(request_id, partial(measure_gpus, request))
            case DryLoad():
                parent.answer(request_id, partial(dry_load, request))


def measure_gpus(request: MeasureGpus) -> list[Gpu]:
    return [measure_gpu(name) for name in request.names]


def open_model(weights: Weights, setup: EngineSetup | None, *, is_dry: bool = False) -> LlamaModel:
    """Without a `setup`, only the vocabulary is read."""
    open_weights = partial(
        LlamaModel,
        weights.path,
        vocabulary_only=setup is None,
        overrides=dict(weights.overrides),
        layout=setup.layout if setup else None,
        use_mmap=setup.use_mmap if setup else None,
        is_dry=is_dry,
        is_movable=bool(setup and setup.runner.has_slots and setup.layout.split and not is_dry),
        parts=parts_of(weights.path),
    )
    is_speculating = setup and setup.speculates and setup.runner.has_slots
    if is_speculating and weights.has_heads and not weights.draft:
        with suppress(PunaError):  # Damaged heads cost only the drafts, and the runner says so.
            return open_weights(with_heads=True)
    return open_weights()


def open_context(
    model: LlamaModel, setup: EngineSetup, kept_states: int = 0
) -> tuple[Context, tuple[str, ...]]:
    """Return the context, with a warning if its KV cache is not of the type that was asked for."""
    if not model.can_generate:
        raise BadRequestError("encoder and diffusion models cannot generate text in Puna")
    of_type = partial(
        Context,
        model,
        cells=setup.cells,
        slots=setup.slots,
        batch_size=setup.batch_size,
        threads=setup.threads,
        flash_attention=setup.flash_attention,
        outputs=setup.outputs,
        kept_states=kept_states,
    )
    if setup.cache_type == "f16":
        return of_type(), ()
    reason = "it needs flash attention, which OLLAMA_FLASH_ATTENTION turns off"
    if setup.flash_attention is not False:
        try:
            return of_type(cache_type=setup.cache_type), ()
        except PunaError as error:  # Usually the type's block does not divide the head size.
            reason = str(error)
    warning = f"The KV cache is f16, not {setup.cache_type} (OLLAMA_KV_CACHE_TYPE): {reason}."
    return of_type(), (warning,)


def open_snapshots(context: Context, weights: Weights, setup: CacheSetup) -> Snapshots:
    # llama.cpp would load a snapshot of any model of the same shape, so the key tells them apart.
    vision = (weights.projector.identity,) if weights.projector else ()
    key = digest(ascii((weights.identity, weights.overrides, context.describe(), *vision)).encode())
    if not context.model.can_be_saved:
        report("this architecture's KV cache cannot be saved, so prompts last only in their slots")
        return Snapshots(key, 0, None, setup.expiry)
    disk = (
        DiskTier(setup.home, weights.identity, key, setup.disk_bytes) if setup.disk_bytes else None
    )
    return Snapshots(key, setup.ram_bytes, disk, setup.expiry)


def _list_devices(request: ListDevices) -> Devices:
    fault = start_backend(verbose=request.verbose)
    passed = start_gpu_backend(library_folder(), wanted=request.library, vulkan=request.vulkan)
    return Devices(
        tuple(list_gpus()),
        fault or "; ".join(passed.faults),
        tuple(passed.unused),
        load_cpu_backend().variant,
        kernels_version(),
    )
