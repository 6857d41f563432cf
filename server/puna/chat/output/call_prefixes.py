"""The texts that a tool call may start and end with, as its template writes them or with a slip."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache

from puna.chat.output.cursor import Cursor, Parsing
from puna.chat.output.patterns import (
    ARGUMENTS,
    NAME,
    atoms,
    is_distinct,
    is_marker,
    less_one_marker,
    markers,
    matcher,
    padding,
)
from puna.chat.output.reply_format import CallSyntax, Envelope, KeyValuePairs, ReplyFormat

Prefixes = tuple[str, ...]

_LIST_START = re.compile(rf"\[\s*{ARGUMENTS}")
_AFTER_MARKERS = (">" + ARGUMENTS, "]" + ARGUMENTS)


@lru_cache(maxsize=64)
def first_prefixes(syntax: CallSyntax | None) -> Prefixes:
    """Return the prefixes that count at the start of a reply, or right after its thinking."""
    if not syntax:
        return ()
    marked = [syntax.next] if syntax.next and is_distinct(syntax.next) else []
    own = [syntax.prefix_after_text, syntax.prefix, syntax.prefix_after_thinking]
    prefixes = _unique([*own, *syntax.other_prefixes, *marked])
    if isinstance(syntax.layout, Envelope):
        return _unique([*prefixes, *map(_toggle_bracket, prefixes)])
    return prefixes


@lru_cache(maxsize=64)
def prefixes_in_text(syntax: CallSyntax | None) -> Prefixes:
    """Return the prefixes that count in the middle of content."""
    if not syntax:
        return ()
    own, inner = syntax.prefix_after_text, first_prefixes(replace(syntax, next=None))
    return tuple(each for each in inner if is_distinct(each) or each == own)


@lru_cache(maxsize=64)
def next_prefixes(syntax: CallSyntax) -> Prefixes:
    """Return the prefixes that may follow a call. Models write commas that templates omit."""
    prefixes = [] if syntax.next is None else [syntax.next, "," + syntax.next]
    if not is_distinct(syntax.prefix):
        prefixes += [mark + syntax.prefix for mark in ";,"]
    if isinstance(syntax.layout, Envelope):
        prefixes += [ARGUMENTS, "," + ARGUMENTS]
    return _unique(prefixes)


@lru_cache(maxsize=64)
def loose_prefixes(syntax: CallSyntax) -> Prefixes:
    """Return the prefixes of a model that slips: one marker is missing, or all the outer ones."""
    own = _unique([syntax.prefix_after_text, syntax.prefix, syntax.next])
    loose = [each for prefix in own for each in (*_unwrapped(prefix), *less_one_marker(prefix))]
    if isinstance(syntax.layout, Envelope):
        loose += [*map(_toggle_bracket, loose)]
    elif syntax.layout is None:  # The arguments may be in a list, which does not start with "{".
        loose += [each.removesuffix(ARGUMENTS) for each in own if each.endswith(_AFTER_MARKERS)]
    strict = first_prefixes(syntax)
    return _unique([*strict, *loose])[len(strict) :]


@lru_cache(maxsize=64)
def loose_prefixes_in_text(syntax: CallSyntax) -> Prefixes:
    """Return those that prose does not have."""
    strict = prefixes_in_text(syntax)
    loose = _unique([*strict, syntax.next, *loose_prefixes(syntax)])[len(strict) :]
    return tuple(filter(is_distinct, loose))


@lru_cache(maxsize=64)
def loose_prefixes_of_lines(syntax: CallSyntax) -> Prefixes:
    """Return those that prose may have too. They need a line's start, and a marker later on."""
    plain = (each.lstrip() for each in loose_prefixes(syntax) if not is_distinct(each))
    return (
        tuple("\n" + each for each in plain if not each.startswith(","))
        if own_markers(syntax)
        else ()
    )


def own_markers(syntax: CallSyntax) -> list[str]:
    key = syntax.layout.key if isinstance(syntax.layout, KeyValuePairs) else ""
    return markers(syntax.prefix + key + syntax.tail + syntax.ending)


def accept_ending(cursor: Cursor, syntax: CallSyntax) -> Parsing[None]:
    """Consume what follows the tail of the last call."""
    ending = syntax.ending
    # A model may or may not put its calls in a list, whatever its template does.
    if isinstance(syntax.layout, Envelope):
        ending = ending.lstrip().removeprefix("]")
        if (yield from cursor.accept(matcher("]"))):
            yield from cursor.accept_loosely(syntax.tail)
    yield from cursor.accept_loosely(ending)


def is_clear_of_prose(cursor: Cursor, syntax: CallSyntax, extra_chars: str) -> Parsing[bool]:
    """Whether another call or the end of the reply follows the arguments that end here."""
    start = cursor.offset
    yield from cursor.accept_loosely(syntax.tail)
    is_clear = bool((yield from cursor.peek_any(next_prefixes(syntax), extra_chars)))
    if not is_clear:
        yield from accept_ending(cursor, syntax)
        is_clear = yield from cursor.ends_after()
    if not is_clear:
        later = (*prefixes_in_text(syntax), *loose_prefixes_in_text(syntax))
        is_clear = bool((yield from cursor.peek_any(later, extra_chars)))
    cursor.seek(start)
    return is_clear


def call_marker(form: ReplyFormat) -> str:
    """Return the atom that starts every call and occurs in no other framing, or else ""."""
    starts = {atoms(prefix)[0][0] for prefix in prefixes_in_text(form.calls)}
    thinking = [form.thinking.opener, form.thinking.closer] if form.thinking else []
    marker = atoms(form.calls.prefix)[0][0] if form.calls else ""
    is_shared = any(marker in text for text in (*form.openers, form.text_closer, *thinking))
    return marker if marker in starts and not is_shared else ""


def _unwrapped(prefix: str) -> Iterator[str]:
    """Yield what is left of the prefix after each marker that comes before the tool's name."""
    for atom in atoms(prefix):
        rest = prefix[atom.end() :]
        if NAME in prefix and NAME not in rest:
            return
        if is_marker(atom[0]) and rest.strip():
            yield padding(prefix) + rest.lstrip()


def _toggle_bracket(prefix: str) -> str:
    """Add a list's opening bracket to the prefix, or remove the one that it has."""
    bare, count = _LIST_START.subn(ARGUMENTS, prefix)
    return bare if count else prefix.replace(ARGUMENTS, "[" + ARGUMENTS)


def _unique(prefixes: Iterable[str | None]) -> Prefixes:
    """Drop the prefixes that differ from an earlier one only in whitespace."""
    first: dict[str, str] = {}
    for prefix in filter(None, prefixes):
        first.setdefault("".join(prefix.split()), prefix)
    return tuple(first.values())
