"""Numbers as Go spells them."""

import math
import struct
from decimal import Decimal


def shortest(value: float, *, plain_exponents: range) -> str:
    """The fewest digits that read back as `value`, with an exponent outside `plain_exponents`."""
    sign, digits, scale = Decimal(repr(value)).as_tuple()
    exponent = len(digits) + int(scale) - 1 if value else 0
    significant = "".join(map(str, digits)).rstrip("0") or "0"
    scientific = f"{'-' * sign}{significant[0]}.{significant[1:]}".rstrip(".") + f"e{exponent:+03d}"
    return f"{Decimal(scientific):f}" if exponent in plain_exponents else scientific


def spell_magnitude(value: float, verb: str, precision: int | None, *, keep_point: bool) -> str:
    """Spell a finite float without its sign, for one of the verbs b, e, f, g and x."""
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
