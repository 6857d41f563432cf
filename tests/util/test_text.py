import pytest

from puna.errors import BadRequestError
from puna.util.text import decode_text

ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("text", ["", "a", "Hi,\r\n\u4e16\u754c \U0001f999\n", "\xc9t\xe9\n"])
def test_every_unicode_encoding_gives_the_same_text(text, mark, encoding):
    assert decode_text((mark + text).encode(encoding)) == text


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("text", ["\u4e16\u754c\n", "\u041f\u0440\u0438 \u0432\n", "\U0001f999\n"])
def test_a_marked_file_may_begin_in_any_script(text, encoding):
    assert decode_text(("\ufeff" + text).encode(encoding)) == text


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a\r\nb\rcaf\xe9\n", "line 3: the text is not valid UTF-8"),
        (b"\xef\xbb\xbfa\n\xe9", "line 2: the text is not valid UTF-8"),
        ("\ufeffa\nb".encode("utf-16-be")[:-1], "line 2: the text is not valid UTF-16"),
        ("a\n\nb".encode("utf-32-le")[:-1], "line 3: the text is not valid UTF-32-LE"),
        ("\u041f\u0440\u0438 \u0432".encode("utf-16-le"), "line 1: .* no byte order mark"),
        (b"ab\ncd\0", "line 2: the text is binary, .* NUL byte"),
    ],
)
def test_anything_else_is_refused_with_its_line_and_the_cause(data, message):
    with pytest.raises(BadRequestError, match=f"^notes.txt: {message}.*; save the file as UTF-8$"):
        decode_text(data, "notes.txt")


def test_text_that_is_only_passed_on_is_kept_with_a_warning():
    warnings = []
    assert decode_text(b"ab\0", "stdin", warn=warnings.append) == "ab\0"
    assert decode_text(b"caf\xe9", "stdin", warn=warnings.append) == "caf\ufffd"
    assert warnings == [
        "stdin is not valid UTF-8 (first at byte 3); what could not be read became U+FFFD"
    ]
