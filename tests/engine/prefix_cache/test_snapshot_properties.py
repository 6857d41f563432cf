"""Random conversations, evictions, damage and restarts, on real llama.cpp and a real disk."""

import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from puna.snapshots.blocks import BLOCK_TOKENS, pack
from tests.support.random_gguf import ARCHITECTURES, prompt
from tests.support.scripted_gguf import EOS

LONGEST = 900
PLENTY = 2**30
turns = st.tuples(
    st.just("turn"),
    st.integers(0, 3),  # of which chat,
    st.sampled_from([1.0, 1.0, 1.0, 0.9, 0.5, 0.0]),  # keeping this share of it,
    st.sampled_from([0, 1, 30, 120, 254, 300]),  # and adding so many tokens
    st.sampled_from(["all", "all", "all", "all", "read-only", "off"]),
)
actions = st.one_of(
    turns,
    turns.map(tuple),
    st.tuples(st.just("wait")),
    st.tuples(st.just("warm"), st.integers(0, 3), st.sampled_from([1, 100, 256, 281, LONGEST])),
    st.tuples(st.sampled_from(["wait", "flush", "kill", "unload"])),
    st.tuples(st.sampled_from(["step", "cancel", "damage", "delete"]), st.integers(0, 9)),
)


class World:
    def __init__(self, new_engine, home, setup):
        self.start = lambda: new_engine(home=home, **setup)
        self.bench, self.home, self.setup = self.start(), home, setup
        self.chats = [[*prompt(0, 280), EOS] for _ in range(4)]
        self.asked = []
        self.is_tampered_with = False

    def files(self):
        return sorted(self.home.glob("cache/**/*.kv"))

    def turn(self, chat, share, added, cache_use):
        old = self.chats[chat]
        new = prompt(len(self.asked), added)
        tokens = [*old[: min(int(len(old) * share), LONGEST - added)], *new, EOS, 5, 6]
        outcome = self.bench.submit(tokens, 5, request={"cache_use": cache_use, "draft_limit": 3})
        self.chats[chat] = list(tokens)
        self.asked.append((chat, tokens, outcome))

    def warm(self, chat, length):
        if self.setup["disk"] == PLENTY and not self.is_tampered_with:
            tokens = [*self.chats[chat][:length], 5]
            self.bench.submit(tokens, 1, request={"is_warmup": True})
            self.wait()
            while not self.bench.engine.cache.keep(tokens, pin=bool(chat % 2)):
                self.bench.snapshots.finish_disk_tasks()

    def step(self, count):
        for _ in range(count):
            self.bench.engine.step()
            self.bench.engine.cache.save_some()

    def wait(self):
        self.bench.drain()
        for chat, tokens, outcome in self.asked:
            if outcome.finish and self.chats[chat] == tokens:
                self.chats[chat] += outcome.tokens

    def cancel(self, which):
        self.bench.engine.cancel(len(self.bench.outcomes) - 1 - which % 2)

    def flush(self):
        self.bench.engine.cache.flush()

    def kill(self):
        self.bench.close()
        self.bench = self.start()

    def unload(self):
        self.wait()
        self.flush()
        self.kill()

    def damage(self, which):
        for path in self.files()[which::3][:1]:
            data = bytearray(path.read_bytes())
            data[len(data) * which // 10] ^= 1
            path.write_bytes(data)
            self.is_tampered_with = True

    def delete(self, which):
        for path in self.files()[which::3][:1]:
            path.unlink()
            self.is_tampered_with = True

    def check_the_books(self):
        snapshots = self.bench.snapshots
        snapshots.finish_disk_tasks()
        nodes = snapshots.tree.nodes
        in_ram = sum(node.block.size for node in nodes.values() if node.data)
        assert snapshots.ram_bytes == in_ram <= self.setup["ram"]
        on_disk = {path.stem: path.stat().st_size for path in self.files()}
        assert sum(on_disk.values()) <= self.setup["disk"]
        if not self.is_tampered_with:
            assert on_disk == {name: n.block.size for name, n in nodes.items() if n.is_on_disk}
        for node in nodes.values():
            assert node.data or node.is_on_disk
            assert node.block.start % BLOCK_TOKENS == 0
            assert node.block.start == 0 or nodes[node.block.parent].block.end == node.block.start
        scheduler = self.bench.engine.scheduler
        kv_slots = scheduler.kv_slots
        assert (
            kv_slots.used
            == kv_slots.cells_of(list(range(len(kv_slots.tokens))))
            <= scheduler.capacity
        )
        for slot, job, length, _ in scheduler.savable_slots():
            assert pack(kv_slots.tokens[slot]) == pack(job.tokens[:length])


@settings(max_examples=60)
@given(
    script=st.lists(actions, min_size=12, max_size=30),
    architecture=st.sampled_from(ARCHITECTURES),
    slots=st.integers(1, 3),
    cells=st.sampled_from([1024, 2048]),
    ram=st.sampled_from([0, 300_000, PLENTY]),
    disk=st.sampled_from([0, 500_000, PLENTY, PLENTY]),
)
def test_the_books_balance_and_no_reply_changes(new_engine, assert_as_alone, script, **setup):
    with tempfile.TemporaryDirectory() as home:
        world = World(new_engine, Path(home), setup)
        for action, *details in [*script, ["wait"], ["flush"]]:
            getattr(world, action)(*details)
            world.check_the_books()
        world.bench.close()
    for _, tokens, outcome in world.asked:
        assert outcome.error is None
        if outcome.finish and outcome.finish.counts.cached:
            assert_as_alone(outcome, tokens, setup["architecture"])
