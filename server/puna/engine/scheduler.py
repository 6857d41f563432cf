"""Decides what each step computes. Plain data in and out: no I/O, no clock, no llama.cpp.

There are no phases. A job is a list of tokens, and its slot holds those already computed. Reading
a prompt, generating, and catching up after being put aside are all "tokens not yet computed".
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice

from puna.engine.ledger import Edit, Ledger
from puna.engine.prefixes import Resume, Rewind, resume_points, reusable
from puna.types import Demand, SlotState

# The narrowest batch that gets the CPU's fast attention kernel. Prompts are read in chunks of this
# size while other jobs wait for their next token.
SHORT_CHUNK = 64
# A shared prefix shorter than this is cheaper to compute twice than to wait a step for.
WORTH_WAITING_FOR = 16


@dataclass(eq=False, slots=True)
class Job:
    id: int
    tokens: list[int]  # the prompt, then the reply so far
    chunk_limit: int
    prompt_length: int = field(init=False)
    cached: int = 0  # prompt tokens that it did not have to compute
    alone: bool = False  # must have the cache to itself

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length


@dataclass(frozen=True, slots=True)
class Run:
    """Consecutive tokens of one job, to be computed in one call."""

    job: Job
    slot: int
    position: int
    tokens: list[int]
    wants_logits: bool


@dataclass(frozen=True, slots=True)
class Plan:
    """Apply `edits`, then do whichever of the rest is there."""

    edits: list[Edit]
    batches: list[list[Run]] = field(default_factory=list)  # each of runs of one width
    demand: Demand | None = None  # grow the cache if that is possible, and set `capacity`
    starved: Job | None = None  # does not fit even alone, and has been removed


class Scheduler:
    def __init__(self, *, slots: int, capacity: int, batch_size: int, rewind: Rewind) -> None:
        self.capacity = capacity
        self.ledger = Ledger(slots)
        self.waiting: deque[Job] = deque()
        self.running: dict[Job, int] = {}  # each job's slot, oldest job first
        self._idle = list(range(slots))  # least recently used first
        self._prompt_lengths = [0] * slots  # of each slot's latest job
        self._batch_size = batch_size
        self._rewind = rewind
        self._asked_for: tuple[int, int] | None = None  # by the previous plan
        self._is_crowded = False  # a job was put aside: admit none until another has ended
        self._shortest_first = False

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, job: Job) -> None:
        self.waiting.append(job)

    def remove(self, job: Job, *, keep: bool = True) -> None:
        """End a job. What it computed stays for later prompts, unless `keep` is false."""
        if job not in self.running:
            self.waiting.remove(job)
            return
        slot = self._release(job)
        self._is_crowded = False
        if not keep:
            self.ledger.trim(slot, 0)

    def restart_one_by_one(self) -> None:
        """Forget the whole cache, and let the running jobs go on without company."""
        for job in reversed(list(self.running)):
            job.alone = True
            self._put_aside(job)
        self._is_crowded = False
        self._clear_idle()

    def schedule(self, oldest_position: Callable[[int], int]) -> Plan:
        """Plan a step. `oldest_position` gives the first position that a slot still has."""
        if self.waiting and self._idle and not self._is_crowded:
            self._admit([oldest_position(slot) for slot in range(len(self._prompt_lengths))])
        starved = None
        if self._cells_wanted() > self.capacity:
            demand = self._demand()
            if self._asked_for != (demand.essential, demand.wanted):
                self._asked_for = (demand.essential, demand.wanted)
                return Plan(self.ledger.take_edits(), demand=demand)
            starved = self._make_room()
        self._asked_for = None
        return Plan(self.ledger.take_edits(), self._batches(), starved=starved)

    def advance(self, run: Run) -> None:
        """Record that a run was computed. The caller appends the token it samples to the job."""
        self.ledger.extend(run.slot, run.tokens)

    def slot_states(self) -> list[SlotState]:
        held = self.ledger.tokens
        states = [SlotState(slot, "idle", len(tokens)) for slot, tokens in enumerate(held)]
        for job, slot in list(self.running.items()):
            states[slot] = SlotState(
                slot,
                "generating" if job.generated else "reading",
                len(held[slot]),
                job.prompt_length,
                job.cached,
                job.generated,
            )
        return states

    def _pending(self, job: Job) -> int:
        return len(job.tokens) - len(self.ledger.tokens[self.running[job]])

    def _admit(self, oldest: list[int]) -> None:
        # A job that waits for a prefix keeps its turn: no job behind it can use up its slot.
        for job in list(islice(self.waiting, len(self._idle))):
            if self.running and (job.alone or next(iter(self.running)).alone):
                return
            if job.alone:
                self._clear_idle()
            points = resume_points(job.tokens, self.ledger, self._rewind, oldest)
            if self._is_being_read(job.tokens, points[0].position + WORTH_WAITING_FOR):
                continue
            resume, slot = self._place(points)
            self.ledger.share(resume.source, slot, resume.position)
            oldest[slot] = oldest[resume.source] if resume.position else 0
            self._prompt_lengths[slot] = job.prompt_length
            self._idle.remove(slot)
            self.waiting.remove(job)
            self.running[job] = slot
            if not job.generated:
                job.cached = resume.position

    def _is_being_read(self, prompt: list[int], length: int) -> bool:
        """Whether a running job will soon have computed this much of the prompt."""
        return self._rewind.is_free and any(
            reusable(prompt, job.tokens) >= length for job in self.running
        )

    def _place(self, points: list[Resume]) -> tuple[Resume, int]:
        """Go on in the source itself if that loses an old reply at most; else share its cells."""
        for resume in points:
            old_prompt = self._prompt_lengths[resume.source]
            if resume.source in self._idle and resume.position >= old_prompt - 1:
                return resume, resume.source
        empty = (slot for slot in self._idle if not self.ledger.tokens[slot])
        return points[0], next(empty, self._idle[0])

    def _cells_wanted(self) -> int:
        # A whole prompt counts from its admission, so none is put aside half read.
        return self.ledger.used + sum(map(self._pending, self.running))

    def _demand(self) -> Demand:
        wanted = self._cells_wanted()
        idle_cells = self.ledger.used - self.ledger.cells_of(list(self.running.values()))
        return Demand(self.capacity, wanted - idle_cells, wanted)

    def _make_room(self) -> Job | None:
        """Drop idle sequences, then the newest jobs. Returns a job that cannot fit even alone."""
        while self._cells_wanted() > self.capacity:
            held = next((slot for slot in self._idle if self.ledger.tokens[slot]), None)
            newest = next(reversed(self.running))
            if held is not None:
                self.ledger.trim(held, 0)
            elif len(self.running) > 1:
                self._put_aside(newest)
                self._is_crowded = True
            else:
                self.remove(newest)
                return newest
        return None

    def _put_aside(self, job: Job) -> None:
        self._release(job)
        self.waiting.appendleft(job)

    def _release(self, job: Job) -> int:
        slot = self.running.pop(job)
        self._idle.append(slot)
        return slot

    def _clear_idle(self) -> None:
        for slot in self._idle:
            self.ledger.trim(slot, 0)

    def _batches(self) -> list[list[Run]]:
        """Next tokens first, then prompt chunks. A batch of mixed widths is many times slower."""
        widths = {job: 1 for job in self.running if self._pending(job) == 1}
        readers = [job for job in self.running if job not in widths]
        if readers:
            is_anyone_waiting = any(job.generated for job in widths)
            budget = min(SHORT_CHUNK, self._batch_size) if is_anyone_waiting else self._batch_size
            widths |= self._chunks(readers, budget)
        batches: dict[int, list[Run]] = {}
        for job, width in widths.items():
            slot = self.running[job]
            start = len(self.ledger.tokens[slot])
            end = start + width
            run = Run(job, slot, start, job.tokens[start:end], end == len(job.tokens))
            batches.setdefault(width, []).append(run)
        return list(batches.values())

    def _chunks(self, readers: list[Job], budget: int) -> dict[Job, int]:
        # Steps alternate between the oldest prompt and the shortest, so that a question does not
        # wait for a book to be read, and a stream of questions cannot starve the book.
        self._shortest_first = not self._shortest_first
        if self._shortest_first:
            readers = sorted(readers, key=self._pending)
        widths: dict[Job, int] = {}
        for job in readers:
            pending = self._pending(job)
            width = min(pending, job.chunk_limit, budget)
            if width < pending and widths:
                continue  # a sliver would cost a call of its own and finish nothing
            if 0 < pending - width < SHORT_CHUNK <= pending - SHORT_CHUNK:
                width = pending - SHORT_CHUNK  # so that the last chunk is a fast one too
            widths[job] = width
            budget -= width
        return widths
