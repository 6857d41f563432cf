"""Go's byte strings, and Go's ways of escaping strings and formatting floats.

A Go string is held in a `str`. A byte that is not part of a character is held as a lone surrogate
until the prompt is finished.
"""

import math
import re
import struct
from decimal import Decimal
from urllib.parse import quote_plus

_SURROGATE = re.compile("[\ud800-\udfff]")
# `chat.escaping` breaks special tokens with private-use characters, so these must pass unchanged.
_FIRST_PRIVATE_USE = "\U000f0000"
_NOT_PRIVATE_USE = re.compile(f"[^{_FIRST_PRIVATE_USE}-\U0010ffff]+")
_NOT_PLAIN_IN_QUOTES = re.compile(r"""[^ -~]|["'\\]""")
_NOT_PLAIN_IN_JS = re.compile(r"""[^ -\x7f]|["'\\<>&=]""")
_HTML_ENTITIES = str.maketrans(
    {"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&#34;", "'": "&#39;", "\0": "\ufffd"}
)

CONTROL_ESCAPES = dict(zip("\a\b\f\n\r\t\v", "abfnrtv", strict=True))


def to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def from_bytes(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def without_surrogates(text: str) -> str:
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def repair_utf8(text: str) -> str:
    """Rejoin characters that were written byte by byte, and replace the bytes left over."""
    if text.isascii() or not _SURROGATE.search(text):
        return text
    return without_surrogates(from_bytes(to_bytes(text)))


def quote(text: str, *, mark: str = '"', ascii_only: bool = False) -> str:
    """Return `text` as a Go literal."""

    def escape(match: re.Match[str]) -> str:
        character = match[0]
        code = ord(character)
        if character in (mark, "\\"):
            return "\\" + character
        if character in CONTROL_ESCAPES:
            return "\\" + CONTROL_ESCAPES[character]
        if character >= _FIRST_PRIVATE_USE:
            return character
        if character.isprintable() and (character.isascii() or not ascii_only):
            return character
        if character.isascii() or _SURROGATE.match(character):
            return f"\\x{code & 0xFF:02x}"
        return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"

    return mark + _NOT_PLAIN_IN_QUOTES.sub(escape, text) + mark


def escape_html(text: str) -> str:
    return text.translate(_HTML_ENTITIES)


def escape_js(text: str) -> str:
    def escape(match: re.Match[str]) -> str:
        character = match[0]
        if character in "\"'\\":
            return "\\" + character
        if character >= _FIRST_PRIVATE_USE or _SURROGATE.match(character):
            return character
        if character.isprintable() and not character.isascii():
            return character
        return f"\\u{ord(character):04X}"

    return _NOT_PLAIN_IN_JS.sub(escape, text)


def escape_query(text: str) -> str:
    return _NOT_PRIVATE_USE.sub(lambda match: quote_plus(to_bytes(match[0])), text)


def shortest(value: float, *, plain_exponents: range) -> str:
    """Format `value` with the fewest digits, as a plain decimal within `plain_exponents`."""
    sign, digits, scale = Decimal(repr(value)).as_tuple()
    exponent = len(digits) + int(scale) - 1 if value else 0
    significant = "".join(map(str, digits)).rstrip("0") or "0"
    scientific = f"{'-' * sign}{significant[0]}.{significant[1:]}".rstrip(".") + f"e{exponent:+03d}"
    return f"{Decimal(scientific):f}" if exponent in plain_exponents else scientific


def format_magnitude(value: float, verb: str, precision: int | None, *, keep_point: bool) -> str:
    """Format a finite float without its sign, for one of the verbs b, e, f, g and x."""
    value = abs(value)
    if verb == "b":
        exponent, fraction = divmod(struct.unpack("<Q", struct.pack("<d", value))[0], 2**52)
        return f"{fraction + 2**52 * bool(exponent)}p{max(exponent, 1) - 1075:+d}"
    if verb == "x":
        return _hexadecimal(value, precision)
    if verb == "g" and precision is None and not keep_point:
        return shortest(value, plain_exponents=range(-4, 6))
    return format(value, f"{'#' * keep_point}.{6 if precision is None else precision}{verb}")


def _hexadecimal(value: float, precision: int | None) -> str:
    fraction, exponent = math.frexp(value)
    places = 13 if precision is None else min(precision, 13)
    mantissa = round(fraction * 2 * 16**places)
    if mantissa == 2 * 16**places:
        mantissa, exponent = mantissa // 2, exponent + 1
    digits = f"{mantissa:0{places + 1}x}"
    tail = digits[1:].rstrip("0") if precision is None else digits[1:].ljust(precision, "0")
    return f"0x{digits[0]}.{tail}".rstrip(".") + f"p{exponent - 1 if value else 0:+03d}"
