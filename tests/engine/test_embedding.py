import random

import pytest

from puna.engine.embedding import LONG_SEQUENCE, EmbedInput, Packer


def inputs(*lengths):
    return [EmbedInput(index, range(length)) for index, length in enumerate(lengths)]


def jobs_of(batch):
    return [piece.job for piece in batch]


def test_a_query_is_in_the_next_batch_of_a_large_job():
    packer = Packer(batch_tokens=40, sequences=8, chunk_tokens=None)
    packer.add(1, inputs(*[10] * 10_000))
    assert jobs_of(packer.next_batch()) == [1, 1, 1, 1]
    packer.add(2, inputs(5))
    assert jobs_of(packer.next_batch()) == [1, 2, 1, 1]


def test_a_query_goes_between_the_chunks_of_a_long_text_and_a_second_long_one_waits():
    packer = Packer(batch_tokens=40, sequences=8, chunk_tokens=50)
    packer.add(1, inputs(120))
    packer.add(2, inputs(60))
    packer.add(3, inputs(5))
    assert list(map(jobs_of, iter(packer.next_batch, []))) == [[1], [3], [1], [1], [2], [2]]


def test_groups_take_turns_and_never_share_a_batch():
    packer = Packer(batch_tokens=40, sequences=8, chunk_tokens=None)
    for job, group in enumerate("aba"):
        packer.add(job, inputs(*[10] * 5), group)
    batches = list(map(jobs_of, iter(packer.next_batch, [])))
    assert batches == [[0, 2, 0, 2], [1, 1, 1, 1], [0, 2, 0, 2], [1], [0, 2]]


def test_a_cancelled_long_text_makes_way_for_the_next():
    packer = Packer(batch_tokens=40, sequences=8, chunk_tokens=50)
    packer.add(1, inputs(120))
    packer.add(2, inputs(60))
    packer.next_batch()
    packer.remove(1)
    [piece] = packer.next_batch()
    assert (piece.job, piece.start, piece.end) == (2, 0, 50)


@pytest.mark.parametrize("chunk_tokens", [None, 50])
def test_every_token_is_computed_once_in_order_and_every_batch_fits(chunk_tokens):
    dice = random.Random(0)
    for _ in range(100):
        packer = Packer(batch_tokens=40, sequences=4, chunk_tokens=chunk_tokens)
        lengths, computed, in_cache = {}, {}, None
        for step in range(400):
            if step < 8:
                job = inputs(*dice.choices((1, 9, 30, 50, 51, 170), k=dice.randint(1, 5)))
                packer.add(step, job)
                lengths |= {(step, each.index): len(each.tokens) for each in job}
            if not (batch := packer.next_batch()):
                break
            total = sum(len(piece.tokens) for piece in batch)
            assert total <= (40 if len(batch) > 1 else chunk_tokens or 170)
            assert len({piece.sequence for piece in batch} & {0, 1, 2, 3}) == len(batch)
            for piece in batch:
                key = piece.job, piece.input.index
                assert computed.get(key, 0) == piece.start
                computed[key] = piece.end
                if piece.sequence == LONG_SEQUENCE:
                    assert in_cache in (None, key)
                    in_cache = None if piece.is_last else key
        assert computed == lengths
