"""Prompts that come back from RAM or disk, on real llama.cpp. A reply is always a cold run's."""

import errno
import os
import shutil
import stat

import llama_cpp
import pytest

from puna.errors import PunaError
from puna.snapshots import disk_store
from puna.snapshots.blocks import BLOCK_TOKENS
from tests.support.random_gguf import ARCHITECTURES, POISON, prompt
from tests.support.scripted_gguf import EOS

PLENTY = 2**30
DOCUMENT = prompt(1, 700)
OPENER = [5, 6, 7]
every_architecture = pytest.mark.parametrize("architecture", ARCHITECTURES)


def chat(*turns):
    return [token for turn in turns for token in (*turn, EOS)] + OPENER


def source(outcome):
    return outcome.finish.counts.cached, outcome.finish.counts.cached_from


@pytest.fixture
def files(tmp_path):
    return lambda: sorted(tmp_path.glob("cache/**/*.kv"))


@pytest.fixture
def size(files):
    return lambda: sum(path.stat().st_size for path in files())


@pytest.fixture
def once(new_engine):
    """Starts a worker, answers a prompt, and unloads."""

    def run(tokens, architecture="llama", length=12, request=None, **setup):
        engine = new_engine(architecture, **{"disk": PLENTY, **setup})
        outcome = engine.run(tokens, length, request=request)
        engine.engine.cache.flush()
        engine.close()
        return outcome

    return run


@every_architecture
def test_an_exact_match_is_right_on_every_rerun(once, assert_as_alone, architecture):
    once(DOCUMENT, architecture)
    for _ in range(3):
        outcome = once(DOCUMENT, architecture)
        assert source(outcome) == (699, "disk")
        assert_as_alone(outcome, DOCUMENT, architecture)


@pytest.mark.parametrize("flash_attention", [True, False])
@pytest.mark.parametrize("shared", [100, 255, 256, 257, 288, 512, 650])
def test_nothing_of_the_old_continuation_leaks_into_a_partial_match(
    once, assert_as_alone, shared, flash_attention
):
    once(DOCUMENT, flash_attention=flash_attention)
    for tokens in ([*DOCUMENT[:shared], POISON + 1, 9], DOCUMENT[: shared + 1]):
        outcome = once(tokens, flash_attention=flash_attention)
        assert outcome.finish.counts.cached >= shared // 32 * 32
        assert_as_alone(outcome, tokens)


@every_architecture
def test_a_chat_resumes_at_its_reply_its_last_message_and_its_system_prompt(
    once, assert_as_alone, architecture
):
    turns = [prompt(seed, length) for seed, length in enumerate((300, 90, 80, 100))]
    first = chat(*turns)
    reply = once(first, architecture).tokens
    for tokens, least in (
        (chat(*turns[:3], [9, 9]), 473),
        (chat(turns[0], [9, 9]), 301),
        ([*first, *reply, *chat([], [9, 9])], len(first) + 11),
    ):
        outcome = once(tokens, architecture, request={"cache_use": "read-only"})
        assert source(outcome) == (least, "disk")
        assert_as_alone(outcome, tokens, architecture)


@pytest.mark.parametrize("architecture", ARCHITECTURES[1:])
def test_where_prompts_part_gets_a_checkpoint(once, assert_as_alone, architecture):
    prompts = [[*DOCUMENT, POISON + question, *prompt(question, 40)] for question in (1, 2, 3)]
    outcomes = [once(tokens, architecture) for tokens in prompts]
    assert [outcome.finish.counts.cached for outcome in outcomes] == [0, 0, 672]
    assert_as_alone(outcomes[2], prompts[2], architecture)


@every_architecture
def test_prompts_that_arrive_together_read_their_prefix_once(
    new_engine, assert_as_alone, architecture
):
    engine = new_engine(architecture, slots=3, ram=PLENTY)
    prompts = [[*DOCUMENT, POISON + question, 9] for question in range(1, 6)]
    outcomes = [engine.submit(tokens) for tokens in prompts]
    engine.drain()
    assert [outcome.finish.counts.cached for outcome in outcomes] == [0, 672, 672, 672, 672]
    for outcome, tokens in zip(outcomes, prompts, strict=True):
        assert_as_alone(outcome, tokens, architecture)


@every_architecture
def test_a_chat_that_lost_its_slot_comes_back_from_ram(
    new_engine, assert_as_alone, files, architecture
):
    engine = new_engine(architecture, slots=1, ram=PLENTY)
    for tokens in (DOCUMENT, prompt(2, 100), prompt(3, 400)):
        engine.run(tokens)
    for tokens in (DOCUMENT, prompt(2, 100)):
        outcome = engine.run(tokens)
        assert source(outcome) == (len(tokens) - 1, "RAM")
        assert_as_alone(outcome, tokens, architecture)
    assert not files()


@every_architecture
def test_a_snapshot_loads_into_a_cache_with_no_cell_to_spare(once, assert_as_alone, architecture):
    tokens = DOCUMENT[:512]
    once(DOCUMENT if architecture == "llama" else tokens, architecture)
    outcome = once(tokens, architecture, length=1, cells=512)
    assert source(outcome) == (511, "disk")
    assert_as_alone(outcome, tokens, architecture)


@every_architecture
def test_a_growing_chat_replaces_its_older_snapshots(once, size, tmp_path, architecture):
    turns = [prompt(0, 260)]
    for turn in range(1, 9):
        turns += [prompt(turn, 40), prompt(-turn - 100, 30)]  # not the reply that it got
        assert once(chat(*turns), architecture).finish.counts.cached >= (turn > 1) * 72 * turn
    grown = size()
    shutil.rmtree(tmp_path / "cache")
    once(chat(*turns), architecture)
    assert grown <= 1.05 * size()


def test_chats_that_share_a_system_prompt_store_it_once_and_keep_their_own(once, size):
    once(chat(DOCUMENT[:512], [8]))
    alone = size()
    chats = [chat(DOCUMENT[:512], prompt(seed, 10 + seed)) for seed in range(4)]
    for tokens in chats:
        once(tokens)
    assert size() < 1.5 * alone
    assert [once(tokens).finish.counts.cached + 1 for tokens in chats] == list(map(len, chats))


DAMAGE = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[:-1],
    "longer": lambda data: data + b"\0",
    **{
        f"bit at {at}": lambda data, at=at: data[:at] + bytes([data[at] ^ 4]) + data[at:][1:]
        for at in (0, 9, 30, 41, 45, 50, 53, 60, 68, 71, 73, 90, 2000, -1)
    },
}


@pytest.mark.parametrize("architecture", ["llama", "jamba"])
def test_a_damaged_file_is_a_miss_and_is_removed(
    once, new_engine, assert_as_alone, files, capfd, architecture
):
    once(DOCUMENT, architecture)
    for name, damage in DAMAGE.items():
        spoiled = {path: damage(path.read_bytes()) for path in files()}
        for path, data in spoiled.items():
            path.write_bytes(data)
        outcome = once(DOCUMENT, architecture)
        assert outcome.finish.counts.cached == 0, name
        assert "removing the damaged snapshot" in capfd.readouterr().err
        assert not {path.read_bytes() for path in files()} & set(spoiled.values()), name
    assert_as_alone(outcome, DOCUMENT, architecture)
    assert source(once(DOCUMENT, architecture)) == (699, "disk")


def test_the_blocks_before_a_damaged_one_are_still_used(once, assert_as_alone, files):
    once(DOCUMENT)
    last = min(files(), key=lambda path: path.stat().st_size)
    last.write_bytes(DAMAGE["bit at -1"](last.read_bytes()))
    outcome = once(DOCUMENT)
    assert source(outcome) == (2 * BLOCK_TOKENS, "disk")
    assert_as_alone(outcome, DOCUMENT)


def test_a_snapshot_of_other_weights_is_not_believed_even_in_the_right_folder(once, files):
    once(DOCUMENT, identity="first")
    foreign = files()
    assert once(DOCUMENT, identity="second").finish.counts.cached == 0
    own = [path for path in files() if path not in foreign]
    for stranger, path in zip(foreign, own, strict=True):
        shutil.copy(stranger, path)
        shutil.copy(stranger, path.parent)
    assert once(DOCUMENT, identity="second").finish.counts.cached == 0
    assert files() == sorted(foreign + own)


@pytest.mark.parametrize(
    ("name", "value"),
    [("rope_freq_base", 5e5), ("rope_freq_scale", 0.5), ("yarn_beta_fast", 9)],
)
def test_a_snapshot_made_with_other_rope_settings_is_a_miss(once, monkeypatch, name, value):
    once(DOCUMENT)
    defaults = llama_cpp.llama_cpp.llama_context_default_params()
    setattr(defaults, name, value)
    monkeypatch.setattr(llama_cpp.llama_cpp, "llama_context_default_params", lambda: defaults)
    assert once(DOCUMENT).finish.counts.cached == 0


def test_a_snapshot_of_another_version_or_attention_is_a_miss(once, monkeypatch):
    once(DOCUMENT)
    assert once(DOCUMENT, flash_attention=False).finish.counts.cached == 0
    monkeypatch.setattr(llama_cpp, "__version__", "0.0.1")
    assert once(DOCUMENT).finish.counts.cached == 0


@every_architecture
def test_read_only_stores_nothing_and_off_uses_nothing(new_engine, files, architecture):
    engine = new_engine(architecture, ram=PLENTY, disk=PLENTY)
    longer = [*DOCUMENT, *prompt(2, 300)]

    def cached(tokens, cache_use):
        count = engine.run(tokens, request={"cache_use": cache_use}).finish.counts.cached
        engine.engine.cache.flush()
        return count

    assert [cached(DOCUMENT, use) for use in ("off", "read-only")] == [0, 0]
    assert (files(), engine.snapshots.ram_bytes) == ([], 0)
    assert cached(DOCUMENT, "all") == 0
    stored = files()
    assert cached(DOCUMENT, "off") == 0
    assert {cached(longer, "read-only"), cached(longer, "read-only")} <= {699, 700}
    assert files() == stored


def test_files_are_for_their_owner_alone(once, files):
    once(DOCUMENT)
    assert {stat.S_IMODE(path.stat().st_mode) for path in files()} == {0o600}
    assert stat.S_IMODE(files()[0].parent.stat().st_mode) == 0o700


def test_the_disk_limit_evicts_the_least_recently_used_of_any_model(once, size, files):
    once(DOCUMENT, identity="old")
    limit = int(2.3 * size())
    for path in files():
        os.utime(path, (0, 0))
    for identity in ("newer", "newest"):
        once(DOCUMENT, identity=identity, disk=limit)
        assert size() <= limit
    assert once(DOCUMENT, identity="newer", disk=limit).finish.counts.cached == 699
    assert once(DOCUMENT, identity="old", disk=limit).finish.counts.cached == 0


def test_of_a_prompt_larger_than_the_limit_the_start_is_kept(once, size):
    once(DOCUMENT, disk=200_000)
    assert 0 < size() <= 200_000
    assert once(DOCUMENT, disk=200_000).finish.counts.cached == BLOCK_TOKENS


@every_architecture
def test_a_pinned_prompt_outlasts_any_other(new_engine, once, size, architecture):
    engine = new_engine(architecture, disk=PLENTY)
    engine.run(DOCUMENT, 1, request={"is_warmup": True})
    while not engine.engine.cache.keep(DOCUMENT, pin=True):
        pass
    engine.close()
    limit = 2 * size()
    for seed in range(2, 7):
        once(prompt(seed, 700), architecture, disk=limit)
    assert size() <= limit
    assert source(once([*DOCUMENT[:-1], POISON + 1], architecture, disk=limit)) == (699, "disk")


def test_a_full_disk_costs_only_the_disk_cache(
    new_engine, assert_as_alone, monkeypatch, capfd, tmp_path
):
    def fail(file, *_):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    engine = new_engine(slots=1, ram=PLENTY, disk=PLENTY)
    with monkeypatch.context() as patch:
        patch.setattr(disk_store, "write_block", fail)
        engine.run(DOCUMENT, 1, request={"is_warmup": True})
        engine.engine.cache.flush()
        with pytest.raises(PunaError, match="No space left"):
            any(engine.engine.cache.keep(DOCUMENT, pin=True) for _ in iter(int, 1))
        engine.run(prompt(2, 300))
        outcome = engine.run(DOCUMENT)
        engine.engine.cache.flush()
    assert source(outcome) == (699, "RAM")
    assert_as_alone(outcome, DOCUMENT)
    assert capfd.readouterr().err.count("could not be saved to disk") == 1
    assert not [path for path in tmp_path.glob("cache/**/*") if path.is_file()]
    engine.engine.cache.flush()
    assert source(new_engine(disk=PLENTY).run(DOCUMENT)) == (699, "disk")


def test_files_removed_behind_a_workers_back_are_written_again(new_engine, tmp_path, files):
    engine = new_engine(disk=PLENTY)
    for _ in range(2):
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        engine.run(DOCUMENT)
        while engine.engine.cache.save_some() is not None:
            pass
        assert len(files()) == 3


def test_an_idle_worker_stops_saving_what_keeps_being_evicted(new_engine, monkeypatch):
    monkeypatch.setattr("puna.engine.prefix_cache.saver._PAUSE_SECONDS", 0)
    engine = new_engine(ram=PLENTY, disk=PLENTY)
    engine.run(DOCUMENT, 1)
    for _ in range(20):
        delay = engine.engine.cache.save_some()
        engine.snapshots.finish_disk_tasks()
        engine.snapshots.losses += 1  # to another worker, which is saving its own again too
    assert delay is None


def test_a_sequence_that_gave_nan_is_not_kept(new_engine, files):
    engine = new_engine("jamba", poisoned=True, ram=PLENTY, disk=PLENTY)
    assert engine.run(chat(DOCUMENT[:300], [POISON], DOCUMENT[:300])).error
    engine.engine.cache.flush()
    assert (files(), engine.snapshots.tree.nodes) == ([], {})


def test_nan_that_a_cancelled_prompt_left_on_disk_fails_no_other(new_engine, once):
    engine = new_engine(poisoned=True, disk=PLENTY)
    engine.submit([*DOCUMENT[:300], POISON, *DOCUMENT])
    engine.engine.step()  # in a wide batch, NaN reaches earlier tokens too
    engine.engine.cancel(0)
    engine.engine.cache.flush()
    engine.close()
    assert once([*DOCUMENT[:300], 9], poisoned=True).error is None


def warm(engine, tokens, *, pin=True):
    engine.run(tokens, 1, request={"is_warmup": True})
    while not engine.engine.cache.keep(tokens, pin=pin):
        engine.snapshots.finish_disk_tasks()


@every_architecture
def test_a_text_that_a_short_chat_left_in_ram_can_be_warmed(new_engine, once, architecture):
    engine, text = new_engine(architecture, slots=1, ram=PLENTY, disk=PLENTY), DOCUMENT[:100]
    for tokens in (chat(text, [8, 8]), prompt(2, 50)):
        engine.run(tokens)
    warm(engine, [*text, EOS, 9])
    assert source(once(chat(text, [10]), architecture)) == (101, "disk")


def test_a_pin_keeps_the_text_and_not_a_chat_about_it(new_engine, once):
    once([*DOCUMENT, 8, *prompt(2, 20)])
    engine = new_engine(disk=PLENTY)
    for _ in range(2):
        warm(engine, [*DOCUMENT, 9])
    assert [n.block.end for n in engine.snapshots.tree.nodes.values() if n.is_pinned] == [701]


def test_a_text_is_warmed_though_a_request_takes_its_slot_at_once(new_engine, once):
    engine, text = new_engine(slots=1, disk=PLENTY), DOCUMENT[:100]
    engine.submit([*text, 9], 1, request={"is_warmup": True})
    engine.run([*text, 8, 8])
    while not engine.engine.cache.keep([*text, 9], pin=True):
        pass
    assert source(once([*text, 10])) == (100, "disk")


@pytest.mark.parametrize("architecture", ["llama", "jamba"])
@pytest.mark.parametrize(("shared", "pin"), [(1, False), (700, True)])
def test_a_nan_does_not_cost_an_unrelated_or_a_pinned_prompt(
    new_engine, once, architecture, shared, pin
):
    engine = new_engine(architecture, poisoned=True, disk=PLENTY)
    warm(engine, [*DOCUMENT, 9], pin=pin)
    engine.close()
    assert once([*DOCUMENT[:shared], POISON, 9], architecture, poisoned=True).error
    assert source(once([*DOCUMENT, 8], architecture, poisoned=True)) == (700, "disk")


def test_two_models_that_save_in_the_same_second_keep_to_the_limit(new_engine, size):
    engines = [new_engine(identity=name, disk=500_000) for name in ("one", "two")]
    for engine in engines:
        engine.run(DOCUMENT)
        engine.engine.cache.flush()
    assert 300_000 < size() <= 500_000


def test_a_disk_that_starts_to_fail_does_not_end_the_worker(new_engine, monkeypatch, tmp_path):
    def fail(path, **keywords):
        if str(path).startswith(str(tmp_path)):
            raise OSError(errno.EIO, "Input/output error")
        return working(path, **keywords)

    engine, working = new_engine(ram=PLENTY, disk=PLENTY), os.stat
    engine.run(DOCUMENT)
    engine.engine.cache.flush()
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", fail)
        assert engine.run([*DOCUMENT, *prompt(2, 300)]).finish.counts.cached >= 700
        engine.engine.cache.flush()
    assert not any(node.is_on_disk for node in engine.snapshots.tree.nodes.values())


def test_a_short_chat_does_not_take_a_warmed_text_off_the_disk(new_engine, once):
    engine, text = new_engine(slots=1, ram=PLENTY, disk=PLENTY), [*DOCUMENT[:100], 9]
    warm(engine, text, pin=False)
    for tokens in ([*text, *prompt(2, 50)], prompt(3, 50)):
        engine.run(tokens)
    engine.engine.cache.flush()
    assert source(once(text)) == (100, "disk")
