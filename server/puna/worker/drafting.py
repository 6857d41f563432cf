"""Opens and measures what a model speculates with: a draft model, or MTP heads."""

from contextlib import closing

from puna.errors import PunaError
from puna.gguf.splits import parts_of
from puna.llama.context import Context
from puna.llama.draft_context import DraftContext
from puna.llama.footprint import dry_needs
from puna.llama.model import LlamaModel
from puna.messages.sizes import LayerSize, Layout
from puna.messages.worker import LoadModel
from puna.worker.startup import open_context

_ALL_LAYERS = 2**16
# A recurrent model keeps this many earlier states of each slot, to take wrong guesses back.
_KEPT_STATES = 3


def kept_states(model: LlamaModel, load: LoadModel) -> int:
    """Lookups alone are not worth the memory. They copy the state in the steps that need it."""
    return _KEPT_STATES if _has_proposer(model, load) else 0


def open_draft(main: Context, load: LoadModel, *, is_dry: bool = False) -> DraftContext | None:
    """It goes on the device of the main model's output layer."""
    if not _has_proposer(main.model, load):
        return None
    if not (file := load.weights.draft):
        return DraftContext(main.model, main, is_heads=True)
    model = LlamaModel(
        file.path,
        layout=Layout(tuple((name, _ALL_LAYERS) for name in main.model.gpus[-1:])),
        use_mmap=load.engine.use_mmap,
        is_dry=is_dry,
        parts=parts_of(file.path),
        with_heads=file.is_heads,
    )
    try:
        return DraftContext(model, main, is_heads=file.is_heads)
    except PunaError:
        model.close()
        raise


def dry_draft(model: LlamaModel, load: LoadModel) -> LayerSize:
    """What the draft adds to the output layer of a dry model. One that fails takes nothing."""
    if not _has_proposer(model, load):
        return LayerSize(0)
    with closing(open_context(model, load.engine)[0]) as main:
        try:
            draft = open_draft(main, load, is_dry=True)
        except PunaError:
            return LayerSize(0)
        assert draft
        with closing(draft):
            needs = dry_needs(draft)
            cache = sum(
                each.cache.at(needs.cells, needs.cells) + each.state for each in needs.layers
            )
            buffers = needs.whole.device + (0 if draft.shares_cache else cache)
            return LayerSize(draft.model.size if draft.owns_model else 0, state=buffers)


def _has_proposer(model: LlamaModel, load: LoadModel) -> bool:
    setup, weights = load.engine, load.weights
    has_own = weights.has_heads and model.can_run_heads
    return setup.speculates and setup.runner.has_slots and bool(weights.draft or has_own)
