"""Decides where a model goes: measures it, plans its layers, and unloads others to make room."""

from dataclasses import dataclass, replace

from puna.errors import PunaError
from puna.gguf.header import Header
from puna.messages.sizes import Gpu, MemoryNeeds, readable
from puna.messages.worker import DryLoad, EngineSetup, LoadModel, MeasureGpus
from puna.pool.estimate import (
    RESERVE_BYTES,
    LayerPlan,
    PlacementOptions,
    generous_bound,
    plan_layers,
    with_weights,
)
from puna.pool.loaded_models import LoadedModels, LoadRequest
from puna.pool.memory import Memory
from puna.pool.processes import Process, Processes
from puna.util import machine

_ALL_LAYERS = 2**16
_RECURRENT_KEYS = (".ssm.", ".wkv.", ".kda.", ".shortconv.")


class NoRoomError(PunaError):
    pass


@dataclass(frozen=True, slots=True)
class PlacementResult:
    plan: LayerPlan
    layers: int = 0  # This counts all the model's layers, or is 0 if it was not measured.
    warnings: tuple[str, ...] = ()


class Placer:
    def __init__(self, models: LoadedModels, memory: Memory, processes: Processes) -> None:
        self._models = models
        self._memory = memory
        self._processes = processes

    async def place(
        self, request: LoadRequest, placement: PlacementOptions, process: Process, max_models: int
    ) -> PlacementResult:
        """Return once there is room. If none can be made, raise NoRoomError and evict nothing."""
        header, setup = request.header, request.engine
        names = tuple(gpu.name for gpu in process.devices.gpus if placement.layers != 0)
        bound = _bound(header, setup) + request.weights.projector_memory
        if not names and bound <= self._memory.spare_ram():
            while len(self._models.alive) >= max_models:
                await self._models.vacate(self._models.alive, request.name)
            return PlacementResult(LayerPlan(ram=_weight_bytes(header)))

        child, watch = process.child, self._processes.watch
        whole = replace(setup, split=tuple((name, _ALL_LAYERS) for name in names[:1]))
        dry = await watch(
            child, child.call(DryLoad(LoadModel(request.name, request.weights, whole)))
        )
        needs = with_weights(dry, {tensor.name: tensor.size for tensor in header.tensors})
        while True:
            await self._models.settle()
            gpus = await watch(child, child.call(MeasureGpus(names)))
            plan = plan_layers(needs, self._memory.usable(gpus), placement)
            best = plan_layers(needs, self._memory.usable(gpus, if_alone=True), placement)
            max_ram = self._memory.spare_ram(if_alone=True)
            if not best.fits_in(max_ram + machine.free_swap()):
                raise NoRoomError(_refusal(needs, best, max_ram))
            in_the_way = self._models.alive
            has_ram = plan.fits_in(self._memory.spare_ram())
            if has_ram and len(in_the_way) < max_models:
                is_worse = plan.gpu_layers < best.gpu_layers or plan.is_overfull > best.is_overfull
                in_the_way = [
                    each for each in in_the_way if is_worse and each.worker.footprint.gpus
                ]
            if not in_the_way:
                warnings = self._shortfalls(needs, plan, gpus, placement)
                if not has_ram:
                    warnings.append(
                        f"This model needs {readable(plan.ram)} of RAM and {readable(max_ram)} "
                        "is free, so it relies on swap, and may be very slow."
                    )
                return PlacementResult(plan, len(needs.layers), tuple(warnings))
            await self._models.vacate(in_the_way, request.name)

    def _shortfalls(
        self, needs: MemoryNeeds, plan: LayerPlan, gpus: list[Gpu], placement: PlacementOptions
    ) -> list[str]:
        warnings = [
            f"The GPU {gpu.name} reports no memory, so it may have failed to start."
            for gpu in gpus
            if not gpu.total
        ]
        if gpus and (placement.main_gpu or 0) >= len(gpus):
            warnings.append(
                f"main_gpu {placement.main_gpu} was ignored: the GPUs are 0 to {len(gpus) - 1}."
            )
        is_automatic = placement.layers is None and placement.max_layers is None
        if gpus and is_automatic and plan.gpu_layers < len(needs.layers):
            free = ", ".join(f"{readable(g.free)} on {g.name}" for g in self._memory.usable(gpus))
            warnings.append(
                f"Only {plan.gpu_layers} of {len(needs.layers)} layers fit in GPU memory ({free}), "
                "so the rest run on the CPU. A lower num_ctx or a smaller model would be faster."
            )
        return warnings


def _weight_bytes(header: Header) -> int:
    return sum(tensor.size for tensor in header.tensors)


def _bound(header: Header, setup: EngineSetup) -> int:
    is_recurrent = any(part in key for key in header.metadata for part in _RECURRENT_KEYS)
    return generous_bound(
        weights=_weight_bytes(header),
        blocks=header.integer(f"{header.architecture}.block_count", 0),
        width=header.integer(f"{header.architecture}.embedding_length", 0),
        cells=setup.cells,
        batch_size=setup.batch_size,
        recurrent_states=setup.slots + 1 if is_recurrent else 0,
        has_dense_attention=setup.flash_attention is False,
    )


def _refusal(needs: MemoryNeeds, plan: LayerPlan, ram: int) -> str:
    """The message starts with Ollama's words, which some clients look for."""
    weights = needs.input_weights - needs.tied_weights + sum(layer.fixed for layer in needs.layers)
    cache = needs.cells * sum(layer.per_cell for layer in needs.layers)
    offloaded = f", of which GPUs can take {plan.gpu_layers} layers" if plan.split else ""
    return (
        f"model requires more system memory ({readable(plan.ram + RESERVE_BYTES)}) than is "
        f"available ({readable(ram)}). It has {readable(weights)} of weights, {readable(cache)} of "
        f"KV cache and {readable(needs.compute)} of work space{offloaded}; "
        f"{readable(RESERVE_BYTES)} is kept free. Use a smaller model, quantisation or num_ctx, "
        "or free some memory"
    )
