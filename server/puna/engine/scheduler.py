"""Decides what each step computes. It is pure: it uses no I/O, no clock and no llama.cpp.

The scheduler has no prefill or decode phase. A job is a list of tokens, and its slot holds those
that have been computed. Prefill, decode and catching up after a preemption all compute the rest.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice

from puna.engine.batching import Batcher, Run
from puna.engine.job import Job
from puna.engine.kv_slots import (
    Edit,
    KvSlots,
    Resume,
    Rewind,
    SlotContents,
    Spill,
    Trim,
    resume_points,
    reusable,
)
from puna.messages.generate import KvDemand, SlotState

# A shared prefix shorter than this is cheaper to compute twice than to wait a step for.
WORTH_WAITING_FOR = 16


@dataclass(frozen=True, slots=True)
class StepPlan:
    """The engine applies `edits` to the KV cache first, and then acts on the other fields."""

    edits: list[Edit]
    batches: list[list[Run]] = field(default_factory=list)  # All runs of a batch have one width.
    demand: KvDemand | None = None  # The engine grows the cache if it can, and sets `capacity`.
    unschedulable: Job | None = None  # This job does not fit even alone, and has been removed.


class Scheduler:
    def __init__(
        self, *, slots: int, capacity: int, batcher: Batcher, rewind: Rewind, can_spill: bool = True
    ) -> None:
        """`can_spill` says that a sequence which leaves its slot is kept as a snapshot."""
        self.capacity = capacity
        self.kv_slots = KvSlots(slots)
        self.waiting: deque[Job] = deque()
        self.running: dict[Job, int] = {}  # This maps each job to its slot, oldest job first.
        self._idle = list(range(slots))  # The least recently used comes first.
        self._latest: list[Job | None] = [None] * slots  # Each slot holds a prefix of its job.
        self._batcher = batcher
        self._rewind = rewind
        self._asked_for: tuple[int, int] | None = None  # The previous plan made this demand.
        self._can_spill = can_spill
        self._rewound: set[int] = set()  # The latest admission went back in these slots' sequences.
        # These jobs would only be preempted again, so admission stops until a running job ends.
        self._crowded_out: set[Job] = set()
        self.reserved = 0  # This many idle slots are kept for replies that await a context shift.

    @property
    def has_work(self) -> bool:
        return bool(self.running or (self.waiting and self._free_slots))

    def add(self, job: Job) -> None:
        """A reply that is under way goes before the jobs that have not started."""
        if job.generated:
            self.waiting.appendleft(job)
        else:
            self.waiting.append(job)

    def remove(self, job: Job, *, keep: bool = True) -> None:
        """End a job. What it computed stays for later prompts, unless `keep` is false."""
        if job not in self.running:
            self.waiting.remove(job)
            self._crowded_out.discard(job)
            return
        slot = self._release(job)
        self._crowded_out.clear()
        if not keep:
            self.kv_slots.trim(slot, 0)

    def restart_one_by_one(self) -> None:
        """Empty the cache, and rerun the running jobs one at a time, to find a NaN's source."""
        for job in reversed(list(self.running)):
            job.is_isolated = True
            self._preempt(job)
        self._crowded_out.clear()
        self.clear_idle()

    def clear_idle(self) -> None:
        for slot in self._idle:
            self.kv_slots.trim(slot, 0)

    def expire_idle(self, ended_before: float) -> None:
        for slot in self._idle:
            if (job := self._latest[slot]) and job.ended_at < ended_before:
                self.kv_slots.trim(slot, 0)

    def admit(self, oldest_position: Callable[[int], int]) -> list[Job]:
        """Assign slots to waiting jobs. `oldest_position` returns a slot's first remaining cell."""
        if not self.waiting or not self._free_slots or self._crowded_out:
            return []
        oldest = [oldest_position(slot) for slot in range(len(self._latest))]
        admitted = []
        self._rewound.clear()
        # A job that waits for a prefix keeps its turn: no job behind it can use up its slot.
        for job in list(islice(self.waiting, self._free_slots)):
            if self.running and (job.is_isolated or next(iter(self.running)).is_isolated):
                break
            if self._assign_slot(job, oldest):
                admitted.append(job)
        return admitted

    def check_window(self, job: Job, oldest: int) -> None:
        """Start a newly admitted job afresh if making room for it has recycled its window."""
        # A whole sequence's window is in use, so it is never recycled.
        position = self.computed(job) if self.running[job] in self._rewound else 0
        if position and not self._rewind.has_window_at(position, oldest):
            self.kv_slots.trim(self.running[job], 0)
            job.resumed(0, "a slot")

    def schedule(self) -> StepPlan:
        unschedulable = None
        if self._can_spill:  # The cache never shrinks, so it grows only for running jobs.
            self._spill_idle()
        if self._cells_wanted() > self.capacity:
            demand = self._demand()
            if self._asked_for != (demand.essential, demand.wanted):
                self._asked_for = (demand.essential, demand.wanted)
                return StepPlan(self.kv_slots.take_edits(), demand=demand)
            unschedulable = self._make_room()
        self._asked_for = None
        ready = [
            SlotContents(slot, job, len(self.kv_slots.tokens[slot]), is_idle=False)
            for job, slot in self.running.items()
            if not job.is_restoring
        ]
        batches = self._batcher.batches(ready, spare_cells=self.capacity - self._cells_wanted())
        return StepPlan(self.kv_slots.take_edits(), batches, unschedulable=unschedulable)

    def advance(self, run: Run) -> None:
        """Record that a run was computed. The caller appends the token it samples to the job."""
        self.kv_slots.extend(run.slot, run.tokens)

    def drop_rejected_draft(self, run: Run) -> None:
        """Call this after the tokens sampled from the run have been appended to its job."""
        kept = min(run.agreed_end, len(run.job.tokens) - 1)
        if kept < run.end and not self._rewind.can_take_back(len(run.tokens) - 1):
            kept = run.position  # The next step computes the accepted tokens again.
        self.kv_slots.trim(run.slot, kept)

    def computed(self, job: Job) -> int:
        return len(self.kv_slots.tokens[self.running[job]])

    def begin_restore(self, job: Job, position: int) -> None:
        """Leave a job out of the batches while its slot is filled from `position` on."""
        self.kv_slots.trim(self.running[job], position)
        job.is_restoring = True

    def restored(self, job: Job, position: int) -> None:
        self.kv_slots.extend(self.running[job], job.tokens[self.computed(job) : position])

    def end_restore(self, job: Job) -> None:
        job.is_restoring = False
        self._drop_part_of_image(job)
        if not self.computed(job):  # A failed restore may have left cells that were never counted.
            self.kv_slots.record(Trim(self.running[job], 0))

    def savable_slots(self) -> list[SlotContents]:
        """The contents of every slot that may be saved."""
        held = map(self._contents_of, range(len(self._latest)))
        return [each for each in held if each and each.may_be_saved]

    def longest_match(self, job: Job) -> int:
        """The longest prefix that another slot would offer the job, if the model could rewind."""
        others = (source for source in self._sources(job) if source.job is not job)
        return max((reusable(job, source) for source in others), default=0)

    def slot_states(self) -> list[SlotState]:
        held = self.kv_slots.tokens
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

    @property
    def _free_slots(self) -> int:
        return len(self._idle) - self.reserved

    def _pending(self, job: Job) -> int:
        return len(job.tokens) - self.computed(job)

    def _contents_of(self, slot: int) -> SlotContents | None:
        if not (job := self._latest[slot]):
            return None
        length = len(self.kv_slots.tokens[slot])
        return SlotContents(slot, job, length, is_idle=self.running.get(job) != slot)

    def _assign_slot(self, job: Job, oldest: list[int]) -> bool:
        if job.is_isolated:
            self.clear_idle()
        points = resume_points(job, self._sources(job), self._rewind, oldest)
        if job.may_reuse and self._awaits_prefill(job, points[0].position + WORTH_WAITING_FOR):
            return False
        resume, slot = self._place(job, points)
        is_rewound = resume.position < len(self.kv_slots.tokens[resume.source])
        if is_rewound or resume.source in self._rewound:
            self._rewound.add(slot)
        self.kv_slots.share(resume.source, slot, resume.position)
        if source := self._latest[resume.source]:
            job.inherit(source, resume.position)
        oldest[slot] = oldest[resume.source] if resume.position else 0
        self._latest[slot] = job
        self._idle.remove(slot)
        self.waiting.remove(job)
        self.running[job] = slot
        job.resumed(resume.position, "a slot")
        return True

    def _sources(self, job: Job) -> list[SlotContents]:
        """The slots from which a job may take a prefix."""
        held = map(self._contents_of, range(len(self._latest))) if job.may_reuse else ()
        return [
            each
            for each in held
            if each
            and each.job.adapters == job.adapters
            and (each.is_idle or not each.job.is_ephemeral)
        ]

    def _awaits_prefill(self, job: Job, least: int) -> bool:
        """Whether a running job will soon have computed at least this much of the prompt."""
        for source in self._sources(job):
            if source.is_idle:
                continue
            other = source.job
            shared = reusable(job, source._replace(length=len(other.tokens)))
            if shared >= least and shared > source.length:
                if not self._rewind.is_free:
                    # Such a model's state can be shared only while its sequence ends there.
                    other.checkpoints[shared] = True
                return True
        return False

    def _place(self, job: Job, points: list[Resume]) -> tuple[Resume, int]:
        """Continue in the source slot if that loses only an old reply, or else share its cells."""
        for resume in () if job.is_ephemeral else points:
            old = self._latest[resume.source]
            if not (old and resume.source in self._idle and old.owner in (job.owner, None)):
                continue
            if resume.position >= old.prompt_length - 1:
                if old.is_warmup:
                    self._spill(resume.source)
                return resume, resume.source
        empty = (slot for slot in self._idle if not self.kv_slots.tokens[slot])
        slot = next(empty, self._idle[0])
        self._spill(slot)
        return points[0], slot

    def _spill(self, slot: int) -> None:
        if (contents := self._contents_of(slot)) and contents.may_be_saved:
            self.kv_slots.record(Spill(contents))

    def _cells_wanted(self) -> int:
        # A whole prompt counts from its admission on, so no job is preempted in mid-prefill.
        return self.kv_slots.used + sum(map(self._pending, self.running))

    def _demand(self) -> KvDemand:
        wanted = self._cells_wanted()
        idle_cells = self.kv_slots.used - self.kv_slots.cells_of(list(self.running.values()))
        longest = max((len(job.tokens) for job in self.running), default=0)
        return KvDemand(self.capacity, wanted - idle_cells, wanted, longest)

    def _spill_idle(self) -> None:
        """Move idle sequences out until the running jobs fit, the least recently used first."""
        for slot in self._idle:
            if self._cells_wanted() <= self.capacity:
                return
            self._spill(slot)
            self.kv_slots.trim(slot, 0)

    def _make_room(self) -> Job | None:
        """Drop idle sequences, then the newest jobs. Returns a job that cannot fit even alone."""
        self._spill_idle()
        while self._cells_wanted() > self.capacity:
            newest = next(reversed(self.running))
            if len(self.running) == 1:
                self.remove(newest)
                return newest
            self._preempt(newest)
            self._crowded_out.add(newest)
            self._spill_idle()
        return None

    def _preempt(self, job: Job) -> None:
        self._release(job)
        self.waiting.appendleft(job)

    def _drop_part_of_image(self, job: Job) -> None:
        if (boundary := job.boundary(self.computed(job))) < self.computed(job):
            kept = boundary if self._rewind.is_free else 0
            self.kv_slots.trim(self.running[job], kept)
            job.cached = min(job.cached, kept)

    def _release(self, job: Job) -> int:
        if job.is_restoring:
            self.end_restore(job)
        self._drop_part_of_image(job)
        slot = self.running.pop(job)
        self._idle.append(slot)
        if job.is_ephemeral:  # Only the prefix that it found in the cache stays.
            is_kept = job.cache_use == "read-only" and self._rewind.is_free
            self.kv_slots.trim(slot, job.cached if is_kept else 0)
        return slot
