import re

from hypothesis import given
from hypothesis import strategies as st

from puna.util.marker_search import MarkerSearch


@given(st.lists(st.text("<|a", min_size=1, max_size=4), min_size=1), st.text("<|ab", max_size=30))
def test_a_split_is_that_of_a_regex_that_tries_the_longest_marker_first(markers, text):
    pattern = "|".join(map(re.escape, sorted(markers, key=len, reverse=True)))
    assert MarkerSearch(markers).split(text) == re.split(f"({pattern})", text)
