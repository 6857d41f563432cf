"""A long prompt holds up neither running replies nor a cancellation, and is cheap to save."""

import pytest

from puna.engine.costs import StepCosts
from tests.engine.fake_kv import Rig
from tests.support.random_gguf import ARCHITECTURES, WINDOW, prompt
from tests.support.scripted_gguf import EOS

PLENTY = 2**30


def chat(*turns):
    return [token for turn in turns for token in (*turn, EOS)] + [5, 6, 7]


@pytest.mark.parametrize(
    ("step", "per_token"), [(0.015, 0.0013), (0.04, 0.012), (0.1, 0.023), (0.6, 0.12), (0.01, 1e-4)]
)
def test_a_running_reply_waits_under_four_steps_or_half_a_second(step, per_token):
    costs = StepCosts(per_token)
    rig, gaps = Rig(costs=costs), []
    rig.submit([1, 2], length=999)
    rig.step()
    long = rig.submit([7] * 2000)
    while long not in rig.outcomes:
        gaps.append(0)
        for (run,) in rig.step().batches:
            seconds = step + per_token * (len(run.tokens) - 1)
            costs.record(len(run.tokens), seconds, is_prefill=run.is_prefill)
            gaps[-1] += seconds
    assert max(gaps) < max(4 * step, 0.5)
    assert sum(gaps) < 4 * 2000 * per_token + 1, "the prompt should not starve"


def test_with_no_reply_running_a_chunk_fills_its_time():
    costs = StepCosts(0.001, chunk_seconds=4)
    assert costs.chunk_size(beside_decode=False) == 3968
    costs.record(512, 60, is_prefill=True)
    assert costs.chunk_size(beside_decode=False) == 32


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_cancelled_chunk_stops_and_leaves_what_came_before(
    new_engine, assert_as_alone, monkeypatch, architecture
):
    monkeypatch.setattr(StepCosts, "seconds_for", lambda *_: 60)
    engine, tokens = new_engine(architecture), prompt(1, 1200)
    beside = engine.submit(prompt(2, 600), 3)
    engine.drain()
    engine.submit(tokens)
    engine.engine.step()
    engine.engine.interrupt(1)
    engine.engine.step()
    assert engine.engine.cancel(1).prefilled == 512
    for again, least in ((tokens, 512), ([*prompt(2, 600), *beside.tokens, 9], 602)):
        outcome = engine.run(again)
        assert outcome.finish.counts.cached == least
        assert_as_alone(outcome, again, architecture)


@pytest.mark.parametrize("cells", [512, 8192])
def test_slots_that_share_a_prefix_do_not_fill_a_compact_window(new_engine, assert_as_alone, cells):
    engine = new_engine("gemma2", cells=cells, ceiling=8192, slots=4)
    shared = prompt(0, 10 * WINDOW)
    prompts = [shared + prompt(seed, 700) for seed in range(1, 9)]
    outcomes = [engine.submit(tokens, 20) for tokens in prompts]
    engine.drain()
    assert engine.context.has_compact_window
    assert [each.finish.counts.cached for each in outcomes[1:4]] == [len(shared)] * 3
    for outcome, tokens in zip(outcomes, prompts, strict=True):
        assert_as_alone(outcome, tokens, "gemma2")


def test_a_window_costs_no_more_in_a_larger_cache(new_engine):
    def size(cells):
        buffers = new_engine("gemma2", cells=cells).context.buffers
        return sum(buffer.size for buffer in buffers if buffer.purpose == "KV")

    # One of its two layers sees everything.
    assert size(65536) == pytest.approx(65536 * 256, rel=0.03)


def test_a_checkpoint_has_its_window_once(new_engine):
    engine = new_engine("gemma2", ram=PLENTY)
    engine.run(chat(prompt(1, 99)), 1)
    while engine.engine.cache.save_some() is not None:
        pass
    (block,) = (node.block for node in engine.snapshots.tree.nodes.values())
    cell = block.state_size / WINDOW
    assert block.cells_size == pytest.approx(100 * cell, rel=0.05)


@pytest.mark.parametrize("architecture", ["gemma2", "jamba"])
def test_a_checkpoint_copies_no_cells_in_its_step(
    new_engine, assert_as_alone, monkeypatch, architecture
):
    engine, turns = new_engine(architecture, ram=PLENTY), [prompt(1, 1500), prompt(2, 90)]
    with monkeypatch.context() as patch:
        patch.delattr(type(engine.context.kv), "copy_cells")
        assert engine.run(chat(*turns), 40).error is None
    edited = chat(turns[0], [9, 9])
    outcome = engine.run(edited)
    assert outcome.finish.counts.cached == 1501
    assert_as_alone(outcome, edited, architecture)


def test_short_turns_write_few_checkpoints_and_an_unload_writes_the_last(new_engine, monkeypatch):
    monkeypatch.setattr("puna.engine.prefix_cache.saver._PAUSE_SECONDS", 0)
    engine, tokens, written = new_engine("jamba", ram=PLENTY, disk=PLENTY), chat(prompt(0, 300)), []
    write = engine.snapshots.disk.write
    engine.snapshots.disk.write = lambda block, data: written.append(block) or write(block, data)
    for turn in range(1, 21):
        tokens += engine.run(tokens, 5).tokens + chat([], prompt(turn, 5))
        while engine.engine.cache.save_some() is not None:
            pass
    assert sum(block.is_checkpoint for block in written) <= 4
    engine.engine.cache.flush()
    after = new_engine("jamba", disk=PLENTY).run(tokens)
    assert after.finish.counts.cached == len(tokens) - 11
