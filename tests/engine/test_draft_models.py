"""Draft models and MTP heads, on tiny real models."""

import random
from contextlib import closing
from dataclasses import replace
from functools import cache, partial

import pytest

from puna.engine.costs import WidthCosts
from puna.engine.speculation import speculator
from puna.engine.speculation.draft import Draft
from puna.engine.speculation.lookup import NgramProposer
from puna.engine.speculation.policy import Choice, Policy
from puna.llama.context import Context
from puna.llama.draft_context import DraftContext, DraftRun
from puna.llama.footprint import footprint
from puna.llama.log import start_backend
from puna.llama.model import LlamaModel
from puna.messages.generate import ContextFull, ContextLimit, Grammar, Shift
from puna.messages.sizes import Layout
from puna.messages.worker import CacheSetup, DraftFile, EngineSetup, LoadModel, Weights
from puna.worker.drafting import dry_draft, kept_states, open_draft
from puna.worker.startup import open_model
from tests.engine.conftest import Bench
from tests.support.draft_ggufs import write_gemma4, write_qwen35
from tests.support.random_gguf import POISON, prompt, write_random_model
from tests.support.scripted_gguf import vocabulary

DRAFTING = {"draft_limit": None}
SEEDED = {"temperature": 0.7, "seed": 3, "top_k": 40}
# With so few tokens to choose from, the reply keeps meeting its own past.
FEW_TOKENS = {"logit_bias": ((10, 30.0), (11, 29.0))}
PLENTY = 2**28

WRITERS = {
    **{
        name: partial(write_random_model, architecture=name)
        for name in ("llama", "gemma2", "mamba", "jamba")
    },
    "short": partial(write_random_model, context_length=128),
    "poisoned": partial(write_random_model, poisoned=True),
    "padded": partial(write_random_model, kinds=vocabulary([f"p{n}" for n in range(100)])),
    "foreign": partial(write_random_model, kinds=vocabulary([f"p{n}" for n in range(200)])),
    "damaged": lambda path: path.write_bytes(b"GGUF") and path,
    "qwen35": partial(write_qwen35, heads=False),
    "qwen35 with heads": write_qwen35,
    "qwen35 heads": partial(write_qwen35, trunk=False),
    "gemma4": write_gemma4,
    "gemma4 heads": partial(write_gemma4, assistant=True),
}
TWINS = [(name, name) for name in ("llama", "gemma2", "jamba", "qwen35")]
HEADS = [("qwen35 with heads", None), ("qwen35", "qwen35 heads"), ("gemma4", "gemma4 heads")]
STRANGERS = [("llama", "mamba"), ("mamba", "padded"), ("padded", "gemma2"), ("qwen35", None)]


@pytest.fixture(scope="module")
def load_of(tmp_path_factory):
    start_backend()
    folder = tmp_path_factory.mktemp("drafts")
    path_of = cache(lambda name: WRITERS[name](folder / f"{name}.gguf"))
    setup = EngineSetup(4, 512, 512, 1, None, "f16", None, CacheSetup(folder, 0, 0))

    def load(name, draft):
        file = draft and DraftFile(path_of(draft), draft, is_heads="heads" in draft)
        weights = Weights(path_of(name), name, draft=file, has_heads="heads" in name)
        return LoadModel(name, weights, setup)

    return load


@pytest.fixture
def new_bench(load_of, tmp_path):
    benches = []

    def new(name, draft=None, *, is_movable=False, **setup):
        load = load_of(name, draft)
        model = LlamaModel(
            load.weights.path, is_movable=is_movable, with_heads=load.weights.has_heads
        )
        setup = {"slots": 4, "kept_states": kept_states(model, load), **setup}
        benches.append(Bench(model, tmp_path, open_draft=partial(open_draft, load=load), **setup))
        return benches[-1]

    yield new
    for bench in benches:
        bench.close()
        bench.context.model.close()


@pytest.fixture
def eager(monkeypatch):
    """Three tokens are guessed and verified whenever they can be, whatever the clock says."""

    def choose(policy, drafts, limit, *, least=0):
        if len(drafts) > 1 and policy.rewind.recurrent:
            limit = min(limit, policy.rewind.kept_states)
        longest = max(len(draft.tokens) for draft in drafts)
        return Choice(max(least, min(limit, longest, least + 3, *(d.room for d in drafts))), 1)

    monkeypatch.setattr(Policy, "choose", choose)
    monkeypatch.setattr(speculator._Round, "should_go_on", lambda self, *_, **__: self.length < 3)
    monkeypatch.setattr(speculator, "_MAX_TAIL", speculator._MIN_TAIL)


@pytest.fixture
def read(monkeypatch):
    """The runs that a draft has computed."""
    runs, compute = [], DraftContext._compute

    def record(context, batch, **options):
        runs.extend(batch)
        return compute(context, batch, **options)

    monkeypatch.setattr(DraftContext, "_compute", record)
    return runs


def tokens_in(runs):
    return sum(len(run.tokens) for run in runs)


def assert_same(outcome, expected):
    assert outcome.error is None
    assert outcome.tokens == expected.tokens
    assert outcome.scores == pytest.approx(expected.scores, abs=0.02)


@pytest.mark.parametrize(("name", "draft"), TWINS + HEADS + STRANGERS)
def test_no_proposer_changes_a_reply_through_sharing_growth_preemption_and_restores(
    new_bench, eager, name, draft
):
    plain = new_bench(name)
    bench = new_bench(name, draft, cells=256, ceiling=512, ram=PLENTY)
    dice, texts, asked = random.Random(0), [prompt(0, 150)], []
    for _ in range(3):
        for _ in range(3):
            tokens = dice.choice(texts)[: dice.choice([40, 999])] + prompt(dice.random(), 70)
            sampling = dice.choice([{}, SEEDED, FEW_TOKENS, FEW_TOKENS | SEEDED])
            asked.append((tokens, sampling, bench.submit(tokens, 24, request=DRAFTING, **sampling)))
            for _ in range(dice.randrange(12)):
                bench.engine.step()
        bench.drain()
        texts = [tokens + outcome.tokens for tokens, _, outcome in asked]
    for tokens, sampling, outcome in asked:
        assert_same(outcome, plain.run(tokens, 24, request={"cache_use": "off"}, **sampling))
    counts = [outcome.finish.counts for _, _, outcome in asked]
    assert 0 < sum(each.accepted for each in counts) < sum(each.drafted for each in counts)
    assert (bench.context.capacity, bench.engine.speculator.failure) == (512, "")


@pytest.mark.parametrize(("name", "draft"), TWINS)
def test_a_model_that_drafts_for_itself_is_always_right(new_bench, eager, monkeypatch, name, draft):
    monkeypatch.setattr(NgramProposer, "propose", lambda _, room, __: Draft(room=room))
    bench, tokens = new_bench(name, draft), prompt(1, 40)
    for _ in range(2):
        outcome = bench.run(tokens, 29, request=DRAFTING)
        assert (outcome.finish.counts.drafted, outcome.finish.counts.accepted) == (21, 21)
        tokens += [*outcome.tokens, 7, 8]


def test_a_state_that_was_just_taken_back_is_shared_as_it_should_be(new_bench, eager):
    bench, tokens = new_bench("qwen35 with heads"), prompt(1, 40)
    first = bench.submit(tokens, 30, request=DRAFTING)
    for _ in range(4):
        bench.engine.step()
    (job,) = bench.engine.scheduler.running
    bench.engine.cancel(0)
    assert job.drafted > job.accepted
    assert not first.finish
    branch = bench.run([*job.tokens, 9], request={"cache_use": "read-only"})
    assert branch.finish.counts.cached == len(job.tokens) - 1
    assert_same(branch, new_bench("qwen35").run([*job.tokens, 9]))


@pytest.mark.parametrize(("name", "draft"), HEADS[:2])
def test_heads_read_each_token_with_the_hidden_state_before_it(
    new_bench, eager, monkeypatch, name, draft
):
    bench, tokens, guessed = new_bench(name, draft), prompt(2, 30), {}
    weigh = speculator.Speculator._weigh

    def record(self, reply, guess):
        guessed.setdefault(len(reply.job.tokens), guess)
        return weigh(self, reply, guess)

    monkeypatch.setattr(speculator.Speculator, "_weigh", record)
    tokens += bench.run(tokens, 20, request=DRAFTING | {"chunk_limit": 7}, **FEW_TOKENS).tokens
    model = new_bench("qwen35 with heads").context.model
    with (
        closing(Context(model, cells=256, slots=1, batch_size=64, threads=1)) as main,
        closing(DraftContext(model, main, is_heads=True)) as heads,
    ):
        run = type("Run", (), {"slot": 0, "position": 0, "tokens": tokens, "outputs": 1})
        hidden = main.hidden_states(main.compute([run])[0], len(tokens))
        assert len(guessed) > 4
        for length, guess in guessed.items():
            heads.kv.trim(0, 0)
            (expected,) = heads.guess([DraftRun(0, 0, tokens[1:length], hidden)])
            assert guess[:2] == (expected.token, pytest.approx(expected.confidence, rel=0.01))


@pytest.mark.parametrize("name", ["llama", "qwen35 with heads"])
def test_grammars_and_stop_strings_end_a_reply_where_they_would(new_bench, eager, name):
    bench, plain = new_bench(name, "llama" if name == "llama" else None), new_bench(name)
    grammar = Grammar("regex", "([a-z]{4} and then ){3}[0-9]{3}", "format")
    for request in ({"grammar": grammar}, {"grammar": grammar, "top_logprobs": None}):
        outcome = bench.run(prompt(3, 9), 99, request=request | DRAFTING, **SEEDED)
        assert_same(outcome, plain.run(prompt(3, 9), 99, request=request, **SEEDED))
        assert outcome.finish.counts.drafted
    letters = {"logit_bias": tuple((3 + byte, 30.0) for byte in b"abcdefgh"), **SEEDED}
    text = plain.run(prompt(3, 9), 30, **letters).text
    stop = text[17:20]
    outcome = bench.run(prompt(3, 9), 30, request=DRAFTING | {"stop": (stop,)}, **letters)
    assert outcome.text == text[: text.index(stop)]


@pytest.mark.parametrize(("name", "draft"), [TWINS[1], TWINS[2], HEADS[0], HEADS[2]])
def test_penalties_and_a_context_shift_give_the_same_reply(new_bench, eager, name, draft):
    def reply(bench, request):
        tokens, limit = prompt(7, 40), {"context_limit": ContextLimit(60, "key")}
        penalties = {"repeat_penalty": 1.02, "frequency_penalty": 1.0, "repeat_last_n": 16}
        outcome = bench.run(tokens, 36, request=request | limit, **FEW_TOKENS | SEEDED | penalties)
        assert outcome.error == ContextFull(20)
        outcome.error = None
        bench.engine.shift(Shift("key", tokens[:5] + tokens[30:]))
        bench.drain()
        return outcome

    outcome = reply(new_bench(name, draft), DRAFTING)
    assert_same(outcome, reply(new_bench(name), {}))
    assert 0 < outcome.finish.counts.accepted < outcome.finish.counts.drafted


def test_a_restored_prompt_is_not_read_again_by_the_draft(new_bench, eager, read):
    tokens, first = prompt(4, 1500), new_bench("llama", "llama", disk=PLENTY)
    first.run(tokens, 1)
    first.engine.cache.flush()
    bench = new_bench("llama", "llama", disk=PLENTY)
    outcome = bench.submit(tokens, 9, request=DRAFTING)
    while not read:
        bench.engine.step()
    assert outcome.logprobs, "the first token does not wait for the draft"
    bench.drain()
    assert (outcome.finish.counts.cached, outcome.finish.counts.cached_from) == (1499, "disk")
    assert tokens_in(read) < 250


def test_the_draft_reuses_only_what_the_main_cache_would(new_bench, eager, read):
    bench, tokens = new_bench("llama", "llama"), prompt(5, 128)

    def reads(tokens, **request):
        read.clear()
        bench.run(tokens, 3, request=DRAFTING | request)
        return tokens_in(read) // 32

    assert reads([*tokens, 1]) == 4
    assert reads([*tokens, 1]) == 0
    assert reads([*tokens[:70], *prompt(6, 58)]) == 2
    assert reads([*tokens, 1], cache_owner="other") == 4
    assert reads([*tokens, 1], cache_use="off") == 4
    bench.engine.clear_cache()
    assert reads([*tokens, 1]) == 4


def test_warmed_text_does_not_show_whether_another_owner_got_drafts(new_bench, eager, read):
    bench, warmed = new_bench("llama", "llama", slots=1), prompt(5, 128)
    bench.run(warmed, 1, request={"is_warmup": True})
    first = bench.run([*warmed, 1], 9, request=DRAFTING | {"cache_owner": "first"})
    read.clear()
    second = bench.run([*warmed, 2], 9, request=DRAFTING | {"cache_owner": "second"})
    assert first.finish.counts.cached == second.finish.counts.cached == 128
    assert tokens_in(read) > 128


def test_a_reply_longer_than_the_drafts_cache_still_gets_drafts(new_bench, eager, monkeypatch):
    bench = new_bench("llama", "llama")
    monkeypatch.setattr(bench.engine.speculator.context, "capacity", 128)
    request = DRAFTING | {"top_logprobs": None}
    outcomes = [bench.submit(prompt(seed, 20), 150, request=request) for seed in range(2)]
    while bench.engine.scheduler.has_work:
        bench.engine.step()
        assert sum(len(lane.tokens) for lane in bench.engine.speculator._proposer._lanes) <= 128
    assert all(outcome.finish.counts.drafted > 100 for outcome in outcomes)


def test_a_draft_reads_no_further_than_it_was_trained_to(new_bench, eager, read):
    """Past that length, llama.cpp ends the process if the positions are learned, as in GPT-2."""
    outcome = new_bench("llama", "short").run(prompt(1, 300), 100, request=DRAFTING)
    assert outcome.finish.counts.drafted > 50
    assert 64 < max(run.end for run in read) <= 128


def test_a_large_crowd_does_not_put_the_draft_out_of_use(new_bench, eager):
    bench = new_bench("llama", "llama", slots=70)
    outcomes = [bench.submit(prompt(seed, 7), 4, request=DRAFTING) for seed in range(35)]
    bench.drain()
    assert bench.engine.speculator.failure == ""
    assert all(outcome.finish.counts.accepted for outcome in outcomes)


@pytest.mark.parametrize(
    ("request_", "most"),
    [({"draft_limit": 0}, 0), ({"draft_limit": 1}, 1), (DRAFTING | {"model_draft_limit": 2}, 2)],
)
def test_each_request_has_its_own_cap(new_bench, eager, request_, most):
    bench = new_bench("llama", "llama")
    bench.submit(prompt(1, 9), 40, request=DRAFTING)
    bench.submit(prompt(2, 9), 40, request=request_)
    for _ in range(3):
        bench.engine.step()
    assert [len(job.draft.tokens) for job in bench.engine.scheduler.running] == [3, most]


@pytest.mark.parametrize(
    ("name", "draft", "cause"),
    [
        ("llama", "damaged", "llama.cpp says"),
        ("llama", "foreign", "it has 460 tokens"),
        ("llama", "poisoned", "NaN"),
        ("llama", "qwen35 heads", "another architecture"),
    ],
)
def test_a_draft_that_fails_costs_only_the_drafts(new_bench, eager, name, draft, cause):
    bench, tokens = new_bench(name, draft), [5, POISON, 6]
    assert_same(bench.run(tokens, request=DRAFTING), new_bench(name).run(tokens))
    assert cause in bench.engine.speculator.failure


@pytest.mark.parametrize(("name", "draft"), [TWINS[0], HEADS[0]])
def test_drafts_go_on_after_the_weights_have_moved(new_bench, eager, name, draft):
    bench = new_bench(name, draft, cells=256, is_movable=True)
    outcome = bench.submit(prompt(1, 30), 20, request=DRAFTING)
    for _ in range(3):
        bench.engine.step()
    (job,) = bench.engine.scheduler.running
    bench.engine.grow(512, Layout(is_paged=True))
    before = job.drafted
    bench.drain()
    assert outcome.finish.counts.drafted > before + 6
    assert_same(outcome, new_bench(name).run(prompt(1, 30), 20))


@pytest.mark.parametrize(("name", "draft"), [TWINS[0], TWINS[3], *HEADS])
def test_a_dry_load_foresees_the_drafts_memory(new_bench, load_of, name, draft):
    load = load_of(name, draft)
    with closing(open_model(load.weights, load.engine, is_dry=True)) as model:
        size = dry_draft(model, load)
        assert not dry_draft(
            model, replace(load, engine=replace(load.engine, speculates=False))
        ).state
    bench = new_bench(name, draft, cells=512)
    whole = footprint(bench.context, draft=bench.engine.speculator.context)
    added = whole.total_bytes - footprint(bench.context).total_bytes
    assert size.weights + size.state == pytest.approx(added, rel=0.1)


@pytest.fixture
def timed(new_bench, monkeypatch):
    """Times replies by a made-up clock, at which a step of one token takes a second."""

    def run(draft, *, token_cost, guess_cost=0.15, replies=1, length=400):
        now, record, compute = [0.0], WidthCosts.record, DraftContext._compute

        def step(costs, runs, tokens, _):
            now[0] += (seconds := 1 + token_cost * (tokens - 1))
            record(costs, runs, tokens, seconds)

        def guess(context, runs, **options):
            now[0] += guess_cost * (1 + 0.12 * (tokens_in(runs) - 1))
            return compute(context, runs, **options)

        with monkeypatch.context() as patch:
            patch.setattr(WidthCosts, "record", step)
            patch.setattr(DraftContext, "_compute", guess)
            patch.setattr(speculator, "time", type("Clock", (), {"perf_counter": lambda: now[0]}))
            bench = new_bench("llama", draft, slots=8)
            bench.engine.speculator.context.share_of_step = guess_cost / 2
            request = DRAFTING | {"top_logprobs": None}
            sampling = {} if draft == "llama" else {"temperature": 2, "seed": 1}
            for seed in range(replies):
                bench.submit(prompt(seed, 20), length, request=request, **sampling)
            bench.drain()
        return now[0] / (length * (1 + token_cost * (replies - 1)))

    return run


def test_a_good_draft_speeds_a_reply_up(timed):
    assert timed("llama", token_cost=0.05, length=100) < 0.45


def test_a_draft_that_does_not_pay_costs_under_a_twentieth(timed):
    assert timed("gemma2", token_cost=0.05) < 1.05
    assert timed("llama", token_cost=0.05, guess_cost=1.2) < 1.05
    assert timed("llama", token_cost=0.7, guess_cost=0.3, replies=8, length=100) < 1.05
