"""The step loop: plan, compute, record, report."""

import math
from collections.abc import Callable

from puna.engine.ledger import Edit, Share
from puna.engine.prefixes import Rewind
from puna.engine.reply import Reply
from puna.engine.scheduler import Job, Run, Scheduler
from puna.errors import PunaError
from puna.llama.context import ComputeError, Context
from puna.types import Delta, Demand, Finish

Event = Delta | Finish | PunaError
Events = list[tuple[int, Event]]


class Engine:
    """Drives one context. Every method is for one thread, as llama.cpp's compute pool is."""

    def __init__(
        self, context: Context, *, emit: Callable[[Events], None], grant: Callable[[Demand], int]
    ) -> None:
        """`emit` gets a batch's events by request; `grant` answers with the cells to hold."""
        self._context = context
        self._emit = emit
        self._grant = grant
        self._replies: dict[int, Reply] = {}
        self.scheduler = Scheduler(
            slots=context.slots,
            capacity=context.capacity,
            batch_size=context.batch_size,
            rewind=Rewind(context.model.window, context.model.is_recurrent),
        )

    def submit(self, reply: Reply) -> None:
        self._replies[reply.job.id] = reply
        self.scheduler.add(reply.job)
        self._context.use_threads(reply.request.threads)

    def cancel(self, request_id: int) -> None:
        if reply := self._replies.get(request_id):
            self._end(reply.job)

    def step(self) -> None:
        plan = self.scheduler.schedule(self._context.oldest_position)
        self._apply(plan.edits)
        if plan.demand:
            self._context.grow(self._grant(plan.demand))
            self.scheduler.capacity = self._context.capacity
        if plan.starved:
            self._emit(self._starve(plan.starved))
        for batch in plan.batches:
            if not self._run(batch):
                break  # the cache has changed under the rest of the plan

    def _apply(self, edits: list[Edit]) -> None:
        for edit in edits:
            if isinstance(edit, Share):
                self._context.share(edit.source, edit.slot, edit.length)
            else:
                self._context.trim(edit.slot, edit.length)

    def _run(self, batch: list[Run]) -> bool:
        """Compute a batch and sample from it. False if it had a fault."""
        for run in batch:
            self._replies[run.job.id].start()
            if run.job.alone and run.position == 0:
                self._context.wipe()
        try:
            last_entries = self._context.compute(batch)
        except ComputeError as error:
            self._fail({run.job: PunaError(str(error)) for run in batch})
            return False
        events: Events = []
        broken = []
        for run, index in zip(batch, last_entries, strict=True):
            self.scheduler.advance(run)
            if not run.wants_logits:
                continue
            logits = self._context.logits(index)
            if not math.isfinite(logits.max()):
                broken.append(run.job)
                continue
            news = self._replies[run.job.id].extend(self._context, index, logits)
            events += [(run.job.id, event) for event in news]
            if news and isinstance(news[-1], Finish):
                self._end(run.job)
        if events:
            self._emit(events)
        if broken:
            self._blame(broken)
        return not broken

    def _blame(self, broken: list[Job]) -> None:
        """End the jobs whose logits are not finite, once it is sure that the fault is theirs."""
        if self._context.isolates_sequences:
            self._fail({job: _not_finite(job) for job in broken})
            return
        # Dense attention multiplies every cell by its mask, so one NaN reaches all sequences,
        # even from a cell that has been freed.
        self._fail({job: _not_finite(job) for job in broken if job.alone})
        self.scheduler.restart_one_by_one()
        self._apply(self.scheduler.ledger.take_edits())
        self._context.wipe()

    def _fail(self, errors: dict[Job, PunaError]) -> None:
        for job in errors:
            slot = self.scheduler.running[job]
            self._end(job, keep=False)
            self._context.trim(slot, 0)  # a failed call leaves cells that the books never saw
        self._apply(self.scheduler.ledger.take_edits())
        self._emit([(job.id, error) for job, error in errors.items()])

    def _end(self, job: Job, *, keep: bool = True) -> None:
        del self._replies[job.id]
        self.scheduler.remove(job, keep=keep)

    def _starve(self, job: Job) -> Events:
        reply = self._replies.pop(job.id)
        if job.generated:
            return [(job.id, event) for event in reply.finish("memory")]
        message = (
            f"the prompt has {job.prompt_length} tokens, but there is memory for only "
            f"{self._context.capacity}; lower num_ctx, free some memory, or use a smaller model"
        )
        return [(job.id, PunaError(message))]


def _not_finite(job: Job) -> PunaError:
    return PunaError(
        f"the model produced NaN or infinite logits at position {len(job.tokens) - 1} "
        f"(after {job.generated} generated tokens); likely causes are a damaged or badly quantised "
        "model file, an overflow of 16-bit weights or KV cache, or a fault in the GPU backend"
    )
