"""A worker's side of scoring: contexts beside the engine's, on the same weights and thread."""

import hashlib
from array import array
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from puna.errors import PunaError
from puna.ipc.channel import Parent
from puna.llama.context import Context
from puna.llama.footprint import footprint
from puna.llama.log import Buffer
from puna.llama.scorer import Scorer
from puna.llama.vocabulary import Vocabulary, windows_of_tokens
from puna.messages.generate import KvDemand
from puna.messages.score import (
    SCORING_CELLS,
    EndScoring,
    Interrupt,
    ScoreBatch,
    ScoringRequest,
    ScoringTask,
    StartScoring,
    WriteTokens,
    Written,
)
from puna.messages.worker import EngineSetup
from puna.worker.startup import open_context

_BATCH_SIZE = 512  # llama-perplexity's, whatever the engine has
_NARROWEST = 64  # below this, the CPU's attention is another, slower kernel
_LOGIT_BYTES = 4


@contextmanager
def _scratch_faults() -> Iterator[None]:
    """The disk may be full, and a run that is cancelled takes its files with it."""
    try:
        yield
    except OSError as error:
        raise PunaError(f"a scratch file in PUNA_HOME could not be used: {error}") from None


@_scratch_faults()
def write_tokens(vocabulary: Vocabulary, request: WriteTokens) -> Written:
    """As llama-perplexity reads a text: after a BOS, with special tokens as plain text."""
    tokenize = partial(vocabulary.tokenize, add_special=False, parse_special=False)
    pending = [vocabulary.bos] if vocabulary.adds_bos else []
    count, digest = 0, hashlib.sha256()
    with request.path.open("wb") as file:
        for window in windows_of_tokens(request.text, tokenize):
            tokens = array("i", (pending + window)[: request.most and request.most - count])
            file.write(tokens)
            digest.update(tokens)
            count, pending = count + len(tokens), []
            if count == request.most:
                break
    return Written(count, digest.hexdigest())


@dataclass(frozen=True, slots=True)
class Host:
    """What scoring needs of the worker that it runs in."""

    parent: Parent
    setup: EngineSetup
    context: Context  # the engine's
    on_the_loop: Callable[[Callable[[], None]], None]
    grant: Callable[[KvDemand], int]
    report_footprint: Callable[[], None]


class ScoreRunner:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._scorers: dict[int, Scorer] = {}
        self._endings: dict[int, ExitStack] = {}

    def dispatch(self, request_id: int, request: ScoringRequest) -> None:
        """On the thread that reads requests, so that it can stop a batch."""
        host, scorer = self._host, self._scorers.get(request.key)
        answer = partial(host.parent.answer, request_id)
        match request:
            case StartScoring():
                host.on_the_loop(partial(answer, partial(self._start, request)))
            case ScoreBatch() if scorer:
                scorer.interruption.clear()
                host.on_the_loop(partial(answer, _scratch_faults()(scorer.step)))
            case Interrupt() if scorer:
                scorer.interruption.set()
            case EndScoring():
                if scorer:
                    scorer.interruption.set()
                host.on_the_loop(partial(self._end, request.key))

    @property
    def buffers(self) -> list[Buffer]:
        buffers = []
        for context in (scorer.context for scorer in self._scorers.values()):
            logits = Buffer("CPU", "output", self._logit_bytes(context.most_outputs))
            buffers += [*context.buffers, logits]
        return buffers

    def _start(self, request: StartScoring) -> None:
        model = self._host.context.model
        with ExitStack() as stack:
            stack.callback(self._host.report_footprint)  # which ends the pool's grant
            setup = self._affordable_setup(request.assignment)
            stack.enter_context(model.adapters.holding(request.adapters))
            context = stack.enter_context(closing(open_context(model, setup)[0]))
            context.use_adapters(request.adapters)
            threads = min(request.threads or setup.threads, setup.threads)
            scorer = stack.enter_context(closing(Scorer(context, request.assignment, threads)))
            self._scorers[request.key], self._endings[request.key] = scorer, stack.pop_all()
        self._host.report_footprint()

    def _end(self, key: int) -> None:
        if self._scorers.pop(key, None):
            self._endings.pop(key).close()

    def _affordable_setup(self, assignment: ScoringTask) -> EngineSetup:
        """The usual one, or where memory is short, one chunk at a time in narrow batches."""
        length = assignment.length
        usual = min(max(1, SCORING_CELLS // length), _BATCH_SIZE // _NARROWEST)
        for slots, width in ((usual, _BATCH_SIZE // usual), (1, _NARROWEST)):
            size = slots * min(width, length)
            setup = replace(
                self._host.setup, slots=slots, cells=slots * length, batch_size=size, outputs=size
            )
            if self._is_granted(setup):
                return setup
        raise PunaError(
            f"there is no memory to score {length} tokens at a time beside the model; "
            "use a shorter context, or free some memory"
        )

    def _is_granted(self, setup: EngineSetup) -> bool:
        """The pool deals in KV cells, so the logits are asked for as the cells of their size."""
        own = footprint(self._host.context)
        per_cell = own.ram_growth_per_cell + sum(share.growth_per_cell for share in own.gpus)
        logits = 2 * self._logit_bytes(setup.outputs)  # as computed, and as given out
        cells = own.cells + setup.cells + (logits // per_cell if per_cell else 0)
        return self._host.grant(KvDemand(own.cells, cells, cells)) >= cells

    def _logit_bytes(self, outputs: int) -> int:
        size: int = self._host.context.model.vocabulary.size
        return outputs * size * _LOGIT_BYTES
