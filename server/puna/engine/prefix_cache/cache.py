"""The step loop's interface to the snapshots."""

import time

from puna.engine.costs import StepCosts
from puna.engine.job import Job
from puna.engine.kv_slots import SlotContents
from puna.engine.prefix_cache.restorer import Restorer
from puna.engine.prefix_cache.saver import (
    MIN_CHECKPOINT,
    MIN_RECURRENT_CHECKPOINT,
    Saver,
    checkpoints_for,
    is_for_disk,
)
from puna.engine.prefix_cache.tiers import Snapshots
from puna.engine.scheduler import Scheduler
from puna.errors import PunaError
from puna.llama.context import Context
from puna.messages.generate import Adapter
from puna.snapshots.blocks import pack

_DISK_POLL_SECONDS = 0.01


class PrefixCache:
    """The scheduler's pending edits must be applied before any of these methods is called."""

    def __init__(
        self,
        context: Context,
        scheduler: Scheduler,
        snapshots: Snapshots,
        costs: StepCosts,
        model_name: str,
    ) -> None:
        self.snapshots = snapshots
        self._scheduler = scheduler
        self._needs_checkpoints = context.model.needs_checkpoints
        is_cheap = context.model.is_recurrent and not context.model.gpus
        self._min_checkpoint = MIN_RECURRENT_CHECKPOINT if is_cheap else MIN_CHECKPOINT
        self._saver = Saver(context, snapshots, costs, model_name)
        self._restorer = Restorer(context, scheduler, snapshots)

    def on_admit(self, job: Job) -> None:
        """Start restoring a newly admitted job's prefix, and plan its checkpoints."""
        if not (self.snapshots.is_on and job.may_reuse):
            return
        self._saver.finish_checkpoints_for(job, self._scheduler.computed(job))
        sequence = pack(job.tokens)
        if self.snapshots.tree.nodes:
            warmed = self.snapshots.tree.under(job.adapters).public_prefix(sequence)
            job.public_length = max(job.public_length, warmed.position)
        position = self._restorer.consider(job, sequence)
        if self._needs_checkpoints and not job.is_ephemeral and position < job.prompt_length:
            branch = self._branch_point(job, sequence)
            job.checkpoints |= checkpoints_for(job, position, branch, self._min_checkpoint)
            if not job.is_restoring:
                self.reached(job)

    def restore(self, *, may_wait: bool) -> None:
        self._restorer.work(may_wait=may_wait)

    def reached(self, job: Job) -> None:
        position = self._scheduler.computed(job)
        if position in job.checkpoints and self.snapshots.is_on and not job.is_ephemeral:
            self._saver.checkpoint(self._scheduler.running[job], job, position)

    def on_trim(self, slot: int, length: int) -> None:
        self._saver.drop_checkpoints(slot, length)

    def note_work(self) -> None:
        self._saver.note_work()

    def spill(self, contents: SlotContents) -> None:
        if self.snapshots.is_on:
            is_anyone_waiting = any(job.generated for job in self._scheduler.running)
            self._saver.save(contents, is_hurried=is_anyone_waiting and not contents.job.is_warmup)

    def expire_slots(self) -> None:
        """An expired prompt must not be reused from its slot, or saved from there again."""
        self._scheduler.expire_idle(time.time() - self.snapshots.expiry)

    def save_some(self) -> float | None:
        """Save a few blocks. Returns the seconds after which to call again, or None if idle."""
        snapshots = self.snapshots
        if not snapshots.is_on:
            return None
        snapshots.collect()
        self.expire_slots()
        delay = self._saver.save_some(self._scheduler.savable_slots(), self._scheduler.has_work)
        if snapshots.is_backed_up or (delay is None and snapshots.has_disk_tasks):
            return _DISK_POLL_SECONDS
        return delay

    def flush(self) -> None:
        """Put all that the slots hold on disk."""
        self.expire_slots()
        if self.snapshots.disk:
            for contents in self._scheduler.savable_slots():
                self._saver.finish_checkpoints(contents.slot)
                if is_for_disk(contents):
                    self._saver.save(contents._replace(is_idle=True))
            self._saver.write_deferred_checkpoints()
            self.snapshots.finish_disk_tasks()

    def keep(self, prompt: list[int], adapters: tuple[Adapter, ...] = (), *, pin: str) -> bool:
        """Whether a warmed prompt has reached the disk yet. Raises if it never will."""
        snapshots = self.snapshots
        if snapshots.has_left_disk:
            raise PunaError("it could not be saved: the model was deleted or replaced meanwhile")
        if not snapshots.disk:
            raise PunaError("the disk cache is off, or this model's KV cache cannot be saved")
        self.save_some()
        if self._saver.is_saving(prompt, adapters):
            return False
        tree = snapshots.tree.under(adapters)
        # The last token is included, or a longer warmed text with the same start could match.
        match = tree.public_prefix(pack(prompt))
        if self._needs_checkpoints:
            match = tree.latest_checkpoint(pack(prompt), len(prompt) - 1)
        if any(node.is_being_written for node in match.path):
            return False
        if match.position < len(prompt) - 1 or not all(node.is_on_disk for node in match.path):
            cause = snapshots.disk.write_error or "it was cleared or evicted meanwhile"
            raise PunaError(f"it could not be saved: {cause}")
        if pin:
            snapshots.pin(match.path[-1], pin)
        return True

    def discard_suspects(self, job: Job) -> None:
        """Discard the snapshots that may have caused a job's logits not to be finite."""
        if job.cache_use == "off":
            return
        tree = self.snapshots.tree.under(job.adapters, job.owner)
        suspects = tree.prefixes_of(pack(job.tokens))
        if job.source == "a slot" or job.generated:  # The prefix that it reused was not the cause.
            suspects = [node for node in suspects if node.block.end > job.cached]
        else:
            suspects += tree.longest_prefix(pack(job.tokens), job.round_down).up_to(job.cached).path
        for node in suspects:
            if not tree.leads_to_pin(node):  # A text is pinned only after it gave finite logits.
                self.snapshots.discard(node)

    def _branch_point(self, job: Job, sequence: bytes) -> int:
        tree = self.snapshots.tree.under(job.adapters, job.owner)
        saved = tree.longest_prefix(sequence, job.round_down)
        return max(self._scheduler.longest_match(job), saved.position)
