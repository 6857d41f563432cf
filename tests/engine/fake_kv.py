"""A KV cache of Python objects that fails wherever llama.cpp would fail, or be silently wrong."""

from dataclasses import dataclass

from puna.engine.ledger import Share
from puna.engine.prefixes import Rewind
from puna.engine.scheduler import Job, Scheduler


@dataclass(frozen=True, eq=False)
class Cell:
    history: tuple[int, ...]  # every token that went into it


def next_token(history):
    return hash(tuple(history)) % 3


def expected_tokens(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens


class FakeKv:
    def __init__(self, slots, capacity, rewind):
        self.sequences = [[] for _ in range(slots)]
        self.oldest = [0] * slots
        self.capacity = capacity
        self.rewind = rewind

    @property
    def used(self):
        return len({cell for cells in self.sequences for cell in cells})

    def apply(self, edit):
        source = edit.source if isinstance(edit, Share) else edit.slot
        if isinstance(edit, Share):
            assert not self.sequences[edit.slot], "seq_cp needs an empty target"
        cells = self.sequences[source]
        assert edit.length <= len(cells)
        if self.rewind.recurrent:
            assert edit.length in (0, len(cells)), "a recurrent state cannot go back"
        self.sequences[edit.slot] = cells[: edit.length]
        self.oldest[edit.slot] = self.oldest[source] if edit.length else 0

    def compute(self, run):
        """Gives the tokens that the run's logits depend on."""
        cells, window = self.sequences[run.slot], self.rewind.window
        assert run.position == len(cells), "positions must follow each other"
        if window:
            assert self.oldest[run.slot] <= max(0, run.position - window + 1), "the window is gone"
        for token in run.tokens:
            cells.append(Cell((*(cells[-1].history if cells else ()), token)))
        if window:
            self.oldest[run.slot] = max(self.oldest[run.slot], len(cells) - window - 1)
        assert self.used <= self.capacity, "no room"
        return cells[-1].history


class Rig:
    """The engine's loop, around a scheduler and a fake cache that may grow up to `ceiling`."""

    def __init__(self, *, slots=4, capacity=10_000, ceiling=0, batch_size=512, rewind=None):
        rewind = rewind or Rewind()
        self.scheduler = Scheduler(
            slots=slots, capacity=capacity, batch_size=batch_size, rewind=rewind
        )
        self.kv = FakeKv(slots, capacity, rewind)
        self.ceiling, self.batch_size = ceiling, batch_size
        self.lengths, self.outcomes = {}, {}
        self.computed = 0

    def submit(self, prompt, length=1, chunk_limit=512):
        job = Job(len(self.lengths), list(prompt), chunk_limit)
        self.lengths[job] = length
        self.scheduler.add(job)
        return job

    def cancel(self, job, *, keep=True):
        if job not in self.outcomes:
            self.scheduler.remove(job, keep=keep)
            self.outcomes[job] = "cancelled"

    def step(self):
        plan = self.scheduler.schedule(self.kv.oldest.__getitem__)
        for edit in plan.edits:
            self.kv.apply(edit)
        if plan.demand:
            assert plan.demand.wanted > plan.demand.capacity == self.kv.capacity
            assert plan.demand.essential <= plan.demand.wanted
            cells = max(self.kv.capacity, min(plan.demand.wanted, self.ceiling))
            self.scheduler.capacity = self.kv.capacity = cells
        if plan.starved:
            self.outcomes[plan.starved] = "starved"
        for batch in plan.batches:
            self._run(batch)
        self._check_the_books()
        return plan

    def drain(self, most_steps=20_000):
        for _ in range(most_steps):
            if not self.scheduler.has_work:
                return
            self.step()
        raise AssertionError("the scheduler makes no progress")

    def _run(self, batch):
        (width,) = {len(run.tokens) for run in batch}
        assert 0 < width * len(batch) <= max(self.batch_size, len(self.kv.sequences))
        assert len({run.slot for run in batch}) == len(batch)
        for run in batch:
            assert width <= run.job.chunk_limit
            history = self.kv.compute(run)
            self.scheduler.advance(run)
            self.computed += width
            if run.wants_logits:
                run.job.tokens.append(next_token(history))
                if run.job.generated == self.lengths[run.job]:
                    self.scheduler.remove(run.job)
                    self.outcomes[run.job] = "done"

    def _check_the_books(self):
        ledger = self.scheduler.ledger
        assert ledger.used == self.kv.used == ledger.cells_of(list(range(len(ledger.tokens))))
        held = [list(cells[-1].history) if cells else [] for cells in self.kv.sequences]
        assert ledger.tokens == held
