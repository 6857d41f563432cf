"""Copies the slots into snapshots, a block at a time, and chooses where checkpoints go."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from puna.engine.costs import StepCosts
from puna.engine.job import Job
from puna.engine.kv_slots import SlotContents
from puna.engine.prefix_cache.block_tree import BlockNode
from puna.engine.prefix_cache.tiers import Snapshots
from puna.llama.context import Context
from puna.messages.generate import Adapter
from puna.snapshots.blocks import (
    ANY_TOKEN,
    BLOCK_TOKENS,
    NEVER_REPLACED,
    TOKEN_BYTES,
    Block,
    BlockData,
    block_name,
    pack,
)

MIN_CHECKPOINT = 64  # A checkpoint that saves fewer tokens is not worth a copy of the state.
# A recurrent model can reuse nothing without one, and a CPU computes about half this many tokens in
# the time that the copy and the extra batch take.
MIN_RECURRENT_CHECKPOINT = 20
_MAX_OPENER = 24  # A template opens the reply with at most this many tokens.

# Saving waits for a pause in the requests, but for no longer than the second figure.
_PAUSE_SECONDS, _MAX_DELAY_SECONDS = 0.25, 4
_SHARE_OF_BUSY_TIME = 0.1
# Running replies wait this long for a slot that is about to be reused.
_MAX_STALL_SECONDS = 0.1
_WORTH_SAVING = 32  # A sequence too short for the disk is saved if it has this many new tokens.
_MAX_RETRIES = 3  # Without a limit, two idle workers could evict each other's blocks for ever.
# A checkpoint takes tens of megabytes, so a chat of short turns writes one for this many tokens.
_DISK_STRIDE = BLOCK_TOKENS


def last_message_end(job: Job) -> int:
    """The next turn repeats the prompt up to here, but often not the reply's opener."""
    last = job.prompt_length - 1
    if job.turn_ends and last - job.turn_ends[-1] <= _MAX_OPENER and not job.is_warmup:
        return min(job.turn_ends[-1], last)
    return last


def last_message_start(job: Job) -> int:
    """An edit of the last message goes back to here, so no earlier checkpoint is needed."""
    message_end = last_message_end(job)
    return next((end for end in reversed(job.turn_ends) if end < message_end), job.cached)


def next_token_of(job: Job, position: int) -> int:
    """A checkpoint before a prompt's last token serves only a match with the whole prompt.

    Otherwise the cached count would confirm a guess that is one token short.
    """
    is_open = position in (*job.prompt_ends, job.round_down(position))
    if is_open or position <= job.public_length or position + 1 not in job.prompt_ends:
        return ANY_TOKEN
    return job.tokens[position]


def checkpoints_for(job: Job, position: int, branch: int, least: int) -> dict[int, bool]:
    """The checkpoints of a job that resumes at `position`, and leaves known text at `branch`."""
    message_end = last_message_end(job)
    wanted = {last_message_start(job): False, message_end: job.is_warmup}
    if job.turn_ends and job.turn_ends[0] < message_end:
        wanted[job.turn_ends[0]] = True  # This is the end of the system prompt.
    tools_end = job.round_down(job.tools_end)
    is_covered = any(0 <= tools_end - end < MIN_CHECKPOINT for end in wanted if wanted[end])
    if 0 < tools_end < message_end and not is_covered:
        wanted[tools_end] = True
    if position + MIN_CHECKPOINT <= branch < message_end:
        wanted[branch] = True
    least = 1 if job.is_warmup else least
    possible = {job.boundary(end): is_shared for end, is_shared in wanted.items()}
    return {end: is_shared for end, is_shared in possible.items() if end >= max(position, least)}


@dataclass(slots=True)
class _PendingSave:
    """The unfinished saving of one slot."""

    contents: SlotContents
    since: float
    steps: Iterator[None] | None  # Each step copies one block. It is None when all are done.
    retries: int = 0

    def priority(self) -> tuple[bool, float]:
        return not self.contents.is_idle, self.since


class Saver:
    def __init__(
        self, context: Context, snapshots: Snapshots, costs: StepCosts, model_name: str
    ) -> None:
        self._costs = costs
        self._kv = context.kv
        self._snapshots = snapshots
        self._model_name = model_name
        self._needs_checkpoints = context.model.needs_checkpoints
        self._is_recurrent = context.model.is_recurrent
        self._pending_saves: dict[int, _PendingSave] = {}
        self._checkpoints: list[_PendingSave] = []  # These have their state, but not their cells.
        self._losses = 0
        self._credit = 0.0
        self._saved_at = self._busy_at = time.monotonic()

    def save_some(self, savable_slots: list[SlotContents], is_busy: bool) -> float | None:
        """Save what is due. Returns the seconds until more is, or None if nothing is pending."""
        now = time.monotonic()
        self._review(savable_slots, now)
        if is_busy:
            self._busy_at = now
        # Time overspent is carried over, but unused time is not: it would come as one long stall.
        self._credit = min(self._credit, 0) + _SHARE_OF_BUSY_TIME * (now - self._saved_at)
        delay = None
        for pending in sorted(self._all_pending(), key=_PendingSave.priority):
            if pending.steps:
                wait = min(pending.since + _MAX_DELAY_SECONDS, self._busy_at + _PAUSE_SECONDS) - now
                delay = max(0, wait if delay is None else min(delay, wait))
                if wait <= 0 and not self._work_on(pending, is_busy):
                    break
        self._saved_at = time.monotonic()
        return delay

    def note_work(self) -> None:
        self._busy_at = time.monotonic()

    def is_saving(self, tokens: list[int], adapters: tuple[Adapter, ...]) -> bool:
        """Whether this warmed prompt has blocks yet to be copied."""
        jobs = (pending.contents.job for pending in self._all_pending() if pending.steps)
        own = (job for job in jobs if job.is_warmup and job.adapters == adapters)
        return any(job.tokens[: len(tokens)] == tokens for job in own)

    def save(self, contents: SlotContents, *, is_hurried: bool = False) -> None:
        """Save a whole slot now. In a hurry, stop when running replies have waited long enough."""
        deadline = time.monotonic() + _MAX_STALL_SECONDS if is_hurried else None
        self.finish_checkpoints(contents.slot, deadline)
        self._finish(self._steps(contents), deadline)

    def checkpoint(self, slot: int, job: Job, position: int) -> None:
        """Copy the state of a sequence that now ends at `position`. Its cells can follow later."""
        contents = SlotContents(slot, job, position, is_idle=True)
        tree = self._snapshots.tree.under(job.adapters, job.owner)
        saved = tree.latest_checkpoint(pack(job.tokens), position)
        if saved.position == position and not job.is_warmup:
            self._snapshots.use(saved.path)
            return
        steps = self._steps(contents, self._kv.copy_state(slot))
        self._checkpoints.append(
            _PendingSave(contents, 0 if job.is_warmup else time.monotonic(), steps)
        )

    def finish_checkpoints(self, slot: int, deadline: float | None = None) -> None:
        for pending in self._unfinished_checkpoints():
            if pending.contents.slot == slot and pending.steps:
                self._finish(pending.steps, deadline)

    def finish_checkpoints_for(self, job: Job, computed: int) -> None:
        """Complete those from which this job could resume beyond what it has computed."""
        for pending in self._unfinished_checkpoints():
            _, source, length, _ = pending.contents
            is_shared = source.owner in (job.owner, None) and source.adapters == job.adapters
            is_useful = length > computed and source.tokens[:length] == job.tokens[:length]
            if pending.steps and is_shared and is_useful:
                self._finish(pending.steps)

    def drop_checkpoints(self, slot: int, length: int) -> None:
        """Give up those whose cells a slot is about to lose."""
        self._checkpoints = [
            each
            for each in self._checkpoints
            if each.contents.slot != slot or each.contents.length <= length
        ]

    def write_deferred_checkpoints(self) -> None:
        blocks = self._snapshots.tree.nodes.values()
        self._snapshots.write_to_disk([node for node in blocks if node.is_deferred])

    def _all_pending(self) -> list[_PendingSave]:
        return [*self._unfinished_checkpoints(), *self._pending_saves.values()]

    def _unfinished_checkpoints(self) -> list[_PendingSave]:
        # A job stops being saved if the cache is cleared while it runs.
        self._checkpoints = [
            each for each in self._checkpoints if each.steps and each.contents.may_be_saved
        ]
        return self._checkpoints

    def _finish(self, steps: Iterator[None], deadline: float | None = None) -> None:
        for _ in steps:
            if deadline and (time.monotonic() > deadline or self._snapshots.is_backed_up):
                return
            if self._snapshots.is_backed_up:
                self._snapshots.finish_disk_tasks()

    def _review(self, savable_slots: list[SlotContents], now: float) -> None:
        old, has_lost = self._pending_saves, self._losses != self._snapshots.losses
        self._pending_saves, self._losses = {}, self._snapshots.losses
        for contents in savable_slots:
            if not contents.is_idle:  # Its last block is still growing.
                contents = contents._replace(length=contents.length // BLOCK_TOKENS * BLOCK_TOKENS)
            # A recurrent state is large however short its sequence, so it is copied in a pause,
            # and not when the next request is waiting for the slot.
            if not (is_for_disk(contents) or (contents.is_idle and self._is_recurrent)):
                continue
            pending = old.get(contents.slot)
            if not pending or pending.contents != contents:
                since = pending.since if pending and pending.steps else now
                pending = _PendingSave(
                    contents,
                    0 if contents.job.is_warmup else since,
                    self._steps(contents),
                )
            elif has_lost and pending.retries < _MAX_RETRIES:
                pending = _PendingSave(
                    contents, pending.since, self._steps(contents), pending.retries + 1
                )
            self._pending_saves[contents.slot] = pending

    def _work_on(self, pending: _PendingSave, is_busy: bool) -> bool:
        """Copy blocks while the time budget lasts. Returns whether any of it is left."""
        while pending.steps and (self._credit > 0 or not is_busy):
            if self._snapshots.is_backed_up:
                return False
            started = time.monotonic()
            if next(pending.steps, False) is False:
                pending.steps = None
            if not is_busy:
                return False  # A request may have come meanwhile.
            self._credit -= time.monotonic() - started
        return self._credit > 0

    def _steps(self, contents: SlotContents, state: bytearray | None = None) -> Iterator[None]:
        """Save a slot, yielding after each block. It stops early if a block finds no room.

        `state` is that of a checkpoint which the slot has since gone beyond.
        """
        snapshots, job = self._snapshots, contents.job
        tree = snapshots.tree.under(job.adapters, job.owner)
        sequence = pack(job.tokens[: contents.length])
        known = tree.longest_prefix(sequence, job.round_down)
        is_checkpoint = contents.is_idle and self._needs_checkpoints
        is_short = not is_for_disk(contents)
        gain = contents.length - (not is_checkpoint and known.position)
        if is_short and gain < _WORTH_SAVING and not state:
            return
        if known.position == contents.length and not self._needs_checkpoints:
            snapshots.use(known.path)
            snapshots.write_to_disk([] if is_short else known.path)
            return
        path = tree.whole_blocks(sequence[:-TOKEN_BYTES] if is_checkpoint else sequence)
        snapshots.use(path)
        snapshots.write_to_disk(path)
        for start in range(len(path) * BLOCK_TOKENS, contents.length, BLOCK_TOKENS):
            end = min(start + BLOCK_TOKENS, contents.length)
            if path and not snapshots.holds(path[-1]):
                return
            tokens = sequence[start * TOKEN_BYTES : end * TOKEN_BYTES]
            with_state = is_checkpoint and end == contents.length
            parent = tree.parent_after(path)
            path.append(self._block(contents, parent, start, tokens, with_state, state))
            yield
        if snapshots.holds(path[-1]):
            cutoff = last_message_start(job) if self._needs_checkpoints else last_message_end(job)
            for node in tree.replaced_by(path, cutoff):
                # A copy in RAM does not replace one on disk.
                if not ((is_short or path[-1].is_deferred) and node.is_on_disk):
                    snapshots.discard(node)

    def _block(
        self,
        contents: SlotContents,
        parent: str,
        start: int,
        tokens: bytes,
        with_state: bool,
        state: bytearray | None,
    ) -> BlockNode:
        job, end = contents.job, start + len(tokens) // TOKEN_BYTES
        owner = self._snapshots.tree.under(job.adapters, job.owner).owner
        next_token = next_token_of(job, end) if with_state else ANY_TOKEN
        name = block_name(parent, start, tokens, with_state, owner, next_token)
        if node := self._snapshots.tree.nodes.get(name):
            self._snapshots.use([node])
            is_due = is_for_disk(contents) and (job.is_warmup or not node.is_deferred)
            self._snapshots.write_to_disk([node] if is_due else [])
            return node
        message_end = last_message_end(job)
        if job.is_warmup or (with_state and job.checkpoints.get(end)):
            message_end = NEVER_REPLACED
        elif with_state:
            message_end = min(message_end, end)
        data = BlockData(
            self._kv.copy_cells(contents.slot, start, end),
            (state or self._kv.copy_state(contents.slot)) if with_state else bytearray(),
        )
        # Without its checkpoint, the blocks before it are of no use either.
        seconds = self._costs.seconds_per_token * (end if with_state else end - start)
        sizes = len(data.cells), len(data.state)
        ends = tuple(sorted(each for each in job.prompt_ends if start < each <= end))
        model = self._model_name
        block = Block(
            name,
            parent,
            start,
            tokens,
            message_end,
            seconds,
            *sizes,
            model,
            owner,
            ends,
            next_token,
        )
        is_deferred = is_for_disk(contents) and self._may_defer(job, block)
        node = self._snapshots.add(block, data, for_disk=is_for_disk(contents) and not is_deferred)
        node.is_deferred = is_deferred
        return node

    def _may_defer(self, job: Job, block: Block) -> bool:
        """Whether a follow-up's checkpoint can stay in RAM, as one just before it is on disk."""
        is_follow_up = block.is_checkpoint and job.cached and block.message_end != NEVER_REPLACED
        if not (is_follow_up and self._snapshots.has_ram_for(block)):
            return False
        tree = self._snapshots.tree.under(job.adapters, job.owner)
        return any(
            node.block.is_checkpoint
            and (node.is_on_disk or node.is_being_written)
            and block.end - node.block.end < _DISK_STRIDE
            for node in tree.prefixes_of(pack(job.tokens[: block.end]))
        )


def is_for_disk(contents: SlotContents) -> bool:
    """Less than a block is quick to compute again, unless it has an image."""
    job = contents.job
    least = min(BLOCK_TOKENS, job.spans[0].end) if job.spans else BLOCK_TOKENS
    return contents.length >= (1 if job.is_warmup else least)
