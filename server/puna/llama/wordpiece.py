"""BERT's tokenizer, as transformers has it.

llama.cpp's keeps only the first letter of each Hangul syllable, drops the vowel signs of Indic
scripts, and spells out words that the model saw as unknown.
"""

import string
import unicodedata
from collections.abc import Callable, Mapping
from functools import lru_cache

from puna.messages.conversation import SpecialTokens
from puna.util.marker_search import MarkerSearch

# A GGUF marks a word's first piece with this, where transformers marks the other pieces.
WORD_START = "\N{LOWER ONE EIGHTH BLOCK}"

_MAX_WORD = 100
_CACHED_WORDS = 2**15
_DROPPED = ("Cc", "Cf", "Co", "Cs")
_IDEOGRAPHS = (
    range(0x3400, 0x4DC0),
    range(0x4E00, 0xA000),
    range(0xF900, 0xFB00),
    range(0x20000, 0x2A6E0),
    range(0x2A700, 0x2B820),
    range(0x2B920, 0x2CEB0),
    range(0x2F800, 0x2FA20),
)


class _Table(dict[int, str]):
    """For `str.translate`. Each character is worked out when it is first met."""

    def __init__(self, translate: Callable[[str], str]) -> None:
        self._translate = translate

    def __missing__(self, code: int) -> str:
        self[code] = self._translate(chr(code))
        return self[code]


class WordPiece:
    def __init__(
        self,
        ids: Mapping[str, int],
        special: SpecialTokens,
        unknown: int,
        *,
        lowercases: bool,
        strips_accents: bool,
    ) -> None:
        self._ids = ids
        self._unknown = unknown
        self._added = MarkerSearch(special.added)
        self._added_or_control = MarkerSearch(special.added | special.control)
        self._lowercases = lowercases
        self._strips_accents = strips_accents
        self._table = _Table(self._normalise)
        self._pieces = lru_cache(_CACHED_WORDS)(self._split_word)

    def tokenize(self, text: str, *, parse_special: bool) -> list[int]:
        parts = (self._added_or_control if parse_special else self._added).split(text)
        tokens: list[int] = []
        for index, part in enumerate(parts):
            if index % 2:
                tokens.append(self._ids.get(part, self._unknown))
                continue
            for word in part.translate(self._table).split():
                tokens += self._pieces(word) if len(word) <= _MAX_WORD else (self._unknown,)
        return tokens

    def _normalise(self, character: str) -> str:
        """Normalise a character, with spaces around it if it is a word by itself."""
        if character in "\t\n\r":
            return " "
        if unicodedata.category(character) in _DROPPED or character == "\ufffd":
            return ""
        is_ideograph = any(ord(character) in block for block in _IDEOGRAPHS)
        text = f" {character} " if is_ideograph else character
        if self._strips_accents:
            parts = unicodedata.normalize("NFD", text)
            text = "".join(part for part in parts if unicodedata.category(part) != "Mn")
        if self._lowercases:
            text = text.lower()
        return "".join(f" {part} " if _is_punctuation(part) else part for part in text)

    def _split_word(self, word: str) -> tuple[int, ...]:
        rest, pieces = WORD_START + word, []
        shortest = len(WORD_START) + 1
        while rest:
            for end in range(len(rest), shortest - 1, -1):
                if rest[:end] in self._ids:
                    break
            else:
                return (self._unknown,)
            pieces.append(self._ids[rest[:end]])
            rest, shortest = rest[end:], 1
            if rest.startswith(WORD_START):  # The text has the marker character itself.
                return (self._unknown,)
        return tuple(pieces)


def _is_punctuation(character: str) -> bool:
    return character in string.punctuation or unicodedata.category(character).startswith("P")
