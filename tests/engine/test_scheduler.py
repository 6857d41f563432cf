from puna.engine.costs import SHORT_CHUNK
from puna.engine.kv_slots import Rewind
from tests.engine.fake_kv import Rig

DOCUMENT = list(range(100, 420))


def shape(plan):
    return [[(run.job.id, len(run.tokens)) for run in batch] for batch in plan.batches]


def answered(rig, prompt, length=1):
    job = rig.submit(prompt, length)
    rig.drain()
    return job


def test_generating_jobs_share_one_batch():
    rig = Rig()
    for index in range(4):
        rig.submit([index] * (5 + index), length=9)
    rig.step()
    assert shape(rig.step()) == [[(0, 1), (1, 1), (2, 1), (3, 1)]]


def test_a_prompt_is_read_in_short_chunks_of_its_own_while_another_job_generates():
    rig = Rig()
    rig.submit([1, 2], length=99)
    rig.step()
    rig.submit(DOCUMENT)
    assert shape(rig.step()) == [[(0, 1)], [(1, SHORT_CHUNK)]]


def test_the_last_chunk_of_a_prompt_is_wide_enough_for_the_fast_kernel():
    rig = Rig()
    rig.submit([7] * 522)
    assert [shape(rig.step()) for _ in range(2)] == [[[(0, 458)]], [[(0, SHORT_CHUNK)]]]


def test_a_short_question_does_not_wait_for_a_long_prompt():
    rig = Rig()
    book, question = rig.submit([7] * 5000), rig.submit([1, 2, 3])
    rig.step()
    rig.step()
    assert question in rig.outcomes
    assert book not in rig.outcomes


def test_a_stream_of_questions_does_not_starve_a_long_prompt():
    rig = Rig(batch_size=64)
    book = rig.submit([7] * 640)
    for index in range(22):
        rig.submit([100 + index] * 60)
        rig.step()
    assert rig.outcomes[book] == "done"


def test_a_repeated_prompt_computes_only_its_last_token():
    rig = Rig()
    answered(rig, DOCUMENT, length=5)
    assert answered(rig, DOCUMENT).cached == len(DOCUMENT) - 1


def test_a_running_jobs_prefix_is_shared_and_takes_no_new_cells():
    rig = Rig()
    rig.submit([*DOCUMENT, 1], length=50)
    rig.step()
    second = rig.submit([*DOCUMENT, 2], length=50)
    rig.step()
    assert second.cached == len(DOCUMENT)
    assert rig.kv.used == len(DOCUMENT) + 3


def test_jobs_that_arrive_together_read_their_common_prefix_once():
    rig = Rig()
    for question in range(4):
        rig.submit([*DOCUMENT, question, question])
    rig.drain()
    assert rig.computed == len(DOCUMENT) + 4 * 2


def test_asking_again_and_again_does_not_push_other_chats_out():
    rig = Rig(slots=2)
    answered(rig, DOCUMENT)
    for _ in range(5):
        answered(rig, [1, 2, 3], length=4)
    assert answered(rig, [*DOCUMENT, 9]).cached == len(DOCUMENT)


def test_finished_prompts_move_out_before_the_cache_grows():
    rig = Rig(slots=8, capacity=400, ceiling=10_000)
    jobs = [answered(rig, [index] * 300) for index in range(8)]
    assert rig.kv.capacity == 400
    assert rig.kv.spilled == jobs[:-1]


def test_with_nowhere_to_move_them_a_full_cache_grows_before_it_drops_anything():
    rig = Rig(capacity=400, ceiling=1000, can_spill=False)
    answered(rig, DOCUMENT)
    answered(rig, [5] * 300)
    assert answered(rig, [*DOCUMENT, 9]).cached == len(DOCUMENT)


def test_a_job_is_not_refused_on_the_answer_that_a_cancelled_one_got():
    rig = Rig(capacity=10, ceiling=100)
    first = rig.submit([1] * 20)
    assert rig.step().demand
    rig.cancel(first)
    assert rig.outcomes[answered(rig, [2] * 30)] == "done"


def test_a_cache_that_cannot_grow_drops_idle_sequences_and_then_the_newest_job():
    rig = Rig(capacity=50)
    answered(rig, [9] * 10)
    older, newer = rig.submit([1] * 10, length=30), rig.submit([2] * 10, length=30)
    while not rig.scheduler.waiting or newer.generated == 0:
        rig.step()
    assert (list(rig.scheduler.running), list(rig.scheduler.waiting)) == ([older], [newer])
    assert older.generated + newer.generated >= 30, "the idle sequence should have gone first"
    rig.drain()
    assert rig.outcomes[older] == rig.outcomes[newer] == "done"


def test_only_a_job_that_went_back_starts_afresh_if_its_window_was_recycled():
    rig = Rig(rewind=Rewind(window=64))
    first = answered(rig, DOCUMENT, length=3)
    for prompt, cached in ((DOCUMENT, 0), ([*first.tokens, 9], len(first.tokens) - 1)):
        rig = Rig(rewind=Rewind(window=64))
        answered(rig, DOCUMENT, length=3)
        job = rig.submit(prompt)
        rig.scheduler.admit(lambda _: 0)
        assert job.cached >= len(DOCUMENT) - 1
        # Chunked attention, and a hybrid, report this even while their window is whole.
        rig.scheduler.check_window(job, oldest=job.cached - 1)
        assert (job.cached, rig.scheduler.computed(job)) == (cached, cached)


def test_a_model_that_cannot_rewind_still_continues_a_whole_sequence():
    for rewind in (Rewind(window=8), Rewind(recurrent=True)):
        rig = Rig(rewind=rewind)
        first = answered(rig, DOCUMENT, length=3)
        assert answered(rig, [*first.tokens, 9]).cached == len(first.tokens) - 1
        assert answered(rig, [*DOCUMENT[:100], 9]).cached == 0
