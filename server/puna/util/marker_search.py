"""Finds special tokens in a text. Some vocabularies have thousands, too many for one regex."""

import re
from collections.abc import Iterable, Iterator


class MarkerSearch:
    def __init__(self, markers: Iterable[str]) -> None:
        self._markers = set(filter(None, markers))
        lengths: dict[str, set[int]] = {}
        for marker in self._markers:
            lengths.setdefault(marker[0], set()).add(len(marker))
        self._lengths = {start: sorted(found, reverse=True) for start, found in lengths.items()}
        # Two characters rule out nearly every position without leaving C.
        pairs = {marker[:2] for marker in self._markers}
        starts = (f"{re.escape(pair[0])}(?={re.escape(pair[1:])})" for pair in pairs)
        self._starts = re.compile("|".join(starts) or "(?!)")

    def find(self, text: str) -> Iterator[tuple[int, str]]:
        """Yields each position where a marker starts, with the longest. Matches may overlap."""
        for match in self._starts.finditer(text):
            start = match.start()
            for length in self._lengths[text[start]]:
                if (marker := text[start : start + length]) in self._markers:
                    yield start, marker
                    break

    def split(self, text: str) -> list[str]:
        """Returns plain text and markers alternately, starting and ending with plain text."""
        parts, end = [], 0
        for start, marker in self.find(text):
            if start >= end:
                parts += [text[end:start], marker]
                end = start + len(marker)
        return [*parts, text[end:]]
