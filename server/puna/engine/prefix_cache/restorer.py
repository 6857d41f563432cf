"""Fills a job's slot from snapshots, a block at a time, reading ahead from the disk."""

import time
from collections import deque
from concurrent.futures import Future, wait
from dataclasses import dataclass, field

from puna.engine.job import Job
from puna.engine.prefix_cache.block_tree import BlockNode, PrefixMatch
from puna.engine.prefix_cache.tiers import Snapshots, report
from puna.engine.scheduler import Scheduler
from puna.llama.context import Context
from puna.messages.generate import CacheSource
from puna.snapshots.blocks import BLOCK_TOKENS, BlockData

_WORTH_RESTORING = 8  # A smaller gain in tokens is quicker to compute.
_COPIES_PER_COMPUTE = 50  # At least this many tokens are restored in the time that one is computed.
_READ_AHEAD = 4
_TIME_SLICE_SECONDS = 0.02  # After this long, other jobs get a step and cancellations are seen.


@dataclass(slots=True)
class _Restore:
    position: int
    goal: int
    nodes: deque[BlockNode]
    reads: deque[Future[BlockData | None]] = field(default_factory=deque)
    source: CacheSource = "RAM"


class Restorer:
    def __init__(self, context: Context, scheduler: Scheduler, snapshots: Snapshots) -> None:
        self._kv = context.kv
        self._scheduler = scheduler
        self._snapshots = snapshots
        # A slot that needs a checkpoint is useless until its last block, and cannot share cells.
        self._is_all_or_nothing = context.model.needs_checkpoints
        self._restores: dict[Job, _Restore] = {}

    def _best_match(self, job: Job, sequence: bytes) -> PrefixMatch:
        tree = self._snapshots.tree.under(job.adapters, job.owner)
        limit = len(job.tokens) - 1  # Logits are not saved, so the last token is computed.
        if not self._is_all_or_nothing:
            match = tree.longest_prefix(sequence, job.round_down)
            return match.up_to(job.boundary(min(match.position, limit)))
        match = tree.latest_checkpoint(sequence, limit)
        while (boundary := job.boundary(match.position)) < match.position:
            match = tree.latest_checkpoint(sequence, boundary)
        return match

    def consider(self, job: Job, sequence: bytes) -> int:
        """Start a restore if it beats what the job's slot has. Returns the resume position."""
        held = self._scheduler.computed(job)
        last = len(job.tokens) - 1
        if held >= last:
            return held
        match = self._best_match(job, sequence)
        start = 0 if self._is_all_or_nothing else held
        # A whole match computes only its last token, however little that saves.
        least = 1 if match.position == last else _WORTH_RESTORING
        if match.position - held < least + (held - start) // _COPIES_PER_COMPUTE:
            return held
        self._snapshots.use(match.path)
        for node in match.path:
            job.prompt_ends.update(end for end in node.block.prompt_ends if end <= match.position)
        # The checkpoint may come from a short chat, which was saved only in RAM.
        if job.is_warmup and self._is_all_or_nothing:
            self._snapshots.write_to_disk(match.path)
        self._scheduler.begin_restore(job, start)
        nodes = deque(match.path[start // BLOCK_TOKENS :])
        self._restores[job] = _Restore(start, match.position, nodes)
        return match.position

    def work(self, *, may_wait: bool) -> None:
        deadline = time.monotonic() + _TIME_SLICE_SECONDS
        self._restores = {job: each for job, each in self._restores.items() if job.is_restoring}
        for job, restore in list(self._restores.items()):
            while job.is_restoring:
                self._read_ahead(restore)
                left = max(0, deadline - time.monotonic())
                if not wait([restore.reads[0]], left if may_wait else 0).done:
                    break
                self._place_next(job, restore)
                if time.monotonic() > deadline:
                    break

    def _read_ahead(self, restore: _Restore) -> None:
        while len(restore.reads) < min(_READ_AHEAD, len(restore.nodes)):
            node = restore.nodes[len(restore.reads)]
            if node.data is None:
                restore.source = "disk"
            restore.reads.append(self._snapshots.fetch(node))

    def _place_next(self, job: Job, restore: _Restore) -> None:
        node, data = restore.nodes.popleft(), restore.reads.popleft().result()
        end = min(node.block.end, restore.goal)
        if not data or not self._load(job, data, restore.position, end):
            self._snapshots.discard(node)
            self._scheduler.end_restore(job)
            if self._is_all_or_nothing:
                job.resumed(0, "a slot")
            return
        restore.position = end
        if end == restore.goal or not self._is_all_or_nothing:
            self._scheduler.restored(job, end)
            job.resumed(end, restore.source)
        if end == restore.goal:
            self._scheduler.end_restore(job)

    def _load(self, job: Job, data: BlockData, start: int, end: int) -> bool:
        slot = self._scheduler.running[job]
        if self._kv.load_cells(slot, data.cells, start, end) and (
            not data.state or self._kv.load_state(slot, data.state)
        ):
            return True
        report("llama.cpp refused a snapshot, so it is removed and its tokens are computed again")
        return False
