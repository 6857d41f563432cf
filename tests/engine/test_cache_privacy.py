"""What one request can learn of another's prompt from the cached count, on real llama.cpp."""

import pytest

from puna.errors import PunaError
from tests.support.random_gguf import ARCHITECTURES, POISON, prompt
from tests.support.scripted_gguf import EOS

PLENTY = 2**30
KNOWN = prompt(1, 300)
SECRET = [*KNOWN, 40, 41, 42, *prompt(2, 9)]
every_architecture = pytest.mark.parametrize("architecture", ARCHITECTURES)


def cached(engine, tokens, length=1, **request):
    return engine.run(tokens, length, request=request).finish.counts.cached


@pytest.fixture(params=["slots", "RAM", "disk"])
def stored(request, new_engine, tmp_path_factory):
    """Gives an engine that has these prompts in one of the three places."""

    def store(architecture, *requests):
        setup = {"home": tmp_path_factory.mktemp("home"), "ram": PLENTY}
        setup |= {"RAM": {"slots": 1}, "disk": {"disk": PLENTY}}.get(request.param, {})
        engine = new_engine(architecture, **setup)
        for tokens, fields in requests:
            engine.run(tokens, 1 if fields.get("is_warmup") else 5, request=fields)
        if request.param == "RAM":
            engine.run([9, 9], 1)
        if request.param == "disk":
            engine.engine.cache.flush()
            engine = new_engine(architecture, **setup)
        return engine

    return store


@every_architecture
def test_a_right_guess_looks_like_a_wrong_one_however_often_it_is_asked(stored, architecture):
    def counts(guess):
        engine = stored(architecture, (SECRET, {}))
        probes = [[*KNOWN, *guess, 7], [*KNOWN, *guess, 8], [*KNOWN, *guess], [*KNOWN, *guess]]
        return [cached(engine, tokens) for tokens in probes]

    assert counts([40, 41]) == counts([40, 50]) == counts([50, 50])


@every_architecture
def test_a_guess_that_arrives_beside_the_prompt_learns_no_more(new_engine, architecture):
    engine = new_engine(architecture, ram=PLENTY)
    engine.submit(SECRET)
    guesses = [engine.submit([*KNOWN, guess, 7]) for guess in (40, 50)]
    engine.drain()
    assert [each.finish.counts.cached for each in guesses] == [288, 288]


def test_reuse_ends_at_a_message_a_stored_prompt_or_a_multiple_of_32(stored):
    chat = [*KNOWN[:270], EOS, *KNOWN[:30], 5]
    probes = {
        96: [*chat[:127], POISON + 1],
        271: [*chat[:280], POISON + 1],
        288: [*chat[:-1], POISON + 1],
        301: chat,
        302: [*chat, POISON + 1, 9],
    }
    for expected, tokens in probes.items():
        assert cached(stored("llama", (chat, {})), tokens) == expected


def test_an_earlier_turn_is_still_a_stored_prompt(stored):
    engine = stored("llama", (KNOWN, {}), ([*KNOWN, *prompt(3, 50)], {}))
    assert cached(engine, KNOWN) == len(KNOWN) - 1


@every_architecture
def test_owners_share_nothing(stored, architecture):
    engine = stored(architecture, (SECRET, {"cache_owner": "ann"}))
    assert [cached(engine, SECRET, cache_owner=each) for each in ("", "bob")] == [0, 0]
    assert cached(engine, SECRET, cache_owner="ann") == len(SECRET) - 1


@every_architecture
def test_warmed_text_serves_every_owner_to_the_token(stored, assert_as_alone, architecture):
    engine = stored(architecture, ([*KNOWN, 5], {"is_warmup": True}))
    for seed, owner in enumerate(("ann", "ann", "bob", "")):
        tokens = [*KNOWN, 60 + seed, *prompt(4, 40)]
        outcome = engine.run(tokens, request={"cache_owner": owner})
        assert outcome.finish.counts.cached == len(KNOWN)
        assert_as_alone(outcome, tokens, architecture)


def test_what_follows_warmed_text_is_private_and_the_text_is_stored_once(stored):
    text, rest = prompt(5, 520), prompt(6, 300)
    engine = stored(
        "llama", ([*text, 5], {"is_warmup": True}), (text + rest, {"cache_owner": "ann"})
    )
    assert cached(engine, text + rest, cache_owner="bob") == len(text)
    assert cached(engine, text + rest, cache_owner="ann") == len(text + rest) - 1
    assert sum(node.block.start == 0 for node in engine.snapshots.tree.nodes.values()) <= 1


def test_a_chat_keeps_its_cache_when_its_start_is_warmed_later(stored):
    text, rest = prompt(5, 520), prompt(6, 300)
    engine = stored("llama", (text + rest, {}), ([*text, 5], {"is_warmup": True}))
    assert cached(engine, text + rest) == len(text + rest) - 1


def test_warming_a_guess_reuses_no_clients_prompt(stored):
    assert cached(stored("llama", (SECRET, {})), SECRET, is_warmup=True) == 0


@every_architecture
def test_a_reply_that_runs_during_a_clear_leaves_nothing(new_engine, tmp_path, architecture):
    engine, tokens = new_engine(architecture, ram=PLENTY, disk=PLENTY), prompt(1, 900)
    outcome = engine.submit(tokens, 20)
    engine.engine.step()
    engine.engine.clear_cache()
    engine.drain()
    engine.engine.cache.flush()
    assert outcome.finish.counts.generated == 20
    assert (list(tmp_path.glob("cache/**/*.kv")), engine.snapshots.ram_bytes) == ([], 0)
    assert cached(engine, tokens) == 0


def test_an_expired_prompt_is_neither_reused_from_its_slot_nor_saved(new_engine, tmp_path):
    engine = new_engine(ram=PLENTY, disk=PLENTY)
    engine.snapshots.expiry = 0
    assert [cached(engine, KNOWN), cached(engine, KNOWN)] == [0, 0]
    engine.engine.cache.flush()
    assert not list(tmp_path.glob("cache/**/*.kv"))


@every_architecture
@pytest.mark.parametrize("ending", [[], [7], [7, 8]])
def test_a_guess_of_all_but_the_last_token_looks_like_a_wrong_one(stored, architecture, ending):
    def counts(guess):
        engine = stored(architecture, ([*KNOWN, 40, 41], {}))
        return [cached(engine, [*KNOWN, guess, *ending]) for _ in range(2)]

    assert counts(40) == counts(50)


def test_a_whole_match_computes_one_token_though_a_slot_has_nearly_as_much(stored):
    tokens = KNOWN[:292]
    engine = stored("llama", (tokens, {}))
    assert [cached(engine, each) for each in ([*tokens[:-1], 7], tokens)] == [288, 291]


def test_warming_for_a_model_that_is_deleted_meanwhile_names_that_cause(new_engine):
    engine = new_engine(ram=PLENTY, disk=PLENTY)
    engine.run(KNOWN, 1, request={"is_warmup": True})
    engine.snapshots.leave_disk()
    with pytest.raises(PunaError, match="deleted or replaced meanwhile"):
        engine.engine.cache.keep(KNOWN, pin="")
