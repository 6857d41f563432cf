"""Finds tokens that spell forced text byte for byte.

A stray token is one that the model may write, but that its tokenizer never produces. A GGUF without
merges has many, and the tokenizer's spelling would then be one that the model cannot read.
"""

from functools import cache

from puna.errors import PrivateError
from puna.llama.vocabulary import Vocabulary

_SCANNED, _SAMPLED = 1024, 32

StrayTokens = dict[bytes, list[int]]


def spell(vocabulary: Vocabulary, text: str) -> list[int]:
    """Spell a text as the model would, with markers as their own tokens unless they end a reply."""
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


@cache
def stray_tokens(vocabulary: Vocabulary) -> StrayTokens:
    """The stray tokens by their first byte, longest first. It is empty if a sample has few."""
    special = {*vocabulary.special.control.values(), *vocabulary.special.added.values()}

    def words(step: int) -> list[int]:
        tokens = (token for token in range(0, vocabulary.size, step) if token not in special)
        return [token for token in tokens if len(vocabulary.piece(token)) > 1]

    def is_stray(token: int) -> bool:
        text = vocabulary.piece(token).decode(errors="replace")
        return "\ufffd" not in text and spell(vocabulary, text) != [token]

    scanned = words(vocabulary.size // _SCANNED + 1)
    sample = scanned[:: len(scanned) // _SAMPLED + 1]
    strays: StrayTokens = {}
    if 2 * sum(map(is_stray, sample)) > len(sample):
        for token in sorted(filter(is_stray, words(1)), key=lambda t: -len(vocabulary.piece(t))):
            strays.setdefault(vocabulary.piece(token)[:1], []).append(token)
    return strays


def spell_with_strays(vocabulary: Vocabulary, text: str) -> list[int]:
    """Spell a text with stray tokens where they fit. The last may add trailing space."""
    strays = stray_tokens(vocabulary)
    tokens: list[int] = []
    while text:
        rest = text.encode()
        pieces = ((token, vocabulary.piece(token)) for token in strays.get(rest[:1], ()))
        fitting = (token for token, own in pieces if rest.startswith(own) or own.rstrip() == rest)
        usual = spell(vocabulary, text)
        token = next(fitting, usual[0])
        piece = vocabulary.piece(token)
        if not strays or (len(piece) == 1 and not piece.isascii()):
            return tokens + usual
        tokens.append(token)
        text = rest[len(piece) :].decode()
    return tokens
