"""Tells whether a reply's content so far ends inside code that prose has led up to."""

import re

_PIECE = re.compile(r"[`~\n]|[^`~\n]+")
_MIN_FENCE = 3


class Markdown:
    def __init__(self) -> None:
        self._opener = ""  # These backticks or tildes have opened the code.
        self._run = ""  # The content ends with these, and more of them may come.
        self._has_prose = self._is_line_begun = self._is_code_begun = False

    @property
    def is_in_code(self) -> bool:
        return self._has_prose and bool(self._opener_after_run())

    def feed(self, text: str) -> None:
        for piece in _PIECE.findall(text):
            if self._run and piece != self._run[0]:
                self._opener, self._run = self._opener_after_run(), ""
                self._is_line_begun, self._is_code_begun = True, False
            if piece in ("`", "~"):
                self._run += piece
            elif piece == "\n":
                # A stray backtick must not hide the calls on later lines.
                if len(self._opener) < _MIN_FENCE and self._is_code_begun:
                    self._opener = ""
                self._is_line_begun, self._is_code_begun = False, True
            elif not piece.isspace():
                self._is_line_begun = self._is_code_begun = True
                self._has_prose |= len(self._opener) < _MIN_FENCE

    def _opener_after_run(self) -> str:
        opener, run = self._opener, self._run
        if opener:
            is_closed = run.startswith(opener) if len(opener) >= _MIN_FENCE else run == opener
            return "" if is_closed else opener
        is_fence = len(run) >= _MIN_FENCE and not self._is_line_begun
        return run if is_fence or run.startswith("`") else ""
