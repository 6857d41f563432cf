"""Tokens for text that goes on a reply, where they must spell it byte for byte."""

from functools import cache

from puna.errors import PrivateError
from puna.llama.vocabulary import Vocabulary


def spell(vocabulary: Vocabulary, text: str) -> list[int]:
    """As the model would write it, with markers as their own tokens unless they end a reply."""
    wanted = text.encode()
    for parse_special in (True, False):
        tokens = vocabulary.tokenize_continuation(text, parse_special=parse_special)
        is_exact = b"".join(map(vocabulary.piece, tokens)) == wanted
        if is_exact and vocabulary.special.ending.isdisjoint(tokens):
            return tokens
    try:
        return [_byte_tokens(vocabulary)[byte] for byte in wanted]
    except KeyError:
        raise PrivateError(f"this model's vocabulary cannot spell {text[:40]!r}") from None


@cache
def _byte_tokens(vocabulary: Vocabulary) -> dict[int, int]:
    pieces = map(vocabulary.piece, range(vocabulary.size))
    return {piece[0]: token for token, piece in enumerate(pieces) if len(piece) == 1}
