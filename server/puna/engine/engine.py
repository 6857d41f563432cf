"""The step loop: it asks the scheduler for a plan, runs it on llama.cpp, and emits the events."""

import math
import time
from collections.abc import Callable, Collection
from dataclasses import replace

from puna.engine.batching import Batcher, Run
from puna.engine.costs import StepCosts
from puna.engine.job import Job
from puna.engine.kv_slots import Edit, Rewind, Share, SlotContents, Trim
from puna.engine.prefix_cache.cache import PrefixCache
from puna.engine.prefix_cache.tiers import Snapshots
from puna.engine.scheduler import Scheduler
from puna.engine.sequence import Events, NotFiniteError, RunOutputs, Sequence, not_finite
from puna.engine.speculation.speculator import Speculator
from puna.engine.vision import PlacedTile, TileEncoder
from puna.errors import PunaError
from puna.llama.context import Context, Grid
from puna.llama.draft_context import DraftContext
from puna.llama.model import LlamaModel
from puna.messages.generate import Adapter, ContextFull, KvDemand, Shift, SlotState, TokenCounts
from puna.messages.sizes import Layout

# A first guess at the speed of prefill, until it has been measured.
_SECONDS_PER_TOKEN_AND_BYTE = 1e-11
_ABORTABLE_SECONDS = 0.25  # A chunk that may take longer is stopped when its request is cancelled.


class Engine:
    """Drives one llama.cpp context. Call it from one thread only, which owns the compute pool."""

    def __init__(
        self,
        context: Context,
        snapshots: Snapshots,
        *,
        model_name: str,
        emit: Callable[[Events], None],
        grant: Callable[[KvDemand], int],
        open_draft: Callable[[], DraftContext | None] = lambda: None,
    ) -> None:
        """`emit` receives each batch's events. `grant` returns how many KV cells are allowed."""
        self._context = context
        self._emit = emit
        self._grant = grant
        self._sequences: dict[int, Sequence] = {}
        self._paused: dict[int, Sequence] = {}  # These have filled the context, and await a shift.
        self._costs = StepCosts(
            context.model.size * _SECONDS_PER_TOKEN_AND_BYTE, _chunk_seconds(context.model)
        )
        self._interrupted: set[int] = set()
        self._may_have_stale_nan = False  # A job that ended without finite logits may leave one.
        # A recurrent state that cannot be saved cannot be put back either.
        self._may_draft = context.model.can_be_saved or not context.model.is_recurrent
        self._sampled: list[Job] = []  # These got a token in this step.
        self._rewind = Rewind(context.model.window, context.model.is_recurrent, context.kept_states)
        batcher = Batcher(
            batch_size=context.batch_size,
            max_outputs=context.max_outputs,
            costs=self._costs,
            rewind=self._rewind,
        )
        self.speculator = Speculator(batcher.policy, open_draft)
        self.scheduler = Scheduler(
            slots=context.slots,
            capacity=context.capacity,
            batcher=batcher,
            rewind=self._rewind,
            can_spill=snapshots.is_on,
        )
        self.cache = PrefixCache(context, self.scheduler, snapshots, self._costs, model_name)
        self._encoder = TileEncoder(self.scheduler)

    def submit(self, sequence: Sequence, placed_tiles: Collection[PlacedTile] = ()) -> None:
        if adapters := sequence.job.adapters:
            try:
                self._context.model.adapters.load(adapters, in_use=self._adapters_in_use())
            except PunaError as error:
                self._emit([(sequence.job.id, error)])
                return
        self._sequences[sequence.job.id] = sequence
        self._encoder.add(sequence.job, placed_tiles)
        self.scheduler.add(sequence.job)

    def shift(self, shift: Shift, placed_tiles: Collection[PlacedTile] = ()) -> None:
        """Does nothing if the reply was cancelled meanwhile, or is another replica's."""
        for request_id, sequence in list(self._paused.items()):
            if (limit := sequence.request.context_limit) and limit.key == shift.key:
                self._unpause(request_id)
                if shift.prompt:
                    sequence.shift(shift.prompt)
                    self.submit(sequence, placed_tiles)
                else:
                    self._emit([(request_id, event) for event in sequence.finish("length")])

    def interrupt(self, request_id: int) -> None:
        """Stop a long chunk of this request. Any thread may call this, and `cancel` must follow."""
        self._interrupted.add(request_id)

    def cancel(self, request_id: int) -> TokenCounts | None:
        self._interrupted.discard(request_id)
        if not (sequence := self._sequences.get(request_id) or self._unpause(request_id)):
            return None
        job = sequence.job
        computed = self.scheduler.computed(job) if job in self.scheduler.running else 0
        counts = sequence.counts(computed)
        if request_id in self._sequences:
            self._end(job)
            self._sync()
        return counts

    def slot_states(self) -> list[SlotState]:
        """Any thread may call this."""
        states = self.scheduler.slot_states()
        for job, slot in list(self.scheduler.running.items()):
            if sequence := self._sequences.get(job.id):
                ticket = sequence.request.ticket
                states[slot] = replace(states[slot], ticket=ticket, phase_ns=sequence.phase_ns)
        return states

    def clear_cache(self) -> None:
        """Forget every prompt. The caller removes the files."""
        for sequence in (self._sequences | self._paused).values():
            sequence.job.cache_use = "off"  # It goes on, but leaves nothing behind.
        self.scheduler.clear_idle()
        self._sync()
        self.cache.snapshots.forget_all()
        self._encoder.forget_all()

    def grow(self, cells: int, layout: Layout | None = None) -> None:
        """As `Context.grow`. Only `grant` may call this."""
        if cells > self._context.capacity:
            self.speculator.grow_main(self._context, cells, layout)

    def step(self) -> None:
        """Admit, schedule and compute once. The KV cache then matches the scheduler's slots."""
        self.cache.expire_slots()
        admitted = self.scheduler.admit(self._context.kv.oldest_position)
        self._sync()
        for job in admitted:
            self._on_admit(job)
        plan = self.scheduler.schedule()
        self._apply(plan.edits)
        if plan.demand:
            self.grow(self._grant(plan.demand))
            self.scheduler.capacity = self._context.capacity
            self._costs.chunk_seconds = _chunk_seconds(self._context.model)  # Weights may move.
            return
        if plan.unschedulable:
            self._emit(self._end_unschedulable(plan.unschedulable))
        running = [self._sequences[job.id].request for job in self.scheduler.running]
        self._context.use_threads([request.threads for request in running])
        for batch in plan.batches:
            has_succeeded = self._run(batch)
            # A rejected draft must go before the next batch, or it could move a sliding window on
            # for good.
            self._sync()
            if not has_succeeded:
                break  # The rest of the plan no longer matches the cache.
        self.cache.restore(may_wait=not plan.batches)
        self._sync()
        self._encoder.work(may_wait=not plan.batches)
        self._improve_drafts()

    def _improve_drafts(self) -> None:
        scheduler, sampled, self._sampled = self.scheduler, self._sampled, []
        replies = [
            SlotContents(scheduler.running[job], job, scheduler.computed(job), is_idle=False)
            for job in sampled
            if job in scheduler.running
        ]
        if replies:
            self.speculator.improve_drafts(replies)

    def _unpause(self, request_id: int) -> Sequence | None:
        sequence = self._paused.pop(request_id, None)
        self.scheduler.reserved = len(self._paused)
        return sequence

    def _on_admit(self, job: Job) -> None:
        slot = self.scheduler.running[job]
        if self._context.model.window:
            self.scheduler.check_window(job, self._context.kv.oldest_position(slot))
            self._sync()
        tiles = self._encoder.placed_tiles(job).items()
        grids = [Grid(span.start, span.end, placed.tile.positions) for span, placed in tiles]
        self._context.kv.lay_out(slot, grids)
        self.speculator.on_admit(slot, job, self.scheduler.computed(job))
        self.cache.on_admit(job)
        self._sync()
        if job.is_restoring or job.spans:
            self._sequences[job.id].start()

    def _adapters_in_use(self) -> set[Adapter]:
        wanted = (sequence.job.adapters for sequence in self._sequences.values())
        return set(self._context.adapters).union(*wanted)

    def _sync(self) -> None:
        self._apply(self.scheduler.kv_slots.take_edits())

    def _apply(self, edits: list[Edit]) -> None:
        for edit in edits:
            self.speculator.follow(edit)
            if isinstance(edit, Share):
                self._context.kv.share(edit.source, edit.slot, edit.length)
            elif isinstance(edit, Trim):
                self.cache.on_trim(edit.slot, edit.length)
                self._context.kv.trim(edit.slot, edit.length)
            else:
                self.cache.spill(edit.contents)

    def _run(self, batch: list[Run]) -> bool:
        """Compute a batch and sample from it. Returns False if it failed or was stopped."""
        for run in batch:
            self._sequences[run.job.id].start()
            if run.job.is_isolated and run.position == 0:
                self._context.wipe()
        started = time.perf_counter()
        try:
            last_entries = self._compute(batch)
        except PunaError as error:
            self._fail({run.job: PunaError(str(error)) for run in batch})
            return False
        if last_entries is None:
            return False
        tokens, seconds = len(batch) * len(batch[0].tokens), time.perf_counter() - started
        self._costs.record(tokens, seconds, runs=len(batch), is_prefill=batch[0].is_prefill)
        self.cache.note_work()
        events: Events = []
        broken = []
        for run, last_entry in zip(batch, last_entries, strict=True):
            self.scheduler.advance(run)
            self.speculator.note(run, last_entry)
            try:
                self._take_outputs(run, last_entry, events)
            except NotFiniteError:
                broken.append(run.job)
        if events:
            self._emit(events)
        if broken:
            self._handle_nan(broken)
        return not broken

    def _compute(self, batch: list[Run]) -> list[int] | None:
        run = batch[0]
        self._context.use_adapters(run.job.adapters)
        if not (span := run.job.span_at(run.position)):
            is_long = self._costs.seconds_for(len(run.tokens)) > _ABORTABLE_SECONDS
            if is_long and run.is_prefill and len(batch) == 1:
                return self._context.compute_unless(run, lambda: run.job.id in self._interrupted)
            if run.end > len(run.job.tokens) and not self._rewind.can_take_back(
                len(run.tokens) - 1
            ):
                self._context.kv.mark(run.slot, run.position)  # Such a run has a batch to itself.
            return self._context.compute(batch)
        placed_tile = self._encoder.placed_tiles(run.job)[span]
        rows = self._encoder.rows(run.job, placed_tile)
        return self._context.compute_tile(run, placed_tile.tile, rows, run.position - span.start)

    def _take_outputs(self, run: Run, last_entry: int, events: Events) -> None:
        job, sequence = run.job, self._sequences[run.job.id]
        outputs = RunOutputs(self._context, run, last_entry)
        outputs.score_prompt(sequence)
        if run.end < len(job.tokens):
            self.cache.reached(job)
            return
        ending = outputs.sample(sequence, events)
        if isinstance(ending, PunaError):
            self._end(job, keep=False)
            return
        self.scheduler.drop_rejected_draft(run)
        if isinstance(ending, ContextFull):
            self._paused[job.id] = sequence
            self.scheduler.reserved = len(self._paused)
        if ending:
            self._end(job)
        elif self._may_draft:
            sequence.propose_draft()
            self._sampled.append(job)

    def _handle_nan(self, broken: list[Job]) -> None:
        """Fail the jobs whose logits are not finite, once the NaN is known to be their own."""
        for job in broken:
            self.cache.discard_suspects(job)
        if self._context.isolates_sequences and not any(map(self._may_be_contaminated, broken)):
            self._fail({job: not_finite(job) for job in broken})
            return
        # Dense attention multiplies every cell by its mask, so one NaN reaches all sequences,
        # even from a cell that has been freed.
        self._fail({job: not_finite(job) for job in broken if job.is_isolated})
        self.scheduler.restart_one_by_one()
        self._sync()
        self._context.wipe()
        self._may_have_stale_nan = False

    def _may_be_contaminated(self, job: Job) -> bool:
        """Whether a NaN in this job's logits may have come from another job.

        Flash attention pads a wide batch with the cache's first cell, whoever wrote that. And a
        snapshot may be of a prompt that was cancelled before its NaN showed.
        """
        if job.generated or job.is_isolated:
            return False
        others = self.scheduler.running.keys() - {job}
        is_anyone_prefilling = any(not each.generated for each in others)
        return is_anyone_prefilling or self._may_have_stale_nan or job.source != "a slot"

    def _fail(self, errors: dict[Job, PunaError]) -> None:
        for job in errors:
            slot = self.scheduler.running[job]
            self._end(job, keep=False)
            self.cache.on_trim(slot, 0)
            self._context.kv.trim(slot, 0)  # A failed call leaves cells that were never counted.
        self._sync()
        self._emit([(job.id, error) for job, error in errors.items()])

    def _end(self, job: Job, *, keep: bool = True) -> None:
        del self._sequences[job.id]
        job.ended_at = time.time()
        self._may_have_stale_nan |= not (keep and job.generated)
        self.scheduler.remove(job, keep=keep)
        self._encoder.remove(job)

    def _end_unschedulable(self, job: Job) -> Events:
        sequence = self._sequences.pop(job.id)
        job.ended_at = time.time()
        self._encoder.remove(job)
        if job.generated:
            return [(job.id, event) for event in sequence.finish("memory")]
        message = (
            f"the prompt has {job.prompt_length} tokens, but there is memory for only "
            f"{self._context.capacity}; lower num_ctx, free some memory, or use a smaller model"
        )
        return [(job.id, PunaError(message))]


def _chunk_seconds(model: LlamaModel) -> float:
    """How long a prefill chunk may take while nothing is being decoded."""
    if not model.gpus:
        return 4  # The CPU can stop in mid-chunk, so this only bounds a new request's wait.
    if model.layout.is_all_on_gpus(model.layers):
        return 0.7  # A GPU cannot, and a cancellation waits this long.
    return math.inf  # Each chunk uploads the weights that are in RAM, so fewer chunks are faster.
