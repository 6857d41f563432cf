"""Counts a reply's thinking against its budget."""

import codecs

from puna.types import ThinkingBudget


class ThinkingMeter:
    def __init__(self, budget: ThinkingBudget) -> None:
        self._opener, self._closer = budget.opener.strip(), budget.closer.strip()
        self._reopener = budget.reopener.strip()
        self._left = budget.tokens
        self._is_open = not self._opener
        self._is_over = False  # the answer has begun
        self._has_closed = False
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._tail = ""

    @property
    def is_spent(self) -> bool:
        """Whether to close the thinking now. It may finish a character, or its own closer."""
        if not self._is_open or self._left > 0:
            return False
        closer = self._closer
        is_closing = any(self._tail.endswith(closer[:end]) for end in range(1, len(closer)))
        is_midway = is_closing or self._decoder.getstate()[0]
        return not is_midway or -self._left >= len(closer)

    @property
    def forbids_reopening(self) -> bool:
        return self._has_closed and self._left <= 0 and not (self._is_open or self._is_over)

    def would_open(self, piece: bytes) -> bool:
        return (self._tail + piece.decode(errors="replace")).lstrip().startswith(self._opener)

    def observe(self, piece: bytes) -> None:
        if self._is_over:
            return
        self._left -= self._is_open
        text = self._tail + self._decoder.decode(piece)
        while True:
            if self._is_open:
                _, closer, rest = text.partition(self._closer)
                if not closer:
                    self._tail = text[-len(self._closer) :]
                    return
                self._is_open, self._has_closed, self._opener = False, True, self._reopener
                text = rest
            text = text.lstrip()
            if not (self._opener and text.startswith(self._opener)):
                self._is_over = not (self._opener and self._opener.startswith(text))
                self._tail = text
                return
            self._is_open, text = True, text.removeprefix(self._opener)
