"""The interface between a worker and its runners, each of which does one kind of job.

A new kind of job needs its messages, a runner, and a line in `main.RUNNERS`.
"""

import queue
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

from puna.ipc.channel import Parent
from puna.llama.log import Buffer
from puna.llama.model import LlamaModel
from puna.messages.generate import KvDemand, TokenCounts
from puna.messages.sizes import Footprint, MemoryNeeds
from puna.messages.worker import KvGrant, LoadModel


class Runner(ABC):
    warnings: Sequence[str] = ()  # These go out with every reply of this worker.

    @abstractmethod
    def take(self, request_id: int, request: object) -> bool:
        """Accept a request, or return False if it is not for this runner.

        This runs on the thread that reads requests, so slow work goes to `Host.on_loop`.
        """

    def step(self) -> float | None:
        """Do a little work on the loop. Return the seconds until more is due, or None if idle."""
        return None

    def buffers(self) -> list[Buffer]:
        """The memory that this runner holds besides the model and the main context."""
        return []


class MainRunner(Runner):
    """The runner that a model is loaded for. It owns the main context, which the pool plans by."""

    @abstractmethod
    def __init__(self, host: "Host", model: LlamaModel, load: LoadModel) -> None: ...

    @staticmethod
    @abstractmethod
    def dry_run(model: LlamaModel, load: LoadModel) -> MemoryNeeds:
        """Measure what a real load would take, on a model that was opened without its weights."""

    @abstractmethod
    def footprint(self) -> Footprint: ...


class Host:
    """What the runners of one worker share: the pipe, the loop, and the pool's grants of memory."""

    def __init__(self, parent: Parent, load_id: int) -> None:
        self.parent = parent
        self.load_id = load_id
        self.runners: list[Runner] = []
        self.footprint: Callable[[], Footprint] = Footprint
        self.tasks: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self.grants: queue.SimpleQueue[KvGrant] = queue.SimpleQueue()

    def on_loop(self, task: Callable[..., object], *arguments: object) -> None:
        """Run a task between two steps, on the one thread that may use a llama.cpp context."""
        self.tasks.put(partial(task, *arguments))

    def answer_on_loop(self, request_id: int, work: Callable[[], object]) -> None:
        self.on_loop(self.parent.answer, request_id, work)

    def ask_for_cells(self, demand: KvDemand) -> KvGrant:
        """Wait for the pool's grant, which it holds for this worker until the next footprint."""
        self.report(demand)
        return self.grants.get()

    def report_footprint(self) -> None:
        self.report(self.footprint())

    def report(self, event: KvDemand | Footprint | TokenCounts) -> None:
        """Tell the pool something, as an answer to the `Load`, which stays open."""
        self.parent.send([(self.load_id, event, False)])
