from hypothesis import given, settings
from hypothesis import strategies as st

from puna.engine.kv_slots import Rewind, common_prefix
from tests.engine.fake_kv import Rig, expected_tokens, is_inside_tile, tile

tokens = st.lists(st.integers(0, 2), max_size=30)
texts = st.integers(1, 40).flatmap(lambda n: st.lists(st.integers(0, 2), min_size=n, max_size=n))
tiles = st.sampled_from([tile(0, 4), tile(2, 1), tile(1, 2), tile(3, 20)])
albums = st.lists(tiles | st.sampled_from([[0], [1, 2]]), min_size=1, max_size=5)
arrivals = st.tuples(
    st.just("arrive"),
    st.integers(0, 20),  # whose tokens it starts with,
    st.integers(0, 90),  # and how many of them
    texts | albums.map(lambda parts: [token for part in parts for token in part]),
    st.integers(1, 25),  # reply length
    st.sampled_from([1, 7, 512]),  # chunk limit
    st.sampled_from(["all", "all", "read-only", "off"]),
    st.sampled_from([None, 0, 2, 8]),  # how much of each draft is right
    st.sampled_from([0, 0, 1, 5]),  # forced tokens after each pick
    st.sampled_from([False, False, False, True]),  # whether it scores its prompt
    st.sampled_from([(), (), ("a",), ("b",)]),  # adapters
    st.sampled_from(["", "", "", "other"]),  # owner
)
actions = st.one_of(
    arrivals,
    arrivals.map(tuple),
    st.tuples(st.just("step"), st.integers(1, 12)),
    st.tuples(st.just("cancel"), st.integers(0, 20), st.booleans()),
    st.tuples(st.sampled_from(["restart", "step"]), st.just(1)),
    st.tuples(st.just("cancel the preempted")),
)


def play(rig, script):
    jobs = []
    for kind, *details in script:
        if kind == "arrive":
            model, shared, own, *request = details
            prefix = jobs[model % len(jobs)].tokens[:shared] if jobs else []
            while is_inside_tile(prefix):
                prefix.pop()
            jobs.append(rig.submit(prefix + own, *request))
        elif kind == "step":
            for _ in range(details[0]):
                rig.step()
        elif kind == "cancel" and jobs:
            rig.cancel(jobs[details[0] % len(jobs)], keep=details[1])
        elif kind == "cancel the preempted":
            for job in [job for job in rig.scheduler.waiting if job in rig.preempted]:
                rig.cancel(job)
        elif kind == "restart":
            rig.scheduler.restart_one_by_one()
    rig.drain()
    return jobs


@settings(max_examples=600)
@given(
    script=st.lists(actions, min_size=5, max_size=40),
    slots=st.integers(1, 5),
    capacity=st.integers(8, 150),
    ceiling=st.sampled_from([0, 60, 120, 10_000]),
    batch_size=st.sampled_from([4, 32, 512]),
    rewind=st.sampled_from(
        [Rewind(), Rewind(window=4), Rewind(recurrent=True), Rewind(recurrent=True, kept_states=3)]
    ),
    can_spill=st.booleans(),
)
def test_every_job_ends_with_its_own_reply_whatever_else_happens(script, **setup):
    rig = Rig(**setup)
    room = max(setup["capacity"], setup["ceiling"])
    for job in play(rig, script):
        assert job.tokens == expected_tokens(job.tokens[: job.prompt_length], job.generated)
        assert job.cached < (1 if job.cache_use == "off" else job.prompt_length)
        assert not is_inside_tile(job.tokens[: job.cached])
        if rig.outcomes[job] == "done":
            assert job.generated == rig.lengths[job]
            assert not job.scores_prompt or rig.scored[job] >= set(range(1, job.prompt_length))
        if rig.outcomes[job] == "starved":
            assert len(job.tokens) > room, "it failed because of another"


@given(length=st.integers(5, 20), steps=st.integers(0, 30), slots=st.integers(3, 5))
def test_cancelling_a_preempted_job_lets_the_next_one_in(length, steps, slots):
    rig = Rig(slots=slots, capacity=2 * length + 20)
    script = [("arrive", 0, 0, [index] * length, 25) for index in range(2)]
    script += [("step", steps), ("cancel the preempted",), ("arrive", 0, 0, [2], 1)]
    assert rig.outcomes[play(rig, script)[-1]] == "done"


@given(prompts=st.lists(st.integers(1, 60), min_size=2, max_size=12), slots=st.integers(1, 4))
def test_unrelated_jobs_get_their_slots_in_order_of_arrival(prompts, slots):
    rig = Rig(slots=slots)
    jobs = [rig.submit([index] * length, length=3) for index, length in enumerate(prompts)]
    started = []
    while rig.scheduler.has_work:
        rig.step()
        started += [job for job in rig.scheduler.running if job not in started]
    assert started == jobs


def test_no_adapter_waits_for_another_to_finish():
    rig = Rig()
    jobs = [rig.submit([1], length=1000, adapters=(name,)) for name in "abc"]
    for _ in range(48):
        rig.step()
    assert [job.generated for job in jobs] == [16, 16, 16]


@given(tokens, tokens, tokens)
def test_the_common_prefix_is_the_longest_one(shared, first, second):
    first, second = shared + first, shared + second
    length = common_prefix(first, second)
    assert first[:length] == second[:length]
    assert length == min(len(first), len(second)) or first[length] != second[length]
