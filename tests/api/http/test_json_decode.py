import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from puna.api.http import json_decode
from puna.api.http.json_decode import parse_json
from puna.errors import BadRequestError, TooLargeError
from puna.limits import MAX_NESTING

TEXTS = st.text('[]{},"\\a\n😀', max_size=8)
VALUES = st.recursive(
    st.none() | st.integers() | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=8,
)


def depth_of(value):
    if not isinstance(value, list | dict):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(VALUES, st.integers(1, 9))
def test_only_brackets_outside_strings_count_wherever_the_steps_fall(value, step):
    for _ in range(MAX_NESTING - depth_of(value)):
        value = [value]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_decode, "_STEP", step)
        assert parse_json(json.dumps(value).encode()) == value
        with pytest.raises(BadRequestError, match="nested"):
            parse_json(json.dumps([value]).encode())


def test_what_is_no_character_is_replaced_and_a_pair_is_kept():
    body = rb'{"\udc00": ["\ud83d\ude00\ud83d", "\\ud800", "' + b'\xff"]}'
    assert parse_json(body) == {"\ufffd": ["😀\ufffd", "\\ud800", "\ufffd"]}


def test_every_number_can_be_written_back():
    numbers = parse_json(b"[Infinity, -1e999, 1%b]" % (b"0" * 5000))
    assert [number > 0 for number in json.loads(json.dumps(numbers, allow_nan=False))] == [1, 0, 1]


def test_values_are_counted_before_they_are_built(monkeypatch):
    monkeypatch.setattr(json_decode, "MAX_VALUES", 4)
    assert parse_json(b'[1, 2, ",,,"]') == [1, 2, ",,,"]
    with pytest.raises(TooLargeError, match="4 values"):
        parse_json(b"[1, 2, 3, 4]")
