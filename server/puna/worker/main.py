"""The process that holds one model. It may be started long before it is told which.

The main thread loads the model, and then runs the loop that steps the runners. A second thread
reads requests and offers each to the runners, so that no request waits for a step to be read.
"""

import gc
import os
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NoReturn

from puna.errors import PunaError
from puna.ipc.channel import Cancel, Parent, as_puna_error, print_traceback
from puna.llama.base_context import has_beaten
from puna.llama.model import LlamaModel
from puna.messages.base import RunnerSetup
from puna.messages.embed import EmbeddingSetup
from puna.messages.generate import GenerateSetup
from puna.messages.sizes import MemoryNeeds
from puna.messages.worker import (
    ClearCache,
    CountCells,
    DryLoad,
    KvGrant,
    LimitSnapshots,
    ListSlots,
    Load,
    Loaded,
    LoadModel,
    MeasureGpus,
    Ping,
    Retire,
)
from puna.worker.dry_load import measure
from puna.worker.embed_runner import EmbedRunner
from puna.worker.generate_runner import GenerateRunner
from puna.worker.runner import Host, MainRunner, Runner
from puna.worker.score_runner import ScoreRunner
from puna.worker.startup import measure_gpus, open_model, wait_for_load
from puna.worker.vocabulary_runner import VocabularyRunner

MakeRunner = Callable[[Host, LlamaModel, LoadModel], Runner]

# For each kind of load: its main runner, and the runners that work beside it on the same weights.
# Every worker also has a `VocabularyRunner`.
RUNNERS: dict[type[RunnerSetup], tuple[type[MainRunner], list[MakeRunner]]] = {
    GenerateSetup: (GenerateRunner, [ScoreRunner]),
    EmbeddingSetup: (EmbedRunner, []),
}


class Worker:
    def __init__(self, parent: Parent) -> None:
        requests = parent.requests()
        load_id, self._load = wait_for_load(parent, requests, _dry_load)
        self._parent, self._host = parent, Host(parent, load_id)
        # Reading starts before the load, so that the process ends with the front even during one.
        threading.Thread(target=self._read, args=(requests,), daemon=True).start()

    def run(self) -> None:
        try:
            loaded = self._open(self._load)
        except PunaError as error:
            self._parent.send([(self._host.load_id, error, True)])
            threading.Event().wait()  # The front ends this process once it has read the error.
            return
        gc.freeze()  # A full collection would otherwise walk every import between two tokens.
        self._parent.send([(self._host.load_id, loaded, False)])
        self._loop()

    def _open(self, load: Load) -> Loaded:
        host = self._host
        runners: list[Runner] = []
        if isinstance(load, LoadModel):
            model = open_model(load.weights, load.engine)
            make_main, others = RUNNERS[type(load.engine.runner)]
            main_runner = make_main(host, model, load)
            runners = [main_runner, *(make(host, model, load) for make in others)]
            host.footprint = main_runner.footprint
        else:
            model = open_model(load.weights, None)
        vocabulary = model.vocabulary
        host.runners = [*runners, VocabularyRunner(self._parent, model)]
        added_bos = vocabulary.bos if vocabulary.adds_bos else None
        warnings = tuple(warning for runner in runners for warning in runner.warnings)
        needs_checkpoints = bool(runners) and model.needs_checkpoints
        return Loaded(vocabulary.special, added_bos, host.footprint(), warnings, needs_checkpoints)

    def _loop(self) -> NoReturn:
        tasks, runners = self._host.tasks, self._host.runners
        delay: float | None = None
        while True:
            if delay != 0:
                with suppress(queue.Empty):
                    tasks.get(timeout=delay)()
            while not tasks.empty():
                tasks.get()()
            delays = [due for runner in runners if (due := runner.step()) is not None]
            delay = min(delays, default=None)

    def _read(self, requests: Iterator[tuple[int, object]]) -> None:
        host = self._host
        for request_id, request in requests:
            match request:
                case Ping() if has_beaten() or not host.runners:
                    self._parent.send([(request_id, None, True)])
                case Ping():
                    host.answer_on_loop(request_id, lambda: None)
                case KvGrant():
                    host.grants.put(request)
                case MeasureGpus():  # The loop may be waiting for a grant that depends on this.
                    self._parent.answer(request_id, partial(measure_gpus, request))
                case _ if host.runners:
                    self._dispatch(request_id, request)
                case _:  # The model is still loading.
                    host.on_loop(self._dispatch, request_id, request)

    def _dispatch(self, request_id: int, request: object) -> None:
        try:
            if not any(runner.take(request_id, request) for runner in self._host.runners):
                self._answer_by_default(request_id, request)
        except Exception as error:
            self._parent.send([(request_id, as_puna_error(error), True)])

    def _answer_by_default(self, request_id: int, request: object) -> None:
        """Answer what the front asks of any worker, for runners that have no slots or cache."""
        match request:
            case ListSlots():
                self._parent.send([(request_id, [], True)])
            case CountCells():
                self._parent.send([(request_id, 0, True)])
            case ClearCache():
                self._parent.send([(request_id, None, True)])
            case Retire():
                os._exit(0)
            case Cancel() | LimitSnapshots():
                pass
            case _:
                raise PunaError(f"this worker has no runner for {type(request).__name__}")


def _dry_load(request: DryLoad) -> MemoryNeeds:
    main_runner, _ = RUNNERS[type(request.load.engine.runner)]
    return measure(request, main_runner.dry_run)


def main() -> None:
    try:
        Worker(Parent()).run()
    except Exception as error:
        print_traceback(error)
        os._exit(1)  # Other threads would delay an ordinary exit, and requests are waiting.


if __name__ == "__main__":
    main()
