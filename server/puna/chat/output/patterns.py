"""Patterns are pieces of a template's own text, with private-use characters as placeholders.

Models are loose with whitespace, so a pattern is matched as a sequence of atoms with any whitespace
between them. An atom is a marker (such as `<tool_call>` or `[TOOL_CALLS]`), a word, or any other
single character.
"""

import re
from dataclasses import dataclass
from functools import lru_cache

_PLACEHOLDERS = "".join(map(chr, range(0xF0100, 0xF0107)))
NAME, KEY, ID, INDEX, ARGUMENTS, TEXT, THOUGHT = tuple(_PLACEHOLDERS)
PLACEHOLDER = re.compile(f"([{_PLACEHOLDERS}])")

_MARKER = re.compile(rf"<[^\s<>{_PLACEHOLDERS}]{{1,48}}>|\[/?[A-Z][A-Z_ ]{{2,48}}\]")
_ATOM = re.compile(rf"{_MARKER.pattern}|\w+|\S")
# Every repetition is bounded, so that a stream is held back only briefly to decide on a match.
_MAX_SPACE = 64
_SPACE = rf"\s{{0,{_MAX_SPACE}}}+"
_WORD = r"[^\s<>\"'=(){}\[\],]"
_PLACEHOLDER_REGEXES = {ID: r"[\w.:-]{0,64}", INDEX: r"\d{0,6}", ARGUMENTS: r"(?=\{)"}


def atoms(pattern: str) -> list[re.Match[str]]:
    return list(_ATOM.finditer(pattern))


def is_marker(atom: str) -> bool:
    return bool(_MARKER.fullmatch(atom))


def is_distinct(pattern: str) -> bool:
    """Whether the pattern starts with text that is unlikely to occur in prose."""
    return len("".join(PLACEHOLDER.split(pattern)[0].split())) >= 3


def padding(pattern: str) -> str:
    return pattern[: len(pattern) - len(pattern.lstrip())]


def through_first_marker(pattern: str) -> str:
    found = _MARKER.search(pattern)
    return pattern[: found.end()] if found else pattern.rstrip()


def from_last_marker(pattern: str) -> str:
    starts = [found.start() for found in _MARKER.finditer(pattern)]
    return pattern[starts[-1] :] if starts else pattern.rstrip().rpartition("\n")[2]


def markers(pattern: str) -> list[str]:
    return _MARKER.findall(pattern)


def words(pattern: str) -> list[str]:
    return re.findall(r"\w+", _MARKER.sub(" ", pattern))


def less_one_marker(pattern: str) -> list[str]:
    """Return the pattern as it is if any one of its markers is missing."""
    return [pattern[: each.start()] + pattern[each.end() :] for each in _MARKER.finditer(pattern)]


def shared_start(first: str, second: str) -> tuple[int, int]:
    """Return the offset in each text at which their common leading atoms end."""
    ends = (0, 0)
    for one, other in zip(atoms(first), atoms(second), strict=False):
        if one[0] != other[0]:
            break
        ends = (one.end(), other.end())
    return ends


def shared_end(first: str, second: str) -> tuple[int, int]:
    """Return the offset in each text of their common trailing atoms and the space before those."""
    for one, other in zip(atoms(first)[::-1], atoms(second)[::-1], strict=False):
        if one[0] != other[0]:
            break
        first, second = first[: one.start()], second[: other.start()]
    return len(first.rstrip()), len(second.rstrip())


@dataclass(frozen=True, slots=True)
class PatternMatcher:
    whole: re.Pattern[str]  # It has the groups `name`, `key` and `id` if the pattern does.
    partial: re.Pattern[str]  # It also matches a pattern that the end of the text cuts short.


@lru_cache(maxsize=1024)
def matcher(pattern: str, extra_chars: str = "", *, is_padded: bool = False) -> PatternMatcher:
    """`extra_chars` are allowed in a name or a key, besides the usual characters.

    With `is_padded`, the match starts with no more whitespace than the pattern does.
    """
    steps = _steps(pattern, extra_chars, is_padded)
    whole, named = [], set()
    for placeholder, step in steps:
        group = {NAME: "name", KEY: "key", ID: "id"}.get(placeholder)
        whole.append(f"(?P<{group}>{step})" if group and group not in named else step)
        named.add(group)
    return PatternMatcher(re.compile("".join(whole)), re.compile(_partial(steps)))


@lru_cache(maxsize=256)
def finder(
    patterns: tuple[str, ...], extra_chars: str = "", *, finds_lines: bool = False
) -> re.Pattern[str]:
    """Return a regex for the first place where a pattern matches, or could with more text."""
    choices = (_partial(_steps(pattern, extra_chars, is_padded=True)) for pattern in patterns)
    return re.compile("|".join([*choices, *"\n" * finds_lines, r"\Z"]))


def unusual_characters(words: list[str]) -> str:
    return "".join(sorted(set(re.sub(_WORD, "", "".join(words)))))


def _partial(steps: list[tuple[str, str]]) -> str:
    return "".join(rf"(?:{step}|\Z)" for _, step in steps)


def _steps(pattern: str, extra_chars: str, is_padded: bool) -> list[tuple[str, str]]:
    """Return the regexes that match in sequence, each with its placeholder or with ""."""
    word = f"(?:{_WORD}|[{re.escape(extra_chars)}])" if extra_chars else _WORD
    regexes = _PLACEHOLDER_REGEXES | {NAME: word + "{1,128}", KEY: word + "{1,128}?"}
    if pattern.endswith(KEY):
        regexes[KEY] = regexes[NAME]
    steps = []
    for index, atom in enumerate(found[0] for found in atoms(pattern)):
        is_first = is_padded and not index
        steps.append(("", rf"\s{{0,{len(padding(pattern))}}}+" if is_first else _SPACE))
        if atom in regexes:
            steps.append((atom, regexes[atom]))
        else:
            steps += [("", re.escape(character)) for character in atom]
    # A pattern that ends in a word needs its whitespace, or else "all\n" would match in "allow".
    if ending := re.search(r"\w(\s)\s*\Z", pattern):
        steps.append(("", re.escape(ending[1])))
    return steps
