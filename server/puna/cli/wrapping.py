"""Wraps text that arrives in pieces, without holding any of it back."""

from rich.cells import cell_len

_MARGIN = 5  # as in Ollama
_NARROWEST = 10
_TAB = 8


class WordWrapper:
    """A word that turns out not to fit is erased, and written again on the next line."""

    def __init__(self) -> None:
        self._column = 0
        self._word = ""

    def feed(self, text: str, columns: int) -> str:
        if columns < _NARROWEST:
            return text
        return "".join(self._place(character, columns - _MARGIN) for character in text)

    def _place(self, character: str, limit: int) -> str:
        if character == "\n":
            self._column, self._word = 0, ""
            return character
        width = _TAB - self._column % _TAB if character == "\t" else cell_len(character)
        # A line may break at a space, and on either side of a wide character.
        is_break = character in " \t" or width > 1
        if is_break:
            self._word = ""
        output = character
        if self._column + width > limit:
            if character in " \t":
                self._column = 0
                return "\n"
            output = self._new_line() + character
        self._column += width
        self._word += "" if is_break else character
        return output

    def _new_line(self) -> str:
        width = cell_len(self._word)
        if 0 < width < self._column:
            self._column = width
            return f"\x1b[{width}D\x1b[K\n{self._word}"
        self._column, self._word = 0, ""  # a word as long as the line has to be cut
        return "\n"
