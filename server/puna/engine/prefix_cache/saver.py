"""Copies what the slots hold into snapshots, a block at a time, when that costs the least.
Checkpoints go where a later prompt is likely to resume.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from puna.engine.job import Job
from puna.engine.kv_slots import SlotContents
from puna.engine.prefix_cache.block_tree import BlockNode
from puna.engine.prefix_cache.tiers import Snapshots
from puna.engine.speculative import StepCosts
from puna.llama.context import Context
from puna.messages.generate import Adapter
from puna.snapshots.blocks import (
    ANY_TOKEN,
    BLOCK_TOKENS,
    LASTING,
    TOKEN_BYTES,
    Block,
    BlockData,
    block_name,
    pack,
)

SHORTEST_CHECKPOINT = 64  # tokens that it must save, to be worth a copy of the state
_LONGEST_OPENER = 24  # tokens with which a template starts the reply

# Saving waits for a pause in the requests, but for no longer than the second figure.
_PAUSE_SECONDS, _PATIENCE_SECONDS = 0.25, 4
_SHARE_OF_BUSY_TIME = 0.1
_LONGEST_STALL_SECONDS = 0.1  # of running replies, for a slot that is about to be lost
_WORTH_SAVING = 32  # new tokens, in a sequence too short for the disk
_MOST_RETRIES = 3  # or two idle workers could evict each other's blocks for ever


def last_message_end(job: Job) -> int:
    """The end of the last message. The next turn repeats all before it, but often not the rest."""
    last = job.prompt_length - 1
    if job.turn_ends and last - job.turn_ends[-1] <= _LONGEST_OPENER and not job.is_lasting:
        return min(job.turn_ends[-1], last)
    return last


def last_message_start(job: Job) -> int:
    """The start of the last message, which an edit goes back to. Nothing earlier is needed."""
    stem = last_message_end(job)
    return next((end for end in reversed(job.turn_ends) if end < stem), job.cached)


def next_token_of(job: Job, position: int) -> int:
    """A checkpoint before a prompt's last token serves only a match with the whole prompt.

    Otherwise the cached count would confirm a guess that is one token short.
    """
    is_open = position in (*job.prompt_ends, job.round_down(position))
    if is_open or position <= job.public_length or position + 1 not in job.prompt_ends:
        return ANY_TOKEN
    return job.tokens[position]


def checkpoints_for(job: Job, position: int, branch: int) -> dict[int, bool]:
    """For a job that resumes at `position`, and parts from all known sequences at `branch`."""
    stem = last_message_end(job)
    wanted = {last_message_start(job): False, stem: job.is_lasting}
    if job.turn_ends and job.turn_ends[0] < stem:
        wanted[job.turn_ends[0]] = True  # the system prompt
    if position + SHORTEST_CHECKPOINT <= branch < stem:
        wanted[branch] = True
    least = 1 if job.is_lasting else SHORTEST_CHECKPOINT
    possible = {job.boundary(end): is_lasting for end, is_lasting in wanted.items()}
    return {end: is_lasting for end, is_lasting in possible.items() if end >= max(position, least)}


@dataclass(slots=True)
class _PendingSave:
    """The saving that one holding needs."""

    slot_contents: SlotContents
    since: float
    steps: Iterator[None] | None  # None once it is paid
    retries: int = 0  # after blocks were found gone from the disk


class Saver:
    def __init__(
        self, context: Context, snapshots: Snapshots, costs: StepCosts, model_name: str
    ) -> None:
        self._costs = costs
        self._kv = context.kv
        self._snapshots = snapshots
        self._model_name = model_name
        self._needs_checkpoints = context.model.needs_checkpoints
        self._pending_saves: dict[int, _PendingSave] = {}
        self._losses = 0
        self._credit = 0.0
        self._saved_at = self._busy_at = time.monotonic()

    def save_some(self, all_slot_contents: list[SlotContents], is_busy: bool) -> float | None:
        """Save a little, if any is due. Gives the seconds until more is, or None for never."""
        now = time.monotonic()
        self._review(all_slot_contents, now)
        if is_busy:
            self._busy_at = now
        # A debit is carried over, but no credit: that would be spent in one long stall.
        self._credit = min(self._credit, 0) + _SHARE_OF_BUSY_TIME * (now - self._saved_at)
        delay = None
        for pending in sorted(
            self._pending_saves.values(), key=lambda d: (not d.slot_contents.is_idle, d.since)
        ):
            if pending.steps:
                wait = min(pending.since + _PATIENCE_SECONDS, self._busy_at + _PAUSE_SECONDS) - now
                delay = max(0, wait if delay is None else min(delay, wait))
                if wait <= 0 and not self._work_on(pending, is_busy):
                    break
        self._saved_at = time.monotonic()
        return delay

    def note_work(self) -> None:
        self._busy_at = time.monotonic()

    def is_saving(self, tokens: list[int], adapters: tuple[Adapter, ...]) -> bool:
        """Whether this lasting prompt has blocks yet to be copied."""
        jobs = (
            pending.slot_contents.job for pending in self._pending_saves.values() if pending.steps
        )
        own = (job for job in jobs if job.is_lasting and job.adapters == adapters)
        return any(job.tokens[: len(tokens)] == tokens for job in own)

    def save(self, slot_contents: SlotContents, *, is_hurried: bool = False) -> None:
        """Save all of a holding now."""
        deadline = time.monotonic() + _LONGEST_STALL_SECONDS
        for _ in self._steps(slot_contents):
            if is_hurried and (time.monotonic() > deadline or self._snapshots.is_backed_up):
                return
            if self._snapshots.is_backed_up:
                self._snapshots.finish_disk_tasks()

    def checkpoint(self, slot: int, job: Job, position: int) -> None:
        """Save a running job's sequence, which must end at `position`, with its state."""
        self.save(SlotContents(slot, job, position, is_idle=True))

    def _review(self, all_slot_contents: list[SlotContents], now: float) -> None:
        old, has_lost = self._pending_saves, self._losses != self._snapshots.losses
        self._pending_saves, self._losses = {}, self._snapshots.losses
        for slot_contents in all_slot_contents:
            if not slot_contents.is_idle:  # its last block is still growing
                slot_contents = slot_contents._replace(
                    length=slot_contents.length // BLOCK_TOKENS * BLOCK_TOKENS
                )
            if not is_for_disk(slot_contents):
                continue
            pending = old.get(slot_contents.slot)
            if not pending or pending.slot_contents != slot_contents:
                since = pending.since if pending and pending.steps else now
                pending = _PendingSave(
                    slot_contents,
                    0 if slot_contents.job.is_lasting else since,
                    self._steps(slot_contents),
                )
            elif has_lost and pending.retries < _MOST_RETRIES:
                pending = _PendingSave(
                    slot_contents, pending.since, self._steps(slot_contents), pending.retries + 1
                )
            self._pending_saves[slot_contents.slot] = pending

    def _work_on(self, pending: _PendingSave, is_busy: bool) -> bool:
        """Whether there is time left for another."""
        while pending.steps and (self._credit > 0 or not is_busy):
            if self._snapshots.is_backed_up:
                return False
            started = time.monotonic()
            if next(pending.steps, False) is False:
                pending.steps = None
            if not is_busy:
                return False  # a request may have come meanwhile
            self._credit -= time.monotonic() - started
        return self._credit > 0

    def _steps(self, slot_contents: SlotContents) -> Iterator[None]:
        """Pauses after each block. Gives up if there is no room for one."""
        snapshots, job = self._snapshots, slot_contents.job
        tree = snapshots.tree.under(job.adapters, job.owner)
        sequence = pack(job.tokens[: slot_contents.length])
        known = tree.longest_prefix(sequence, job.round_down)
        is_checkpoint = slot_contents.is_idle and self._needs_checkpoints
        is_short = not is_for_disk(slot_contents)
        if (
            is_short
            and slot_contents.length - (not is_checkpoint and known.position) < _WORTH_SAVING
        ):
            return
        if known.position == slot_contents.length and not self._needs_checkpoints:
            snapshots.use(known.path)
            snapshots.write_to_disk([] if is_short else known.path)
            return
        path = tree.whole_blocks(sequence[:-TOKEN_BYTES] if is_checkpoint else sequence)
        snapshots.use(path)
        snapshots.write_to_disk(path)
        for start in range(len(path) * BLOCK_TOKENS, slot_contents.length, BLOCK_TOKENS):
            end = min(start + BLOCK_TOKENS, slot_contents.length)
            if path and not snapshots.holds(path[-1]):
                return
            tokens = sequence[start * TOKEN_BYTES : end * TOKEN_BYTES]
            with_state = is_checkpoint and end == slot_contents.length
            path.append(
                self._block(slot_contents, tree.parent_after(path), start, tokens, with_state)
            )
            yield
        if snapshots.holds(path[-1]):
            horizon = last_message_start(job) if self._needs_checkpoints else last_message_end(job)
            for node in tree.replaced_by(path, horizon):
                if not (is_short and node.is_on_disk):  # RAM is no replacement for the disk
                    snapshots.discard(node)

    def _block(
        self, slot_contents: SlotContents, parent: str, start: int, tokens: bytes, with_state: bool
    ) -> BlockNode:
        job, end = slot_contents.job, start + len(tokens) // TOKEN_BYTES
        owner = self._snapshots.tree.under(job.adapters, job.owner).owner
        next_token = next_token_of(job, end) if with_state else ANY_TOKEN
        name = block_name(parent, start, tokens, with_state, owner, next_token)
        if node := self._snapshots.tree.nodes.get(name):
            self._snapshots.use([node])
            self._snapshots.write_to_disk([node] if is_for_disk(slot_contents) else [])
            return node
        stem = last_message_end(job)
        if job.is_lasting or (with_state and job.checkpoints.get(end)):
            stem = LASTING
        elif with_state:
            stem = min(stem, end)
        contents = BlockData(
            self._kv.copy_cells(slot_contents.slot, start, end),
            self._kv.copy_state(slot_contents.slot) if with_state else bytearray(),
        )
        # Without its checkpoint, the blocks before it are of no use either.
        seconds = self._costs.seconds_per_token * (end if with_state else end - start)
        sizes = len(contents.cells), len(contents.state)
        ends = tuple(sorted(each for each in job.prompt_ends if start < each <= end))
        block = Block(
            name,
            parent,
            start,
            tokens,
            stem,
            seconds,
            *sizes,
            self._model_name,
            owner,
            ends,
            next_token,
        )
        return self._snapshots.add(block, contents, for_disk=is_for_disk(slot_contents))


def is_for_disk(slot_contents: SlotContents) -> bool:
    """Less than a block is quick to compute again, unless it has an image."""
    job = slot_contents.job
    least = min(BLOCK_TOKENS, job.spans[0].end) if job.spans else BLOCK_TOKENS
    return slot_contents.length >= (1 if job.is_lasting else least)
