"""Sizes, times, word wrap and control characters."""

import io
import re
from contextlib import redirect_stdout

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from puna.cli import formats
from puna.cli.display import Display, WordWrapper
from puna.cli.terminal import printable

DAY = 86400


@pytest.mark.parametrize(
    ("write", "value", "text"),
    [
        (formats.size, 999, "999 B"),
        (formats.size, 2_000_000_000, "2 GB"),
        (formats.size, 2_019_393_189, "2.0 GB"),
        (formats.size, 19_999_999, "19 MB"),
        (formats.relative_time, -0.5, "Less than a second ago"),
        (formats.relative_time, 3599, "59 minutes from now"),
        (formats.relative_time, -5399, "About an hour ago"),
        (formats.relative_time, -5400, "2 hours ago"),
        (formats.relative_time, -13 * DAY, "13 days ago"),
        (formats.relative_time, -100 * DAY, "3 months ago"),
        (formats.relative_time, -800 * DAY, "2 years ago"),
        (formats.duration, 100, "100ns"),
        (formats.duration, 426_400, "426.4µs"),
        (formats.duration, 10_000_000, "10ms"),
        (formats.duration, 123_250_000_000, "2m3.25s"),
        (formats.duration, 3600 * 10**9, "1h0m0s"),
    ],
)
def test_amounts_are_written_as_ollama_writes_them(write, value, text):
    assert write(value) == text


def on_screen(output):
    """Applies each erasure; only narrow characters are ever erased."""
    while erasure := re.search(r"\x1b\[(\d+)D\x1b\[K", output):
        output = output[: erasure.start() - int(erasure[1])] + output[erasure.end() :]
    return output


@given(st.lists(st.text("aaabbé 世\t\n", max_size=40), max_size=8), st.integers(15, 40))
def test_wrapped_text_fits_loses_nothing_and_does_not_depend_on_its_pieces(pieces, columns):
    wrapper, text = WordWrapper(), "".join(pieces)
    output = "".join(wrapper.feed(piece, columns) for piece in pieces)
    assert output == WordWrapper().feed(text, columns)
    screen = on_screen(output)
    assert all(cell_len(line.expandtabs()) <= columns for line in screen.split("\n"))
    assert "".join(screen.split()) == "".join(text.split())
    assert all(word in screen for word in re.findall("[abé]+", text) if len(word) < columns - 5)


class Screen(io.StringIO):
    def isatty(self):
        return True


def displayed(pieces, stream, write=Display.say):
    with redirect_stdout(stream):
        display = Display(wraps_words=True)
        for piece in pieces:
            write(display, piece)
        display.finish()
    return stream.getvalue()


def test_a_carriage_return_is_spelled_on_a_terminal_unless_it_ends_a_line():
    text, shown = "rm -rf\rls\r\nnext\r\r\n", "rm -rf\\x0dls\nnext\\x0d\n"
    assert printable(text, Screen()) == shown
    assert displayed(list(text), Screen()) == shown + "\n\n"


@given(st.lists(st.text("a\r\n\b\x1b\x85", max_size=4), max_size=4))
def test_no_cut_of_a_reply_gets_a_control_character_to_a_terminal_or_changes_a_pipes_text(pieces):
    text = "".join(pieces)
    assert displayed(pieces, Screen()) == displayed([text], Screen())
    assert not re.search("[\r\b\x1b\x85]", displayed(pieces, Screen()).replace("\x1b[", ""))
    assert "\r" not in displayed(pieces, Screen(), Display.think)
    assert displayed(pieces, io.StringIO()) == text + "\n\n"
