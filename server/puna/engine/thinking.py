"""Counts a reply's thinking against its budget."""

import codecs

from puna.types import ThinkingBudget


class ThinkingMeter:
    def __init__(self, budget: ThinkingBudget) -> None:
        self._opener, self._closer = budget.opener.strip(), budget.closer.strip()
        self._left = budget.tokens
        self._is_open = not self._opener
        self._is_over = False  # it was closed, or the reply began without it
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._tail = ""

    @property
    def is_spent(self) -> bool:
        """Whether to close the thinking now. It may finish a character, or its own closer."""
        if self._is_over or not self._is_open or self._left > 0:
            return False
        closer = self._closer
        is_closing = any(self._tail.endswith(closer[:end]) for end in range(1, len(closer)))
        is_midway = is_closing or self._decoder.getstate()[0]
        return not is_midway or -self._left >= len(closer)

    def close(self) -> None:
        self._is_over = True

    def observe(self, piece: bytes) -> None:
        if self._is_over:
            return
        text = self._tail + self._decoder.decode(piece)
        if self._is_open:
            self._left -= 1
        elif (text := text.lstrip()).startswith(self._opener):
            self._is_open, text = True, text.removeprefix(self._opener)
        else:
            self._is_over, self._tail = not self._opener.startswith(text), text
            return
        self._is_over, self._tail = self._closer in text, text[-len(self._closer) :]
