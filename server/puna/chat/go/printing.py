"""Go's print, println and printf. A mistake in a format is printed, as Go does, not raised."""

import re
from collections.abc import Iterator

from puna.chat.go.faults import MAX_PRINTF_WIDTH, GoError, join_bounded
from puna.chat.go.values import Value, is_integer, type_name
from puna.chat.go.verbs import Spec, format_value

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


def sprint(*values: Value) -> str:
    def pieces() -> Iterator[str]:
        previous: Value = ""
        for value in values:
            if not isinstance(value, str) and not isinstance(previous, str):
                yield " "
            yield format_value(value)
            previous = value

    return join_bounded("", pieces())


def sprintln(*values: Value) -> str:
    return join_bounded(" ", map(format_value, values)) + "\n"


def sprintf(pattern: Value, *values: Value) -> str:
    if not isinstance(pattern, str):
        raise GoError(f"printf needs a string as its format, not {type_name(pattern)}")
    return join_bounded("", _Formatter(values).pieces(pattern))


class _Formatter:
    """Hands one call's arguments to its directives."""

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
        """A width or precision, written out or, for `*`, taken from the arguments."""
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
