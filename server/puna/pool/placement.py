"""Decides where a model goes: measures it, plans its layers, and unloads others to make room."""

from dataclasses import dataclass, replace

from puna.errors import PunaError
from puna.gguf.drafts import without_heads
from puna.gguf.header import Header
from puna.messages.sizes import Gpu, Layout, MemoryNeeds, readable
from puna.messages.worker import DryLoad, EngineSetup, LoadModel, MeasureGpus
from puna.pool.estimate import RESERVE_BYTES, experts_in, generous_bound, with_weights
from puna.pool.forecast import Forecast, forecast_plan, is_worth_its_room
from puna.pool.loaded_models import LoadedModels, LoadRequest
from puna.pool.memory import Memory
from puna.pool.planner import PlacementOptions, Plan, plan_model
from puna.pool.processes import Process, Processes
from puna.util import machine

_RECURRENT_KEYS = (".ssm.", ".wkv.", ".kda.", ".shortconv.")
_MAX_ROLLBACK_STATES = 3  # A recurrent model keeps earlier states, to take wrong guesses back.


class NoRoomError(PunaError):
    pass


@dataclass(frozen=True, slots=True)
class PlacementResult:
    plan: Plan
    needs: MemoryNeeds | None = None  # It is None if the model was too small to need measuring.
    warnings: tuple[str, ...] = ()
    speculates: bool = False


class Placer:
    def __init__(self, models: LoadedModels, memory: Memory, processes: Processes) -> None:
        self._models = models
        self._memory = memory
        self._processes = processes

    async def place(
        self, request: LoadRequest, placement: PlacementOptions, process: Process, max_models: int
    ) -> PlacementResult:
        """Return once there is room. If none can be made, raise NoRoomError and evict nothing."""
        header, names = request.header, _gpu_names(process, placement)
        if not names and self.fits_easily(request, request.engine.cells):
            while len(self._models.alive) >= max_models:
                await self._models.vacate(self._models.alive, request.name)
            layout = Layout(ram_experts=experts_in(header))
            ram = sum(map(_weight_bytes, _headers(request)))
            return PlacementResult(Plan(layout, ram), speculates=request.engine.speculates)

        child, watch = process.child, self._processes.watch
        needs, speculates, dropped = await self._choose_needs(request, placement, process)
        while True:
            await self._models.settle()
            gpus = await watch(child, child.call(MeasureGpus(names)))
            ram, max_ram = self._memory.spare_ram(), self._memory.spare_ram(if_alone=True)
            plan = plan_model(needs, self._memory.usable(gpus), placement, ram)
            best = plan_model(needs, self._memory.usable(gpus, if_alone=True), placement, max_ram)
            if not best.fits_in(max_ram + machine.free_swap()):
                raise NoRoomError(_refusal(needs, best, max_ram))
            in_the_way = self._models.alive
            if plan.fits_in(ram) and not plan.layout.is_paged and len(in_the_way) < max_models:
                is_worse = (
                    plan.gpu_weights < best.gpu_weights or plan.is_overfull > best.is_overfull
                )
                in_the_way = [
                    each for each in in_the_way if is_worse and each.worker.footprint.gpus
                ]
            if not in_the_way:
                warnings = _shortfalls(needs, plan, self._memory.usable(gpus), placement)
                warnings += _ram_warnings(plan, ram) + dropped
                return PlacementResult(
                    plan, needs.with_batch_size(plan.batch_size), tuple(warnings), speculates
                )
            await self._models.vacate(in_the_way, request.name)

    def fits_easily(self, request: LoadRequest, cells: int) -> bool:
        """Whether RAM is so ample that the model need not be measured."""
        setup = replace(request.engine, cells=cells, speculates=request.has_draft)
        bound = sum(_bound(header, setup) for header in _headers(request))
        return bound + request.weights.projector_memory <= self._memory.spare_ram()

    async def forecast(self, request: LoadRequest, process: Process) -> Forecast:
        needs, _, dropped = await self._choose_needs(request, request.placement, process)
        forecast = await self._forecast(request, request.placement, process, needs)
        return replace(forecast, warnings=(*forecast.warnings, *dropped))

    async def _choose_needs(
        self, request: LoadRequest, placement: PlacementOptions, process: Process
    ) -> tuple[MemoryNeeds, bool, list[str]]:
        """Return the needs, whether they include drafts, and a warning if those had no room."""
        needs = await self._measure(request, placement, process)
        if not request.has_draft:
            return needs, request.engine.speculates, []
        drafting = await self._forecast(request, placement, process, needs)
        if all(drafting.strengths(placement.cells)):
            return needs, True, []
        plain_needs = await self._measure(request.without_drafts(), placement, process)
        plain = await self._forecast(request, placement, process, plain_needs)
        weights = sum(layer.all_weights for layer in needs.layers)
        if is_worth_its_room(drafting, plain, weights, placement.cells):
            return needs, True, []
        extra = readable(_total(needs, placement.cells) - _total(plain_needs, placement.cells))
        warning = f"This model runs without its draft, as there is no room for its {extra}."
        return plain_needs, False, [warning]

    async def _forecast(
        self,
        request: LoadRequest,
        placement: PlacementOptions,
        process: Process,
        needs: MemoryNeeds,
    ) -> Forecast:
        child, names = process.child, _gpu_names(process, placement)
        await self._models.settle()
        measured = await self._processes.watch(child, child.call(MeasureGpus(names)))
        gpus = self._memory.usable(measured, if_alone=True)
        ram = self._memory.spare_ram(if_alone=True)
        plan = plan_model(needs, gpus, placement, ram)
        can_move = request.engine.runner.has_slots
        forecast = forecast_plan(needs, plan, gpus, placement, ram, can_move=can_move)
        if not plan.fits_in(ram + machine.free_swap()):
            refusal = _refusal(needs, plan, ram)
            return replace(forecast, refusal=refusal, max_context=0, max_context_in_place=0)
        warnings = _shortfalls(needs, plan, gpus, placement) + _ram_warnings(plan, ram)
        return replace(forecast, warnings=tuple(warnings))

    async def _measure(
        self, request: LoadRequest, placement: PlacementOptions, process: Process
    ) -> MemoryNeeds:
        child, header = process.child, request.header
        if request.weights.draft or not request.has_draft:
            header = without_heads(header)
        load = LoadModel(request.name, request.weights, request.engine)
        dry_load = DryLoad(load, _gpu_names(process, placement), experts_in(header))
        return with_weights(await self._processes.watch(child, child.call(dry_load)), header)


def _headers(request: LoadRequest) -> list[Header]:
    draft = request.model.draft
    return [request.header, draft.header] if draft and request.has_draft else [request.header]


def _total(needs: MemoryNeeds, cells: int) -> int:
    cells, window = max(cells, needs.cells), needs.whole.window_cells
    return sum(
        each.all_weights + each.state + each.cache.at(cells, window) for each in needs.layers
    )


def _gpu_names(process: Process, placement: PlacementOptions) -> tuple[str, ...]:
    return tuple(gpu.name for gpu in process.devices.gpus if placement.layers != 0)


def _shortfalls(
    needs: MemoryNeeds, plan: Plan, gpus: list[Gpu], placement: PlacementOptions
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
    layout, layers = plan.layout, len(needs.layers)
    if not gpus or placement.layers is not None or placement.max_gpu_weights is not None:
        return warnings
    free = ", ".join(f"{readable(g.free)} on {g.name}" for g in gpus)
    advice = "A lower num_ctx or a smaller model would be faster."
    if layout.gpu_layers < layers:
        warnings.append(
            f"Only {layout.gpu_layers} of {layers} layers fit in GPU memory ({free}), "
            f"so the rest run on the CPU. {advice}"
        )
    elif layout.ram_experts:
        warnings.append(
            f"{readable(layout.ram_expert_bytes)} of experts do not fit in GPU memory "
            f"({free}), so they run on the CPU. {advice}"
        )
    return warnings


def _ram_warnings(plan: Plan, ram: int) -> list[str]:
    if not plan.fits_in(ram):
        return [
            f"This model needs {readable(plan.ram)} of RAM and {readable(ram)} "
            "is free, so it relies on swap, and may be very slow."
        ]
    if plan.layout.is_paged:
        return [
            f"This model's {readable(plan.layout.paged_bytes)} of experts do not fit in the "
            f"{readable(ram)} of free RAM beside the rest, so they are paged from its file, "
            "and the disk sets its speed."
        ]
    return []


def _weight_bytes(header: Header) -> int:
    return sum(tensor.size for tensor in header.tensors)


def _bound(header: Header, setup: EngineSetup) -> int:
    is_recurrent = any(part in key for key in header.metadata for part in _RECURRENT_KEYS)
    states = (setup.slots + 1) * (1 + _MAX_ROLLBACK_STATES * setup.speculates)
    return generous_bound(
        weights=_weight_bytes(header),
        blocks=header.integer(f"{header.architecture}.block_count", 0),
        width=header.integer(f"{header.architecture}.embedding_length", 0),
        cells=setup.cells,
        batch_size=setup.batch_size,
        recurrent_states=states if is_recurrent else 0,
        has_dense_attention=setup.flash_attention is False,
    )


def _refusal(needs: MemoryNeeds, plan: Plan, ram: int) -> str:
    """The message starts with Ollama's words, which some clients look for."""
    layers, workspace = needs.layers, needs.whole
    weights = needs.input_weights - needs.tied_weights + sum(each.all_weights for each in layers)
    cache = sum(each.state + each.cache.at(needs.cells, workspace.window_cells) for each in layers)
    compute = workspace.on_device(needs.cells) + needs.projector
    offloaded = f", of which GPUs can take {plan.layout.gpu_layers} layers" if plan.vram else ""
    return (
        f"model requires more system memory ({readable(plan.ram + RESERVE_BYTES)}) than is "
        f"available ({readable(ram)}). It has {readable(weights)} of weights, {readable(cache)} of "
        f"KV cache and {readable(compute)} of work space{offloaded}; "
        f"{readable(RESERVE_BYTES)} is kept free. Use a smaller model, quantisation or num_ctx, "
        "or free some memory"
    )
