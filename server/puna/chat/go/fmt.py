"""Go's fmt package. As in Go, a mistake in a format string is printed rather than raised."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

from puna.chat.go.text import format_magnitude, quote, to_bytes
from puna.chat.go.values import (
    COMPOSITES,
    MAX_PRINTF_WIDTH,
    Byte,
    GoError,
    Map,
    Slice,
    Struct,
    Value,
    is_integer,
    join_bounded,
    type_name,
)

_INTEGER_BASES = {"v": "d", "d": "d", "b": "b", "o": "o", "O": "o", "x": "x", "X": "X"}
_INTEGER_PREFIXES = {"b": "0b", "o": "0", "x": "0x", "X": "0X"}

_DIRECTIVE = re.compile(
    r"""
    % (?P<flags> [-+\# 0]* )
    (?P<width_index> \[[^]]*] )? (?P<width> \* | [0-9]* )
    (?: \.(?=.) (?P<precision_index> \[[^]]*] )? (?P<precision> \* | [0-9]* ) )?
    (?P<verb_index> \[[^]]*] )? (?P<verb> .? )
    """,
    re.VERBOSE | re.DOTALL,
)
_ARGUMENT_INDEX = re.compile(r"\[([0-9]{1,6})]")


@dataclass(frozen=True, slots=True)
class Spec:
    """One printf directive, such as `%-8.2f`."""

    verb: str = "v"
    flags: str = ""
    width: int = 0
    precision: int | None = None
    is_go_syntax: bool = False
    names_fields: bool = False

    @classmethod
    def of(cls, verb: str, flags: str, width: int, precision: int | None) -> Self:
        if verb != "v":
            return cls(verb, flags, width, precision)
        # Under %v, the flags # and + choose a style and lose their usual meanings.
        others = flags.replace("#", "").replace("+", "")
        return cls(verb, others, width, precision, "#" in flags, others != flags)

    @property
    def pads_with_zeros(self) -> bool:
        return "0" in self.flags and "-" not in self.flags

    def pad(self, text: str, *, may_use_zeros: bool = True) -> str:
        if "-" in self.flags:
            return text.ljust(self.width)
        return text.rjust(self.width, "0" if may_use_zeros and self.pads_with_zeros else " ")

    def sign(self, is_negative: bool) -> str:
        if is_negative:
            return "-"
        if "+" in self.flags:
            return "+"
        return " " if " " in self.flags else ""


_DEFAULT_SPEC = Spec()


def show(value: Value) -> str:
    """Return the text that `{{ value }}` prints."""
    return format_value(printable(value))


def printable(value: Value) -> Value:
    """Unlike fmt, a template prints nil as "<no value>" and dereferences pointers."""
    if isinstance(value, Struct) and value.is_pointer:
        return replace(value, type=replace(value.type, name=value.type.name.removeprefix("*")))
    return "<no value>" if value is None else value


def format_value(value: Value, spec: Spec = _DEFAULT_SPEC) -> str:
    text: str | None
    if spec.verb == "T":
        text = _string(type_name(value), replace(spec, verb="s"))
    elif value is None:
        text = spec.pad("<nil>") if spec.verb == "v" else f"%!{spec.verb}(<nil>)"
    elif isinstance(value, str):
        text = _string(value, spec)
    elif isinstance(value, bool):
        text = spec.pad(str(value).lower()) if spec.verb in "tv" else None
    elif isinstance(value, int):
        text = _integer(value, spec)
    elif isinstance(value, COMPOSITES):
        text = _composite(value, spec)
    elif spec.verb in "vbeEfFgGxX":
        text = _float(value, spec) if isinstance(value, float) else _complex(value, spec)
    else:
        text = None
    if text is None:
        return f"%!{spec.verb}({type_name(value)}={format_value(value, replace(spec, verb='v'))})"
    return text


def _string(value: str, spec: Spec) -> str | None:
    if spec.verb in "xX":
        return spec.pad(_hex_bytes(to_bytes(value)[: spec.precision], spec))
    value = value[: spec.precision]
    if spec.verb == "q" and "#" in spec.flags and _fits_backquotes(value):
        return spec.pad(f"`{value}`")
    if spec.verb == "q" or spec.is_go_syntax:
        return spec.pad(quote(value, ascii_only="+" in spec.flags))
    return spec.pad(value) if spec.verb in "sv" else None


def _fits_backquotes(text: str) -> bool:
    return not any((c < " " and c != "\t") or c in "`\x7f\ufeff" for c in text)


def _hex_bytes(data: bytes, spec: Spec) -> str:
    prefix = "0x" if "#" in spec.flags and data else ""
    digits = data.hex(" ").replace(" ", " " + prefix) if " " in spec.flags else data.hex()
    return (prefix + digits).upper() if spec.verb == "X" else prefix + digits


def _integer(value: int, spec: Spec) -> str | None:
    if spec.verb in "cqU":
        return _code_point(value, spec)
    if spec.verb not in _INTEGER_BASES:
        return None
    if spec.is_go_syntax and isinstance(value, Byte):
        spec = replace(spec, verb="x", flags=spec.flags + "#")
    if spec.precision == 0 and value == 0:
        return " " * spec.width
    sign = spec.sign(value < 0)
    digits = format(abs(value), _INTEGER_BASES[spec.verb])
    if spec.precision is not None:
        digits = digits.zfill(spec.precision)
    elif spec.pads_with_zeros:
        digits = digits.zfill(spec.width - len(sign))
    prefix = _INTEGER_PREFIXES.get(spec.verb, "") if "#" in spec.flags else ""
    if spec.verb == "O":
        prefix = "0o"
    elif spec.verb == "o" and digits.startswith("0"):
        prefix = ""
    return spec.pad(sign + prefix + digits, may_use_zeros=False)


def _code_point(value: int, spec: Spec) -> str:
    is_valid = 0 <= value <= 0x10FFFF and not 0xD800 <= value <= 0xDFFF
    character = chr(value) if is_valid else "\ufffd"
    if spec.verb == "c":
        return spec.pad(character)
    if spec.verb == "q":
        return spec.pad(quote(character, mark="'", ascii_only="+" in spec.flags))
    text = f"U+{value % 2**64:0{max(spec.precision or 0, 4)}X}"
    if "#" in spec.flags and is_valid and character.isprintable():
        text += f" '{character}'"
    return spec.pad(text, may_use_zeros=False)


def _float(value: float, spec: Spec) -> str:
    if not math.isfinite(value):
        text = spec.sign(False) + "NaN" if math.isnan(value) else f"{value:+}".title()
        return spec.pad(text, may_use_zeros=False)
    sign = spec.sign(math.copysign(1, value) < 0)
    verb = "g" if spec.verb == "v" else spec.verb.lower()
    digits = format_magnitude(value, verb, spec.precision, keep_point="#" in spec.flags)
    if spec.pads_with_zeros:
        digits = digits.rjust(spec.width - len(sign), "0")
    return spec.pad(sign + (digits.upper() if spec.verb.isupper() else digits))


def _complex(value: complex, spec: Spec) -> str:
    signed = replace(spec, verb=spec.verb.replace("v", "g"), flags=spec.flags + "+")
    return f"({_float(value.real, spec)}{_float(value.imag, signed)}i)"


def _composite(value: Slice | Map | Struct, spec: Spec) -> str:
    if spec.is_go_syntax:
        if not isinstance(value, Struct) and value.is_nil:
            return f"{value.type.name}(nil)"
        return f"{value.type.name.replace('*', '&')}{{{_members(value, spec, ', ')}}}"
    if spec.verb in "vsqxX" and "String" in value.type.methods:
        return format_value(value.type.methods["String"](value), spec)
    members = _members(value, spec, " ")
    if isinstance(value, Struct):
        return f"{'&' * value.is_pointer}{{{members}}}"
    return f"map[{members}]" if isinstance(value, Map) else f"[{members}]"


def _members(value: Slice | Map | Struct, spec: Spec, separator: str) -> str:
    def member(item: Value) -> str:
        if item is None:
            return "interface {}(nil)" if spec.is_go_syntax else "<nil>"
        return format_value(item, spec)

    if isinstance(value, Slice):
        pieces = (member(item) for item in value)
    elif isinstance(value, Map):
        pieces = (f"{member(key)}:{member(item)}" for key, item in value.items())
    elif spec.names_fields:
        pieces = (f"{name}:{member(item)}" for name, item in value.fields.items())
    else:
        pieces = (member(item) for item in value.fields.values())
    return join_bounded(separator, pieces)


def sprint(*values: Value) -> str:
    """As in Go, a space separates two neighbours if neither is a string."""
    pieces = (
        ("" if isinstance(previous, str) or isinstance(value, str) else " ") + format_value(value)
        for previous, value in pairwise(("", *values))
    )
    return join_bounded("", pieces)


def sprintln(*values: Value) -> str:
    return join_bounded(" ", map(format_value, values)) + "\n"


def sprintf(pattern: Value, *values: Value) -> str:
    if not isinstance(pattern, str):
        raise GoError(f"printf needs a string as its format, not {type_name(pattern)}")
    return join_bounded("", _Formatter(values).pieces(pattern))


class _Formatter:
    """Matches the arguments of one printf call to the directives of its format."""

    def __init__(self, values: tuple[Value, ...]) -> None:
        self._values = values
        self._next = 0
        self._is_reordered = False
        self._has_bad_index = False

    def pieces(self, pattern: str) -> Iterator[str]:
        position = 0
        for directive in _DIRECTIVE.finditer(pattern):
            yield pattern[position : directive.start()]
            yield from self._directive(directive)
            position = directive.end()
        yield pattern[position:]
        if self._next < len(self._values) and not self._is_reordered:
            extras = map(_with_type, self._values[self._next :])
            yield f"%!(EXTRA {join_bounded(', ', extras)})"

    def _directive(self, directive: re.Match[str]) -> Iterator[str]:
        self._has_bad_index = False
        flags, verb = directive["flags"], directive["verb"]
        width = self._size(directive["width_index"], directive["width"])
        if width is None:
            yield "%!(BADWIDTH)"
        elif width < 0:
            flags += "-"
        precision = None
        if directive["precision"] is not None:
            self._has_bad_index |= bool(directive["width_index"] and not directive["width"])
            precision = self._size(directive["precision_index"], directive["precision"])
            if precision is None or precision < 0:
                precision = None
                yield "%!(BADPREC)"
        self._seek(directive["verb_index"])
        yield self._apply(Spec.of(verb, flags, abs(width or 0), precision))

    def _apply(self, spec: Spec) -> str:
        if spec.verb in ("", "%"):
            return spec.verb or "%!(NOVERB)"
        if self._has_bad_index:
            return f"%!{spec.verb}(BADINDEX)"
        if self._next >= len(self._values):
            return f"%!{spec.verb}(MISSING)"
        return format_value(self._take(), spec)

    def _size(self, index: str | None, text: str) -> int | None:
        """Parse a width or precision. A `*` takes it from the next argument."""
        self._seek(index)
        if text == "*":
            size = self._take() if self._next < len(self._values) else None
        else:
            self._has_bad_index |= bool(index and text)
            size = int(text.lstrip("0")[:18] or 0)
        if size is None or not is_integer(size):
            return None
        if abs(size) > MAX_PRINTF_WIDTH:
            raise GoError(f"a width or precision in printf is above {MAX_PRINTF_WIDTH}")
        return int(size)

    def _seek(self, index: str | None) -> None:
        if index is None:
            return
        self._is_reordered = True
        match = _ARGUMENT_INDEX.fullmatch(index)
        if match and 1 <= int(match[1]) <= len(self._values):
            self._next = int(match[1]) - 1
        else:
            self._has_bad_index = True

    def _take(self) -> Value:
        self._next += 1
        return self._values[self._next - 1]


def _with_type(value: Value) -> str:
    return "<nil>" if value is None else f"{type_name(value)}={format_value(value)}"
