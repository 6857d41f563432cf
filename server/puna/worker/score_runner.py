"""The runner that scores a text, in contexts beside the engine's, on the same weights and loop."""

import hashlib
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial

from puna.errors import PunaError
from puna.llama.log import Buffer
from puna.llama.model import LlamaModel
from puna.llama.scorer import Scorer
from puna.llama.vocabulary import Vocabulary, windows_of_tokens
from puna.messages.generate import KvDemand
from puna.messages.score import (
    SCORING_CELLS,
    EndScoring,
    Interrupt,
    ScoreBatch,
    ScoringRequest,
    StartScoring,
    WriteTokens,
    Written,
)
from puna.messages.worker import EngineSetup, LoadModel
from puna.worker.runner import Host, Runner
from puna.worker.startup import open_context

_BATCH_SIZE = 512  # This matches llama-perplexity, whatever the engine's is.
_MIN_WIDTH = 64  # Below this, attention on a CPU uses another, slower kernel.
_LOGIT_BYTES = 4


@contextmanager
def _scratch_errors() -> Iterator[None]:
    """The disk may be full, and the files of a cancelled run are removed at once."""
    try:
        yield
    except OSError as error:
        raise PunaError(f"a scratch file in PUNA_HOME could not be used: {error}") from None


@_scratch_errors()
def write_tokens(vocabulary: Vocabulary, request: WriteTokens) -> Written:
    """Tokenise as llama-perplexity does: after a BOS, and with special tokens as plain text."""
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


class ScoreRunner(Runner):
    def __init__(self, host: Host, model: LlamaModel, load: LoadModel) -> None:
        self._host, self._model, self._setup = host, model, load.engine
        self._scorers: dict[int, Scorer] = {}
        self._cleanups: dict[int, ExitStack] = {}

    def take(self, request_id: int, request: object) -> bool:
        if not isinstance(request, ScoringRequest):
            return False
        host, scorer = self._host, self._scorers.get(request.key)
        match request:
            case StartScoring():
                host.answer_on_loop(request_id, partial(self._start, request))
            case ScoreBatch() if scorer:
                scorer.interruption.clear()
                host.answer_on_loop(request_id, _scratch_errors()(scorer.step))
            case Interrupt() if scorer:
                scorer.interruption.set()
            case EndScoring():
                if scorer:
                    scorer.interruption.set()
                host.on_loop(self._end, request.key)
        return True

    def buffers(self) -> list[Buffer]:
        buffers = []
        for context in (scorer.context for scorer in self._scorers.values()):
            logits = Buffer("CPU", "output", self._logit_bytes(context.max_outputs))
            buffers += [*context.buffers, logits]
        return buffers

    def _start(self, request: StartScoring) -> None:
        with ExitStack() as stack:
            stack.callback(self._host.report_footprint)  # This ends the pool's grant.
            setup = self._affordable_setup(request.task.length)
            stack.enter_context(self._model.adapters.holding(request.adapters))
            context = stack.enter_context(closing(open_context(self._model, setup)[0]))
            context.use_adapters(request.adapters)
            threads = min(request.threads or setup.threads, setup.threads)
            scorer = stack.enter_context(closing(Scorer(context, request.task, threads)))
            self._scorers[request.key], self._cleanups[request.key] = scorer, stack.pop_all()
        self._host.report_footprint()

    def _end(self, key: int) -> None:
        if self._scorers.pop(key, None):
            self._cleanups.pop(key).close()

    def _affordable_setup(self, length: int) -> EngineSetup:
        """Score several chunks at once or, where memory is short, one in narrow batches."""
        usual = min(max(1, SCORING_CELLS // length), _BATCH_SIZE // _MIN_WIDTH)
        for slots, width in ((usual, _BATCH_SIZE // usual), (1, _MIN_WIDTH)):
            size = slots * min(width, length)
            setup = replace(
                self._setup, slots=slots, cells=slots * length, batch_size=size, outputs=size
            )
            if self._is_granted(setup):
                return setup
        raise PunaError(
            f"there is no memory to score {length} tokens at a time beside the model; "
            "use a shorter context, or free some memory"
        )

    def _is_granted(self, setup: EngineSetup) -> bool:
        """The pool deals in cells of the main KV cache, so ask for as many as take this memory."""
        own = self._host.footprint()
        growths = [own.ram_growth, *(share.growth for share in own.gpus)]
        window_cells = self._model.window * (setup.slots + 1) + setup.batch_size
        size = sum(growth.at(setup.cells, window_cells) for growth in growths)
        size += 2 * self._logit_bytes(setup.outputs)  # llama.cpp holds them twice.
        per_cell = sum(growth.per_cell for growth in growths)
        cells = own.cells + (size // per_cell if per_cell else setup.cells)
        return self._host.ask_for_cells(KvDemand(own.cells, cells, cells)).cells >= cells

    def _logit_bytes(self, outputs: int) -> int:
        size: int = self._model.vocabulary.size
        return outputs * size * _LOGIT_BYTES
