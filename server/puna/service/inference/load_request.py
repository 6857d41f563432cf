"""Turns a request's options into what it asks of the pool: a model, or only its vocabulary."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from puna.catalog.catalog import Catalog
from puna.catalog.model import Model
from puna.config import Settings
from puna.errors import BadRequestError
from puna.messages.worker import EngineSetup
from puna.options import Options
from puna.pool.estimate import INITIAL_CELLS
from puna.pool.loaded_models import LoadedModel, LoadRequest, VocabularyRequest
from puna.pool.memory import cache_setup
from puna.pool.planner import PlacementOptions
from puna.pool.pool import Pool
from puna.pool.worker_client import WorkerClient
from puna.service.inference.rope_scaling import (
    cells_for_long_rope,
    ineffective_rope_options,
    longest_context,
    with_rope_options,
)
from puna.util import machine

_MIN_BATCH_SIZE = 512
_MAX_BATCH_SIZE = 8192
_DEFAULT_CONTEXT = 4096  # This serves a model whose file does not state its trained length.

Result = TypeVar("Result")


class LoadPlanner:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._threads = machine.usable_cores()
        self._cache = cache_setup(settings)

    def load_request(self, model: Model, options: Options, keep_alive: float | None) -> LoadRequest:
        settings, model = self._settings, with_rope_options(model, options)
        asked, longest = self._asked_length(options), longest_context(model.header, options)
        cells = min(filter(None, (INITIAL_CELLS, longest, asked)))
        setup = EngineSetup(
            slots=settings.slots,
            cells=max(cells, cells_for_long_rope(model.header)),
            batch_size=min(max(options.num_batch, _MIN_BATCH_SIZE), _MAX_BATCH_SIZE),
            threads=self._threads,
            flash_attention=settings.flash_attention,
            cache_type=settings.kv_cache_type,
            use_mmap=options.use_mmap,
            cache=self._cache,
        )
        placement = PlacementOptions(
            layers=options.num_gpu if options.num_gpu >= 0 else None,
            main_gpu=options.main_gpu if "main_gpu" in options.model_fields_set else None,
            spread=settings.spread,
            may_page=options.use_mmap is not False,
            cells=min(asked or 0, longest or _DEFAULT_CONTEXT),
        )
        return LoadRequest(
            model.name, model, model.weights, setup, keep_alive, model.header, placement
        )

    def context_length(
        self, model: Model, options: Options, loaded_model: LoadedModel
    ) -> tuple[int, list[str]]:
        """Return the request's effective num_ctx, with any warnings about it."""
        asked, longest = self._asked_length(options), longest_context(model.header, options)
        warnings = ineffective_rope_options(model.header, options)
        if not asked:
            return min(longest or _DEFAULT_CONTEXT, loaded_model.max_affordable_context), warnings
        if longest and asked > longest:
            clamped = f"num_ctx {asked} is more than {ceiling_of(model, longest)}"
            return longest, [*warnings, f"{clamped}, so it was clamped to {longest}."]
        return min(asked, 2**31 - 1), warnings

    def ceiling(self, model: Model, options: Options) -> int:
        """Return the context that these options would give if memory set no limit."""
        asked, longest = self._asked_length(options), longest_context(model.header, options)
        return min(asked or longest or _DEFAULT_CONTEXT, longest or 2**31 - 1)

    def _asked_length(self, options: Options) -> int | None:
        return options.num_ctx if options.num_ctx > 0 else self._settings.context_length


def ceiling_of(model: Model, longest: int) -> str:
    """Describe a model's maximum context, for a warning or an error."""
    if longest == model.header.context_length:
        return f"the {longest} tokens that this model was trained for"
    return f"the {longest} tokens that this model has with its RoPE options"


async def named_or_only_model(name: str, catalog: Catalog, pool: Pool) -> Model:
    if name:
        return await catalog.get(name)
    loaded_models = pool.loaded_models
    if len(loaded_models) != 1:
        raise BadRequestError(f"model is required, as {len(loaded_models)} models are loaded")
    return loaded_models[0].model


async def with_vocabulary(
    model: Model, pool: Pool, work: Callable[[WorkerClient], Awaitable[Result]]
) -> Result:
    """Run `work` on a worker that can tokenise for this model. No weights are loaded for it."""
    load_request = VocabularyRequest(model.name, model, model.weights)
    lease, result = await pool.lease(load_request, lambda lease: work(lease.worker))
    lease.release()
    return result
