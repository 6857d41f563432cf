import random

import pytest

from puna.cluster.routing import (
    ROUTING_BLOCK_TOKENS,
    Candidate,
    Prefixes,
    blocks_of,
    choose_replica,
)

SLOTS = 8
DOCUMENT = list(range(1000))


def holding(tokens, busy=0):
    candidate = Candidate(busy=busy)
    candidate.prefixes.add(blocks_of(tokens))
    return candidate


@pytest.mark.parametrize(
    ("shared", "busy", "slots", "stays"),
    [
        (1000, 0, 8, True),
        (1000, 4, 8, True),
        (1000, 5, 8, False),
        (1000, 1, 1, False),
        (ROUTING_BLOCK_TOKENS, 1, 8, True),
        (ROUTING_BLOCK_TOKENS, 2, 8, False),
        (ROUTING_BLOCK_TOKENS - 1, 1, 8, False),
    ],
)
def test_a_prompt_goes_to_its_prefix_unless_that_is_much_busier(shared, busy, slots, stays):
    idle, holder = Candidate(), holding(DOCUMENT[:shared], busy)
    assert (choose_replica([idle, holder], blocks_of([*DOCUMENT, 7]), slots) is holder) == stays


def test_the_longest_prefix_wins_and_then_the_least_busy():
    short, busy, best = holding(DOCUMENT[:500]), holding(DOCUMENT, 3), holding(DOCUMENT, 2)
    assert choose_replica([short, busy, best], blocks_of(DOCUMENT), SLOTS) is best


def test_new_prompts_take_the_replicas_in_turn():
    recent, rested = Candidate(chosen_at=2), Candidate(chosen_at=1)
    assert choose_replica([recent, rested], blocks_of(DOCUMENT), SLOTS) is rested


def test_a_prefix_is_held_only_from_the_start_and_under_the_same_adapters():
    prefixes = holding(DOCUMENT).prefixes
    assert prefixes.count_held(blocks_of([-5, *DOCUMENT[1:]])) == 0
    assert prefixes.count_held(blocks_of(DOCUMENT, ("an adapter",))) == 0


def test_the_oldest_prompt_is_forgotten_first_and_from_its_end():
    old, new = blocks_of([1] * 6 * ROUTING_BLOCK_TOKENS), blocks_of([2] * 6 * ROUTING_BLOCK_TOKENS)
    prefixes = Prefixes(limit=10)
    prefixes.add(old)
    prefixes.add(new)
    assert (prefixes.count_held(old), prefixes.count_held(new)) == (4, 6)


def test_no_replica_gets_far_ahead_of_another():
    chance = random.Random(0)
    replicas = [Candidate() for _ in range(3)]
    for _ in range(300):
        blocks = blocks_of(DOCUMENT[: chance.randrange(1000)] + [chance.randrange(3)] * 64)
        chosen = choose_replica(replicas, blocks, SLOTS)
        assert chosen.busy - min(each.busy for each in replicas) <= SLOTS / 2
        chosen.busy += 1
        chosen.prefixes.add(blocks)
        ending = chance.choice(replicas)
        ending.busy = max(0, ending.busy - chance.randrange(2))
