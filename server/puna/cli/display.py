"""Prints a reply as it streams: its thinking, its text, and then its warnings and timings."""

import shutil
import sys
from collections.abc import Generator
from contextlib import ExitStack, closing

from rich.cells import cell_len

from puna.cli import formats
from puna.cli.client import JsonReply
from puna.cli.progress import spinner
from puna.cli.terminal import print_stderr, print_warnings, printable

_MARGIN = 5  # Ollama leaves as many columns free.
_MIN_COLUMNS = 10
_TAB = 8
_GREY, _BOLD, _PLAIN = "\x1b[38;5;245m", "\x1b[1m", "\x1b[0m"


class WordWrapper:
    """A word that turns out not to fit is erased, and written again on the next line."""

    def __init__(self) -> None:
        self._column = 0
        self._word = ""

    def feed(self, text: str, columns: int) -> str:
        if columns < _MIN_COLUMNS:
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
        self._column, self._word = 0, ""  # A word as long as the line has to be cut.
        return "\n"


class Display:
    def __init__(self, *, wraps_words: bool) -> None:
        self._is_terminal = sys.stdout.isatty()
        self._wrapper = WordWrapper() if wraps_words and self._is_terminal else None
        self._is_thinking = False
        self._last_text = ""
        self._held = ""  # A trailing carriage return is held back, as a line feed may follow.

    def think(self, text: str) -> None:
        if text and not self._is_thinking:
            self._write("Thinking...\n", _GREY + _BOLD)
            self._is_thinking = True
        self._write(text, _GREY)

    def say(self, text: str) -> None:
        if text and self._is_thinking:
            self.end_line()
            self._write("...done thinking.\n\n", _GREY + _BOLD)
            self._is_thinking = False
        self._write(text)

    def end_line(self) -> None:
        if self._last_text and not self._last_text.endswith("\n"):
            self._write("\n")

    def finish(self) -> None:
        self._write("\n\n")

    def _write(self, text: str, style: str = "") -> None:
        if not text:
            return
        self._last_text, text = text, self._held + text
        self._held = "\r" if self._is_terminal and text.endswith("\r") else ""
        text = printable(text.removesuffix(self._held))
        if self._wrapper:
            text = self._wrapper.feed(text, shutil.get_terminal_size().columns)
        print(style + text + _PLAIN if style and self._is_terminal else text, end="", flush=True)


def show_reply(
    lines: Generator[JsonReply], *, wraps_words: bool, hides_thinking: bool, is_verbose: bool
) -> JsonReply:
    """Prints the lines of /api/chat or /api/generate, and returns the reply as a message."""
    display = Display(wraps_words=wraps_words)
    thoughts, texts = [], []
    with closing(lines), ExitStack() as waiting:
        try:
            waiting.enter_context(spinner())
            for line in lines:
                message = line.get("message") or line
                thought = message.get("thinking", "")
                text = message.get("content") or line.get("response", "")
                thoughts.append(thought)
                texts.append(text)
                if text or (thought and not hides_thinking):
                    waiting.close()  # The spinner stops at the first visible output.
                    display.think("" if hides_thinking else thought)
                    display.say(text)
        except BaseException:
            display.end_line()
            raise
    display.finish()
    print_warnings(line)
    if is_verbose:
        print_stderr(_timings(line))
    return {"role": "assistant", "content": "".join(texts), "thinking": "".join(thoughts) or None}


def _timings(last: JsonReply) -> str:
    rows = {}
    for stage in ("total", "load", "prompt_eval", "eval"):
        label = stage.replace("_", " ")
        count, nanoseconds = last.get(f"{stage}_count"), last.get(f"{stage}_duration")
        if count:
            rows[f"{label} count:"] = f"{count} token(s)"
        if cached := last.get(f"{stage}_cached_count"):
            rows["prompt cached:"] = f"{cached} token(s)"
        if nanoseconds:
            rows[f"{label} duration:"] = formats.duration(nanoseconds)
        if count and nanoseconds:
            computed = count - (cached or 0)
            rows[f"{label} rate:"] = f"{computed / nanoseconds * 1e9:.2f} tokens/s"
    if drafted := last.get("draft_count"):
        rows["draft accepted:"] = f"{last.get('draft_accepted_count', 0)} of {drafted} token(s)"
    return "\n".join(f"{label:<22}{value}" for label, value in rows.items())
