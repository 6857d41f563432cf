"""The scheduler's property test, with a draft's cache beside the main one."""

from types import SimpleNamespace
from unittest.mock import patch

from hypothesis import given, settings
from hypothesis import strategies as st

from puna.engine.costs import WidthCosts
from puna.engine.kv_slots import Rewind, SlotContents
from puna.engine.speculation import proposers, speculator
from puna.engine.speculation.draft import Draft
from puna.engine.speculation.policy import Policy
from puna.llama.draft_context import Guess
from tests.engine.fake_kv import Rig, expected_tokens, next_token
from tests.engine.test_scheduler_properties import actions, play

OPENING, TAIL = 2, 12


class FakeDraft:
    """A context and its cache. Each cell is a token, with the owner that it came from."""

    is_heads = shares_cache = False
    batch_size, max_length, share_of_step = 16, 8192, 0.01

    def __init__(self, rig, slots, is_recurrent):
        self.kv, self.rig, self.is_recurrent = self, rig, is_recurrent
        self.main = SimpleNamespace(slots=slots, max_outputs=rig.max_outputs)
        self.model = SimpleNamespace(window=0, needs_checkpoints=is_recurrent)
        self.capacity = 32 * slots
        self.lanes = [[] for _ in range(2 * slots)]

    def oldest_position(self, slot):
        return 0

    def trim(self, slot, length):
        assert not self.is_recurrent or length in (0, len(self.lanes[slot]))
        del self.lanes[slot][length:]

    def share(self, source, slot, length):
        assert not self.lanes[slot], "seq_cp needs an empty target"
        self.lanes[slot] = self.lanes[source][:length]

    def read(self, run):
        job, lane = self._job_of(run), self.lanes[run.slot]
        assert run.position == len(lane), "positions must follow each other"
        assert all(owner == job.owner for _, owner in lane)
        assert all(isinstance(token, int) for token in run.tokens), "it sees no image"
        lane += [(token, job.owner) for token in run.tokens]
        assert len({id(cell) for lane in self.lanes for cell in lane}) <= self.capacity, "no room"

    def guess(self, runs):
        guesses = []
        for run in runs:
            self.read(run)
            job, held = self._job_of(run), [token for token, _ in self.lanes[run.slot]]
            text = job.tokens + self.rig.guessed.setdefault(job, [])
            is_held = (
                held == text[:opening] + text[len(text) - len(held) + opening :]
                for opening in range(min(OPENING + 1, len(held)))
            )
            assert any(is_held), "it must hold the start and the end of the reply so far"
            token = next_token(text) if len(text) % 5 else 9
            self.rig.guessed[job].append(token)
            guesses.append(Guess(token, 0.95, ()))
        return guesses

    def _job_of(self, run):
        running = self.rig.scheduler.running
        return next(job for job, slot in running.items() if slot == run.slot % self.main.slots)


class DraftingRig(Rig):
    def __init__(self, is_recurrent_draft, **setup):
        super().__init__(**setup)
        self.draft = FakeDraft(self, setup["slots"], is_recurrent_draft)
        policy = Policy(WidthCosts(1), setup["rewind"])
        self.speculator = speculator.Speculator(policy, lambda: self.draft)
        self.guessed, self.sampled = {}, []
        apply, admit = self.kv.apply, self.scheduler.admit

        def apply_to_both(edit):
            self.speculator.follow(edit)
            apply(edit)

        def admit_to_both(oldest):
            admitted = admit(oldest)
            self._sync()
            for job in admitted:
                slot = self.scheduler.running[job]
                self.speculator.on_admit(slot, job, self.scheduler.computed(job))
                assert len(self.draft.lanes[slot]) <= self.scheduler.computed(job)

        self.kv.apply, self.scheduler.admit = apply_to_both, admit_to_both

    def step(self):
        self.guessed, self.sampled = {}, []
        super().step()
        running, computed = self.scheduler.running, self.scheduler.computed
        for slot, cells in enumerate(self.kv.sequences):
            assert cells or not self.draft.lanes[slot], "it must forget what the main cache has"
        if jobs := [job for job in self.sampled if job in running]:
            self.speculator.improve_drafts(
                [SlotContents(running[job], job, computed(job), False) for job in jobs]
            )

    def _sample(self, run, histories):
        super()._sample(run, histories)
        job = run.job
        job.guess_limit, job.left = None, self.lengths[job] - job.generated
        job.draft = Draft(room=min(8, job.left - 1))
        self.sampled.append(job)


@settings(max_examples=200)
@given(
    script=st.lists(actions, min_size=5, max_size=30),
    slots=st.integers(1, 4),
    capacity=st.integers(8, 150),
    ceiling=st.sampled_from([0, 120, 10_000]),
    rewind=st.sampled_from([Rewind(), Rewind(window=4), Rewind(recurrent=True, kept_states=3)]),
    is_recurrent_draft=st.booleans(),
)
def test_the_drafts_cache_follows_the_main_one_whatever_happens(script, **setup):
    with (
        patch.object(proposers, "_OPENING", OPENING),
        patch.multiple(speculator, _MIN_TAIL=TAIL, _MAX_TAIL=TAIL),
        patch.object(speculator._Round, "should_go_on", lambda self, *_, **__: self.length < 3),
    ):
        jobs = play(DraftingRig(**setup), script)
    for job in jobs:
        assert job.tokens == expected_tokens(job.tokens[: job.prompt_length], job.generated)
