"""Names the way that a byte-level tokenizer splits text before it merges.

A GGUF cannot hold the patterns, only the name of a set that is built into llama.cpp.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from puna.errors import ModelFileError
from puna.importing.files import WAY_OUT
from puna.importing.tokenizer_files import TOKENIZER_FILE, Stage, TokenizerFile, steps_of

_EACH_DIGIT = r"\p{N}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_WORDS = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")

_LLAMA3 = "|".join((_WORDS, r"\p{N}{1,3}", _SYMBOLS + r"[\r\n]*", _SPACES))
_QWEN2 = "|".join((_WORDS, _EACH_DIGIT, _SYMBOLS + r"[\r\n]*", _SPACES))
_TEKKEN = "|".join((*_CASED_WORDS, _EACH_DIGIT, _SYMBOLS + r"[\r\n/]*", _SPACES))


@dataclass(frozen=True, slots=True)
class _Splitting:
    patterns: tuple[str, ...]
    ignore_merges: bool = False  # a word that is in the vocabulary is taken whole


_NAMES = {
    _Splitting((_GPT2,)): "gpt-2",
    _Splitting((_EACH_DIGIT, _GPT2)): "smollm",
    _Splitting((_LLAMA3,), ignore_merges=True): "llama-bpe",
    _Splitting((_LLAMA3,)): "smaug-bpe",
    _Splitting((_QWEN2,)): "qwen2",
    _Splitting((_TEKKEN,), ignore_merges=True): "tekken",
}


def pre_tokenizer_name(tokenizer: TokenizerFile) -> str:
    patterns = tuple(
        pattern for step in steps_of(tokenizer.pre_tokenizer) for pattern in _patterns_of(step)
    )
    splitting = _Splitting(patterns, tokenizer.model.ignore_merges)
    if splitting not in _NAMES:
        described = " then ".join(patterns) or "nothing"
        if splitting.ignore_merges:
            described += ", with ignore_merges"
        raise ModelFileError(
            f"{TOKENIZER_FILE} has an unknown pre-tokenizer (it splits by {described}), "
            f"so text would be tokenised wrongly: {WAY_OUT}"
        )
    return _NAMES[splitting]


def _patterns_of(step: Stage) -> Iterator[str]:
    """A step that is no plain split gives a description, which matches no known pattern."""
    match step:
        case Stage(type="ByteLevel"):
            if step.add_prefix_space:
                yield "ByteLevel with add_prefix_space"
            if step.use_regex:
                yield _GPT2
        case Stage(type="Digits", individual_digits=True):
            yield _EACH_DIGIT
        case Stage(type="Split", behavior="Isolated", invert=False, pattern={"Regex": regex}):
            yield regex
        case Stage(type="Split", behavior="Removed", invert=True, pattern={"Regex": regex}):
            yield regex  # the same split, as the known patterns leave no text between matches
        case _:
            yield " ".join(filter(None, (step.type, step.behavior, *step.pattern.values())))
