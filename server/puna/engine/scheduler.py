"""Decides what each step computes. Plain data in and out: no I/O, no clock, no llama.cpp.

There are no phases. A job is a list of tokens, and its slot holds those already computed. Reading
a prompt, generating, and catching up after being put aside are all "tokens not yet computed".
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
    Trim,
    resume_points,
    reusable,
)
from puna.messages.generate import KvDemand, SlotState

# A shared prefix shorter than this is cheaper to compute twice than to wait a step for.
WORTH_WAITING_FOR = 16


@dataclass(frozen=True, slots=True)
class StepPlan:
    """Apply `edits`, then do whichever of the rest is there."""

    edits: list[Edit]
    batches: list[list[Run]] = field(default_factory=list)  # each of runs of one width
    demand: KvDemand | None = None  # grow the cache if that is possible, and set `capacity`
    starved: Job | None = None  # does not fit even alone, and has been removed


class Scheduler:
    def __init__(
        self, *, slots: int, capacity: int, batcher: Batcher, rewind: Rewind, can_spill: bool = True
    ) -> None:
        """`can_spill` says that a sequence which leaves its slot is kept as a snapshot."""
        self.capacity = capacity
        self.kv_slots = KvSlots(slots)
        self.waiting: deque[Job] = deque()
        self.running: dict[Job, int] = {}  # each job's slot, oldest job first
        self._idle = list(range(slots))  # least recently used first
        self._latest: list[Job | None] = [None] * slots  # each slot holds a prefix of its job
        self._batcher = batcher
        self._rewind = rewind
        self._asked_for: tuple[int, int] | None = None  # by the previous plan
        self._can_spill = can_spill
        # These would only be put aside again, so they and all behind them wait for a job to end.
        self._crowded_out: set[Job] = set()
        self.reserved = 0  # This many idle slots are kept for replies that will go on in a moment.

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
        """Forget the whole cache, and let the running jobs go on without company."""
        for job in reversed(list(self.running)):
            job.alone = True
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
        """Give slots to waiting jobs. `oldest_position` is the first that a slot still has."""
        if not self.waiting or not self._free_slots or self._crowded_out:
            return []
        oldest = [oldest_position(slot) for slot in range(len(self._latest))]
        admitted = []
        # A job that waits for a prefix keeps its turn: no job behind it can use up its slot.
        for job in list(islice(self.waiting, self._free_slots)):
            if self.running and (job.alone or next(iter(self.running)).alone):
                break
            if self._assign_slot(job, oldest):
                admitted.append(job)
        return admitted

    def schedule(self) -> StepPlan:
        starved = None
        if self._can_spill:  # The cache never shrinks, so it grows only for running jobs.
            self._spill_idle()
        if self._cells_wanted() > self.capacity:
            demand = self._demand()
            if self._asked_for != (demand.essential, demand.wanted):
                self._asked_for = (demand.essential, demand.wanted)
                return StepPlan(self.kv_slots.take_edits(), demand=demand)
            starved = self._make_room()
        self._asked_for = None
        ready = [
            SlotContents(slot, job, len(self.kv_slots.tokens[slot]), is_idle=False)
            for job, slot in self.running.items()
            if not job.is_restoring
        ]
        batches = self._batcher.batches(ready, spare_cells=self.capacity - self._cells_wanted())
        return StepPlan(self.kv_slots.take_edits(), batches, starved=starved)

    def advance(self, run: Run) -> None:
        """Record that a run was computed. The caller appends the token it samples to the job."""
        self.kv_slots.extend(run.slot, run.tokens)

    def drop_rejected_draft(self, run: Run) -> None:
        """Once the job has the tokens that were sampled from this run."""
        self.kv_slots.trim(run.slot, min(run.agreed_end, len(run.job.tokens) - 1))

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
        if not self.computed(job):  # the slot may have cells that never reached the books
            self.kv_slots.record(Trim(self.running[job], 0))

    def all_slot_contents(self) -> list[SlotContents]:
        """What the slots have that may be kept."""
        return [each for slot in range(len(self._latest)) if (each := self._contents_of(slot))]

    def longest_match(self, job: Job) -> int:
        """How much of its prompt other slots could give a job, if the model could rewind."""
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
        job, length = self._latest[slot], len(self.kv_slots.tokens[slot])
        if not (job and length) or job.is_private:
            return None
        return SlotContents(slot, job, length, is_idle=self.running.get(job) != slot)

    def _assign_slot(self, job: Job, oldest: list[int]) -> bool:
        if job.alone:
            self.clear_idle()
        points = resume_points(job, self._sources(job), self._rewind, oldest)
        if job.may_reuse and self._awaits_prefill(job, points[0].position + WORTH_WAITING_FOR):
            return False
        resume, slot = self._place(job, points)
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
        sources = []
        for slot, holder in enumerate(self._latest):
            if holder and job.may_reuse and holder.adapters == job.adapters:
                is_idle = self.running.get(holder) != slot
                if is_idle or not holder.is_private:
                    sources.append(
                        SlotContents(slot, holder, len(self.kv_slots.tokens[slot]), is_idle)
                    )
        return sources

    def _awaits_prefill(self, job: Job, least: int) -> bool:
        """Whether a running job will soon have computed at least this much of the prompt."""
        for source in self._sources(job):
            if source.is_idle:
                continue
            other = source.job
            shared = reusable(job, source._replace(length=len(other.tokens)))
            if shared >= least and shared > source.length:
                if not self._rewind.is_free:
                    other.checkpoints[shared] = True  # it can be joined only while it stands there
                return True
        return False

    def _place(self, job: Job, points: list[Resume]) -> tuple[Resume, int]:
        """Go on in the source itself if that loses an old reply at most; else share its cells."""
        for resume in () if job.is_private else points:
            old = self._latest[resume.source]
            if not (old and resume.source in self._idle and old.owner in (job.owner, None)):
                continue
            if resume.position >= old.prompt_length - 1:
                if old.is_lasting:
                    self._spill(resume.source)
                return resume, resume.source
        empty = (slot for slot in self._idle if not self.kv_slots.tokens[slot])
        slot = next(empty, self._idle[0])
        self._spill(slot)
        return points[0], slot

    def _spill(self, slot: int) -> None:
        if slot_contents := self._contents_of(slot):
            self.kv_slots.record(slot_contents)

    def _cells_wanted(self) -> int:
        # A whole prompt counts from its admission, so none is put aside half read.
        return self.kv_slots.used + sum(map(self._pending, self.running))

    def _demand(self) -> KvDemand:
        wanted = self._cells_wanted()
        idle_cells = self.kv_slots.used - self.kv_slots.cells_of(list(self.running.values()))
        return KvDemand(self.capacity, wanted - idle_cells, wanted)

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
        if job.is_private:  # only what it found stays
            is_kept = job.cache_use == "read-only" and self._rewind.is_free
            self.kv_slots.trim(slot, job.cached if is_kept else 0)
        return slot
