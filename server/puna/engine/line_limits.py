"""Ends an editor's completion between two lines, as llama-server does."""

import time

from puna.messages.generate import LineLimits


class LineLimiter:
    def __init__(self, limits: LineLimits) -> None:
        self._limits = limits
        self._deadline: float | None = None
        self._indent: int | None = None  # It is set while a new line has only whitespace.

    def find_end(self, text: str) -> int | None:
        """Return how much of the next token's text to keep, if the reply ends with it."""
        if self._deadline is None:
            self._deadline = time.monotonic() + self._limits.seconds
        for index, character in enumerate(text):
            if self._indent is not None:
                if character in " \t":
                    self._indent += 1
                    continue
                if self._indent < self._limits.indent:
                    return index
            self._indent = 0 if character == "\n" else None
        return len(text) if "\n" in text and time.monotonic() > self._deadline else None
