"""Tokenises a long text a window at a time, with the tokens that one call would give.

In one call, llama.cpp's `std::regex` overflows the stack on a long run of one kind of character,
and its time grows with the square of the special tokens, and of the characters that have no token.
"""

from collections.abc import Callable, Iterator

WINDOW_CHARACTERS = 8192
_OVERLAP_CHARACTERS = 128
_CUTS_TO_TRY = 64  # more than a special token has characters

Tokenizer = Callable[[str], list[int]]


def tokenize_in_windows(text: str, tokenize: Tokenizer) -> list[int]:
    return [token for window in windows_of_tokens(text, tokenize) for token in window]


def windows_of_tokens(text: str, tokenize: Tokenizer) -> Iterator[list[int]]:
    """Each window starts with the end of the one before, whose tokens are then left out.

    So whatever a tokenizer does at the start of a text, such as adding a space, stays out too.
    """
    origin = start = 0
    lead: list[int] = []  # the tokens from `origin` to `start`
    while start < len(text):
        next_origin, end, next_lead = _clean_cut(text, start + WINDOW_CHARACTERS, tokenize)
        window = tokenize(text[origin:end])
        is_joined = window[: len(lead)] == lead
        yield window[len(lead) :] if is_joined else tokenize(text[start:end])
        origin, start, lead = next_origin, end, next_lead


def _clean_cut(text: str, limit: int, tokenize: Tokenizer) -> tuple[int, int, list[int]]:
    """A cut near `limit` that no token crosses, after where its overlap starts, and its tokens."""
    if limit < len(text):
        origin = limit - _OVERLAP_CHARACTERS
        across = tokenize(text[origin : limit + _OVERLAP_CHARACTERS])
        for cut in range(limit, limit - _CUTS_TO_TRY, -1):
            lead = tokenize(text[origin:cut])
            if across[: len(lead)] == lead:
                return origin, cut, lead
    return limit, limit, []
