import random
import unicodedata

import pytest

from puna.llama.wordpiece import WORD_START, WordPiece
from puna.messages.conversation import SpecialTokens

JAMO = unicodedata.normalize("NFD", "한")
PIECES = [
    *("[UNK]", "[SEP]", "a", "Café", "cafe", "café", "un", "!", "$", "[", "]", "sep", "東", "京"),
    *("##a", "##able", "##ab", JAMO[0], f"##{JAMO[1]}", f"##{JAMO[2]}", "क", "##ि"),
]


def split(text, *, lowercases=True, strips_accents=True, parse_special=True):
    def spelled(piece):
        return piece if piece in PIECES[:2] else (WORD_START + piece).replace(f"{WORD_START}##", "")

    ids = {spelled(piece): index for index, piece in enumerate(PIECES)}
    special = SpecialTokens("", "", {"[SEP]": 1}, {}, frozenset())
    tokenizer = WordPiece(ids, special, 0, lowercases=lowercases, strips_accents=strips_accents)
    tokens = tokenizer.tokenize(text, parse_special=parse_special)
    return " ".join(PIECES[token] for token in tokens)


@pytest.mark.parametrize(
    ("text", "pieces"),
    [
        ("Unable!", "un ##able !"),
        ("CAFÉ cafe\u0301", "cafe cafe"),
        ("a東京a$a", "a 東 京 a $ a"),
        ("한", f"{JAMO[0]} ##{JAMO[1]} ##{JAMO[2]}"),
        ("कि", "क ##ि"),
        ("a\u200ba\x00\x0ba\u00a0a\r\na", "a ##a ##a a a"),
        (f"unz a{WORD_START}a", "[UNK] [UNK]"),
        ("a" * 100, "a" + " ##a" * 99),
        ("a" * 101, "[UNK]"),
        ("a[SEP]a", "a [SEP] a"),
    ],
)
def test_a_text_is_split_as_transformers_splits_it(text, pieces):
    assert split(text) == pieces


def test_case_accents_and_special_tokens_each_have_their_switch():
    assert split("Café", lowercases=False, strips_accents=False) == "Café"
    assert split("Café", strips_accents=False) == "café"
    assert split("[SEP]", parse_special=False) == "[ sep ]"


def test_words_never_affect_each_other():
    dice = random.Random(0)
    for _ in range(200):
        first, second = ("".join(dice.choices("aAbuné!東한\u0301\x00 ", k=8)) for _ in range(2))
        assert split(f"{first} {second}").split() == f"{split(first)} {split(second)}".split()
