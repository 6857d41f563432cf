"""Patterns: a template's own text, with private-use characters as holes for what varies.

Models are loose with whitespace, so a pattern is a row of atoms with any space between them.
"""

import re
from dataclasses import dataclass
from functools import lru_cache

NAME, KEY, ID, INDEX, ARGUMENTS, TEXT, THOUGHT = HOLES = tuple(map(chr, range(0xF0100, 0xF0107)))
_HOLES = "".join(HOLES)
HOLE = re.compile(f"([{_HOLES}])")

_MARKER = re.compile(rf"<[^\s<>{_HOLES}]{{1,48}}>|\[/?[A-Z][A-Z_ ]{{2,48}}\]")
_ATOM = re.compile(rf"{_MARKER.pattern}|\w+|\S")
# Every repeat has a bound, so that deciding on a pattern never needs more than a little text.
_MOST_SPACE = 64
_SPACE = rf"\s{{0,{_MOST_SPACE}}}+"
_WORD = r"[^\s<>\"'=(){}\[\],]"
_FILLINGS = {ID: r"[\w.:-]{0,64}", INDEX: r"\d{0,6}", ARGUMENTS: r"(?=\{)"}


def atoms(pattern: str) -> list[re.Match[str]]:
    return list(_ATOM.finditer(pattern))


def is_marker(atom: str) -> bool:
    return bool(_MARKER.fullmatch(atom))


def is_distinct(pattern: str) -> bool:
    """Whether prose is unlikely to have what the pattern starts with."""
    return len("".join(HOLE.split(pattern)[0].split())) >= 3


def padding(pattern: str) -> str:
    return pattern[: len(pattern) - len(pattern.lstrip())]


def through_first_marker(pattern: str) -> str:
    found = _MARKER.search(pattern)
    return pattern[: found.end()] if found else pattern.rstrip()


def from_last_marker(pattern: str) -> str:
    starts = [found.start() for found in _MARKER.finditer(pattern)]
    return pattern[starts[-1] :] if starts else pattern.rstrip().rpartition("\n")[2]


def shared_start(first: str, second: str) -> tuple[int, int]:
    """Where the atoms that both start with end, in each."""
    ends = (0, 0)
    for one, other in zip(atoms(first), atoms(second), strict=False):
        if one[0] != other[0]:
            break
        ends = (one.end(), other.end())
    return ends


def shared_end(first: str, second: str) -> tuple[int, int]:
    """Where the atoms that both end with start, in each, with the space before them."""
    for one, other in zip(atoms(first)[::-1], atoms(second)[::-1], strict=False):
        if one[0] != other[0]:
            break
        first, second = first[: one.start()], second[: other.start()]
    return len(first.rstrip()), len(second.rstrip())


@dataclass(frozen=True, slots=True)
class PatternMatcher:
    whole: re.Pattern[str]  # its groups are `name`, `key` and `id`, where the pattern has them
    partial: re.Pattern[str]  # also matches a start of the pattern at the end of the text


@lru_cache(maxsize=1024)
def matcher(pattern: str, odd: str = "", *, is_padded: bool = False) -> PatternMatcher:
    """`odd` has characters that a name or a key may have besides the usual ones.

    A padded matcher takes no more space at its start than the pattern has there.
    """
    steps = _steps(pattern, odd, is_padded)
    whole, named = [], set()
    for hole, step in steps:
        group = {NAME: "name", KEY: "key", ID: "id"}.get(hole)
        whole.append(f"(?P<{group}>{step})" if group and group not in named else step)
        named.add(group)
    return PatternMatcher(re.compile("".join(whole)), re.compile(_partial(steps)))


@lru_cache(maxsize=256)
def finder(patterns: tuple[str, ...], odd: str = "") -> re.Pattern[str]:
    """Finds the first place where one of the patterns is, or may yet be, with its padding."""
    choices = (_partial(_steps(pattern, odd, is_padded=True)) for pattern in patterns)
    return re.compile("|".join([*choices, r"\Z"]))


def odd_characters(words: list[str]) -> str:
    return "".join(sorted(set(re.sub(_WORD, "", "".join(words)))))


def _partial(steps: list[tuple[str, str]]) -> str:
    return "".join(rf"(?:{step}|\Z)" for _, step in steps)


def _steps(pattern: str, odd: str, is_padded: bool) -> list[tuple[str, str]]:
    """Regular expressions that match one after another, each with the hole that it fills."""
    word = f"(?:{_WORD}|[{re.escape(odd)}])" if odd else _WORD
    fillings = _FILLINGS | {NAME: word + "{1,128}", KEY: word + "{1,128}?"}
    if pattern.endswith(KEY):
        fillings[KEY] = fillings[NAME]
    steps = []
    for index, atom in enumerate(found[0] for found in atoms(pattern)):
        is_first = is_padded and not index
        steps.append(("", rf"\s{{0,{len(padding(pattern))}}}+" if is_first else _SPACE))
        if atom in fillings:
            steps.append((atom, fillings[atom]))
        else:
            steps += [("", re.escape(character)) for character in atom]
    if ending := re.search(r"\w(\s)\s*\Z", pattern):  # or "all\n" would match in "allow"
        steps.append(("", re.escape(ending[1])))
    return steps
