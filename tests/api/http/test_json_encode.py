import json
import random

import pytest

from puna.api.http.json_encode import LazyList, encode

LEAVES = [None, True, -7, 0.25, "", '"]', "é\\", "a,b"]


def twins(dice, depth):
    """A value with plain lists, and the same with some that are made as they are written."""
    kind = dice.choice(["leaf", "dict", "list", "iterator", "mapped"]) if depth else "leaf"
    if kind == "leaf":
        return (dice.choice(LEAVES),) * 2
    count = dice.choice([0, 1, 3] + [63, 64, 65, 130] * (depth == 1))
    pairs = [twins(dice, depth - 1) for _ in range(count)]
    plain, lazy = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    if kind == "dict":
        return dict(enumerate(plain)), dict(enumerate(lazy))
    forms = {"list": lazy, "iterator": iter(lazy), "mapped": LazyList(lambda pair: pair[1], pairs)}
    return plain, forms[kind]


def test_lists_that_are_written_in_pieces_give_the_same_json():
    dice = random.Random(0)
    for _ in range(300):
        plain, lazy = twins(dice, 3)
        assert encode(lazy).decode() == json.dumps(plain, ensure_ascii=False, separators=(",", ":"))


def test_no_reader_finds_a_line_break_in_a_line():
    text = "a\n\u2028\u2029\x85"
    (line,) = encode({"before": text, "list": iter([text]), "after": text}).decode().splitlines()
    assert json.loads(line) == {"before": text, "list": [text], "after": text}


def test_what_is_not_json_is_refused():
    with pytest.raises(TypeError, match="bytes"):
        encode({"piece": b"a"})
