"""Reads arguments that are written one by one, in tags or as in a Python call.

Such a value has no escapes, so a marker in it may be quoted text or a slip. The plain reading ends
each value at the first closer that more of the call follows. Where that leaves a doubt, readings
in which a value quotes markers are tried. Only if none is well formed is a slip mended, and then
no value may hold any markup.
"""

import html
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from puna.chat.output import patterns
from puna.chat.output.call_prefixes import is_clear_of_prose
from puna.chat.output.cursor import Cursor, MismatchError, Parsing
from puna.chat.output.literals import LiteralReader, read_literal, unescape
from puna.chat.output.patterns import KEY, atoms, finder, is_distinct, markers, matcher
from puna.chat.output.reply_format import CallSyntax, KeyValuePairs, ValueStyle
from puna.chat.output.tool_schemas import ToolSchema, read_elements

_ONE_LINE_LITERAL = {quote: re.compile(rf"(?:[^\\\n{quote}]|\\.)*+") for quote in "\"'"}
_LINE_END = re.compile(r"(?:[ \t]{0,8}\r?\n|[ \t]{0,8}\r?\Z)?")
_ONE_CHARACTER = re.compile(r"(?s).?")
_TAG_START = re.compile(r"<[^\s<>=]{3,}")
_REST_OF_A_TAG = tuple("<>\"'=")


class _Way(Enum):
    PLAIN = auto()
    NESTED = auto()  # A closer belongs to the latest opener in the value, and no key comes twice.
    NESTED_TO_END = auto()  # Besides, a call's end is quoted text if prose follows it.
    MENDED = auto()


@dataclass(slots=True)
class _Reading:
    way: _Way
    arguments: dict[str, Any] = field(default_factory=dict)
    texts: list[str] = field(default_factory=list)  # These are the values that were not literals.
    is_whole: bool = False
    end: int = 0

    @property
    def nests(self) -> bool:
        return self.way in (_Way.NESTED, _Way.NESTED_TO_END)


class PairReader:
    def __init__(
        self,
        cursor: Cursor,
        syntax: CallSyntax,
        tool: ToolSchema,
        names: Collection[str],
        *,
        is_constrained: bool,
    ) -> None:
        pairs = syntax.layout
        assert isinstance(pairs, KeyValuePairs)
        self._cursor, self._syntax, self._is_constrained = cursor, syntax, is_constrained
        self._pairs, self._tool, self._names = pairs, tool, names
        self._schemas = tool.properties
        self._extra_chars = patterns.unusual_characters([*self._schemas])
        self._name_chars = patterns.unusual_characters([*names])
        self._styles = sorted(pairs.styles, key=lambda style: -len(style.before.strip()))
        self._string, self._number = pairs.style_of("string"), pairs.style_of("number")
        self._closer = patterns.through_first_marker(syntax.tail)
        # Quotation marks cannot nest, as the same one opens and closes a value.
        self._has_tags = not self._string.before.strip().endswith(self._string.after.strip())
        opened = self._styles if self._has_tags else [self._string]
        self._openers = [pairs.separator + pairs.key + style.before for style in opened]
        self._reading = _Reading(_Way.PLAIN)

    def read(self, *, is_tentative: bool) -> Parsing[dict[str, Any]]:
        """With `is_tentative`, the caller takes the call only if no prose follows it."""
        cursor, start = self._cursor, self._cursor.offset
        plain = yield from self._try(_Way.PLAIN, start)
        if self._is_constrained and plain.is_whole:
            return plain.arguments
        has_openers = self._has_openers(plain)
        is_clear = plain.is_whole and (is_tentative or (yield from self._is_clear()))
        if self._string.after.strip() and (has_openers or not is_clear):
            for way in (_Way.NESTED_TO_END, _Way.NESTED)[: 1 + has_openers]:
                nested = yield from self._try(way, start)
                if self._is_well_formed(nested):
                    return nested.arguments
        # The quoted call in a file that was cut short, or that no call is known to hold, is text.
        is_unsure = (
            self._has_tags and has_openers and (is_tentative or (cursor.is_cut and not is_clear))
        )
        is_sound = self._is_well_formed(plain) and not is_unsure
        if not is_sound or self._may_have_swallowed(plain):
            mended = yield from self._try(_Way.MENDED, start)
            if self._is_mended(mended) and (is_tentative or (yield from self._is_clear())):
                return mended.arguments
        cursor.seek(plain.end)
        if not is_sound:
            raise MismatchError
        return plain.arguments

    def _is_clear(self) -> Parsing[bool]:
        return is_clear_of_prose(self._cursor, self._syntax, self._name_chars)

    def _try(self, way: _Way, start: int) -> Parsing[_Reading]:
        cursor = self._cursor
        reading = self._reading = _Reading(way)
        if way is not _Way.PLAIN and not cursor.may_reread:
            return reading
        cursor.seek(start)
        with suppress(MismatchError):
            has_conflict = False
            while not (yield from self._is_end_of_call()):
                key, style, is_damaged = yield from self._read_key()
                value = yield from self._read_value(key, style, is_damaged)
                has_conflict |= reading.arguments.setdefault(key, value) != value
                if self._pairs.separator.strip():
                    yield from cursor.accept(matcher(self._pairs.separator))
            reading.is_whole = not has_conflict
        reading.end = cursor.offset
        return reading

    def _is_well_formed(self, reading: _Reading) -> bool:
        """Whether the reading is whole, and no value has run on into a later key or call."""
        if not reading.is_whole:
            return False
        missing = self._tool.required - reading.arguments.keys()
        if any(found["key"] in missing for found in self._quoted_keys(reading)):
            return False
        closers = markers(self._string.after) if missing else []
        if any(closer in text for text in reading.texts for closer in closers):
            return False
        return not any(self._runs_on(text, reading) for text in reading.texts)

    def _runs_on(self, text: str, reading: _Reading) -> bool:
        after, syntax = self._string.after, self._syntax
        if self._has_tags and any(marker in text for marker in markers(after)):
            absent = self._schemas.keys() - reading.arguments.keys()
            for pattern, _ in self._damaged_keys():
                found = matcher(after + pattern, self._extra_chars).whole.finditer(text)
                if any(each["key"] in absent and not self._is_key(text, each) for each in found):
                    return True
        following = syntax.next or syntax.prefix
        call = is_distinct(following) and matcher(following, self._name_chars).whole.search(text)
        if not call or call.groupdict().get("name") not in self._names:
            return False
        ends = [each for each in markers(after + syntax.tail) if each not in syntax.prefix]
        ends.append(syntax.tail)
        ends += [after + each for each in ("", syntax.tail, *patterns.less_one_marker(syntax.tail))]
        before, *closers = ("".join(each.split()) for each in (text[: call.start()], *ends))
        return any(map(before.__contains__ if reading.nests else before.endswith, closers))

    def _is_key(self, text: str, damaged: re.Match[str]) -> bool:
        """Whether what looked like a closer and a damaged key has the whole key after all."""
        whole = (matcher(self._string.after + each, self._extra_chars) for each in self._openers)
        return any(each.whole.match(text, damaged.start()) for each in whole)

    def _may_have_swallowed(self, reading: _Reading) -> bool:
        """Whether a value has a key that the call lacks, just where the template would put it."""
        absent = self._schemas.keys() - reading.arguments.keys()
        needs_line = "\n" in patterns.padding(self._pairs.key)
        return any(
            found["key"] in absent
            and (not needs_line or "\n" in patterns.padding(found[0]))
            and ("required" not in self._tool.parameters or self._is_unlike_a_file(found))
            for found in self._quoted_keys(reading)
        )

    def _is_unlike_a_file(self, key: re.Match[str]) -> bool:
        """A file that quotes an optional key has lines before it and text after it."""
        if not key.start() or patterns.padding(key[0]) == " ":  # It is a word of a sentence.
            return False
        schema, rest = self._schemas[key["key"]], key.string[key.end() :]
        is_typed = not isinstance(self._tool.from_text(schema, rest.strip()), str)
        return is_typed or "\n" not in key.string[: key.start()]

    def _has_openers(self, reading: _Reading) -> bool:
        if self._has_tags:
            return any(self._quoted_keys(reading))
        return any(self._string.before.strip() in text for text in reading.texts)

    def _quoted_keys(self, reading: _Reading) -> Iterator[re.Match[str]]:
        for opener in dict.fromkeys(self._openers):
            for text in reading.texts:
                for found in matcher(opener, self._extra_chars).whole.finditer(text):
                    if is_distinct(self._pairs.key) or found["key"] in self._schemas:
                        yield found

    def _is_mended(self, reading: _Reading) -> bool:
        if not (reading.is_whole and reading.arguments and self._tool.fits(reading.arguments)):
            return False
        syntax, string = self._syntax, self._string
        framing = "\n".join(
            (syntax.prefix, self._pairs.key, string.before, string.after, syntax.tail)
        )
        # Half of a marker is markup too.
        stems = {marker[:-1] for marker in markers(framing)} | {*_TAG_START.findall(framing)}
        stems |= {string.quote} - {""}
        return not any(stem in text for text in reading.texts for stem in stems)

    def _damaged_keys(self) -> Iterator[tuple[str, ValueStyle]]:
        """Yield each way to write a key that lacks one marker, or the end of its tag."""
        for style in self._styles if self._has_tags else ():
            whole = self._pairs.key + style.before
            yield from ((each, style) for each in patterns.less_one_marker(whole))
            if not patterns.is_marker((last := atoms(whole)[-1])[0]) and last[0] != KEY:
                yield whole[: last.start()], style

    def _loose_closers(self, *, is_closed: bool) -> list[str]:
        """Return what may end the arguments of a model that slips. An open value may quote more."""
        syntax = self._syntax
        tails = (*patterns.less_one_marker(syntax.tail), syntax.tail + syntax.ending)
        later = filter(is_distinct, (syntax.ending, syntax.next or "") if is_closed else ())
        return [patterns.through_first_marker(each) for each in (*tails, *later) if each.strip()]

    def _is_end_of_call(self) -> Parsing[bool]:
        cursor = self._cursor
        if (yield from cursor.peek(matcher(self._closer))):
            return True
        if self._reading.way is not _Way.MENDED:
            return False
        if (yield from cursor.ends_after()):
            return not cursor.is_cut
        # The next call's first marker may be that of a key too.
        if (yield from cursor.peek_any(self._openers, self._extra_chars)):
            return False
        return bool(
            (yield from cursor.peek_any(self._loose_closers(is_closed=True), self._name_chars))
        )

    def _read_key(self) -> Parsing[tuple[str, ValueStyle, bool]]:
        """Return the key, its value's style, and whether the value lacks what opens it."""
        cursor, is_mending = self._cursor, self._reading.way is _Way.MENDED
        if found := (yield from self._key([(self._pairs.key + s.before, s) for s in self._styles])):
            key, style = found
            is_string = self._tool.types(self._schemas.get(key)) == {"string"}
            lacks_quote = is_string and self._string.after.strip() and not style.after.strip()
            if is_mending and lacks_quote and not (yield from cursor.peek_any("\"'")):
                return key, self._string, True
            return key, style, False
        if not (is_mending and (found := (yield from self._key(list(self._damaged_keys()))))):
            raise MismatchError
        if (yield from cursor.peek_any(_REST_OF_A_TAG)):
            raise MismatchError
        return *found, True

    def _key(self, ways: list[tuple[str, ValueStyle]]) -> Parsing[tuple[str, ValueStyle] | None]:
        found = []
        for pattern, style in ways:
            if match := (yield from self._cursor.peek(matcher(pattern, self._extra_chars))):
                found.append((match, style))
        if not found:
            return None
        # With only a colon after it, a key could also run on to a later pair's colon.
        match, style = min(found, key=lambda each: len(each[0]["key"]))
        self._cursor.advance(len(match[0]))
        return match["key"].strip(), style

    def _read_value(self, key: str, style: ValueStyle, is_damaged: bool) -> Parsing[Any]:
        schema = self._schemas.get(key)
        if not style.after.strip() and (yield from self._is_literal()):
            quote = "" if self._string.quote else self._string.after.strip()
            literals = LiteralReader(self._cursor, quote, self._is_constrained)
            return self._tool.coerce(schema, (yield from literals.value()))
        if style.before.endswith("\n") or (is_damaged and "\n" in style.before):
            yield from self._cursor.read_span(_LINE_END)
        elif style.before.endswith(" "):
            yield from self._cursor.skip_space()
        text = yield from self._read_text(key, style, is_damaged)
        self._reading.texts.append(text)
        if style.quote and _ONE_LINE_LITERAL[style.quote].fullmatch(text):
            text = unescape(text)
        if self._is_constrained:
            if not style.quote and self._tool.bare_strings(schema) is None:
                return read_literal(text, is_constrained=True)
        elif self._pairs.escapes_html:
            text = html.unescape(text)
        if KEY in style.after and self._tool.types(schema) & {"array", "object"}:
            with suppress(MismatchError):
                return read_elements(text, self._tool, schema)
        if style.json_type == "string" and style.before != self._number.before:
            return self._tool.coerce(schema, text)
        return self._tool.from_text(schema, text)

    def _is_literal(self) -> Parsing[bool]:
        """Whether a value with no closer is a literal. Models quote even where templates do not."""
        if self._is_constrained or self._string.after.strip():
            return True
        return (yield from self._cursor.skip_space()) in ("'", '"')

    def _read_text(self, key: str, style: ValueStyle, is_damaged: bool) -> Parsing[str]:
        """A value may contain its own closer, which ends it only if more of the call follows."""
        cursor, after, depth = self._cursor, style.after.replace(KEY, key), 0
        start, nested, unclosed = cursor.offset, self._nested(key, style), self._unclosed(after)
        stops = finder((after, *nested, *unclosed, *"\\" * bool(style.quote)), self._extra_chars)
        while True:
            yield from cursor.read_until(stops, lambda _: None)
            if cursor.is_at_end:
                raise MismatchError
            if opener := (yield from cursor.peek_any(nested, self._extra_chars, is_padded=True)):
                depth += 1
                cursor.advance(len(opener[0]))
            elif depth and (yield from cursor.accept(matcher(after, is_padded=True))):
                depth -= 1
            elif (yield from self._is_end_of_value(key, after, style.quote)):
                text = cursor.since(start)
                yield from cursor.accept(matcher(after))
                return text
            elif nested and (repeat := (yield from self._repeated_key(after))):
                cursor.advance(len(repeat[0]))
            elif found := (yield from cursor.peek_any(unclosed, self._extra_chars, is_padded=True)):
                # Of two slips in one pair, neither shows where the value lies.
                if is_damaged:
                    raise MismatchError
                if found.groupdict().get("key", key) in self._schemas:
                    return cursor.since(start)
                cursor.advance(1)
            elif cursor.advance(1) == "\\" and style.quote:
                yield from cursor.read_span(_ONE_CHARACTER)

    def _repeated_key(self, after: str) -> Parsing[re.Match[str] | None]:
        """A closer and a key that did not end the value are quoted together, and open nothing."""
        joints = [after + each for each in self._openers] if self._has_tags else []
        return self._cursor.peek_any(joints, self._extra_chars, is_padded=True)

    def _nested(self, key: str, style: ValueStyle) -> list[str]:
        """Return the patterns that open a quoted value inside this one."""
        if not (self._reading.nests and style.after.strip()):
            return []
        if not self._has_tags:
            return [style.before]
        # An element is closed only by its own name.
        return [each.replace(KEY, key) if KEY in style.after else each for each in self._openers]

    def _unclosed(self, after: str) -> list[str]:
        """Return the patterns that end a value whose closer is missing."""
        if self._reading.way is not _Way.MENDED:
            return []
        closers = filter(is_distinct, (self._closer, *self._loose_closers(is_closed=False)))
        keys = (self._pairs.separator + self._pairs.key + style.before for style in self._styles)
        return [patterns.padding(after) + each for each in (*keys, *closers)]

    def _is_end_of_value(self, key: str, after: str, quote: str) -> Parsing[bool]:
        cursor, pairs, syntax, reading = self._cursor, self._pairs, self._syntax, self._reading
        keys = [after + pairs.separator + pairs.key + style.before for style in self._styles]
        if found := (yield from cursor.peek_any(keys, self._extra_chars, is_padded=True)):
            return not (reading.nests and found["key"] in (key, *reading.arguments))
        if reading.way is _Way.NESTED_TO_END:
            return (yield from self._is_end_of_calls(after))
        if reading.way is _Way.MENDED and after.strip():
            if self._has_tags:
                return bool((yield from cursor.peek(matcher(after, is_padded=True))))
            if (yield from cursor.peek_any([after + syntax.tail[:1]], is_padded=True)):
                return True
        follows = [self._closer]
        if quote or not after.strip():  # Code is full of `")`, which some templates do not escape.
            ending = "".join(atom[0] for atom in atoms(syntax.ending)[:1])
            follows = [syntax.tail + each for each in (syntax.next, ending) if each]
            last = yield from cursor.peek(matcher(after + self._closer, is_padded=True))
            if last and (yield from cursor.ends_after(len(last[0]))):
                return True
        ends = (after + each for each in follows)
        return bool((yield from cursor.peek_any(ends, self._extra_chars, is_padded=True)))

    def _is_end_of_calls(self, after: str) -> Parsing[bool]:
        cursor, start = self._cursor, self._cursor.offset
        if not (yield from cursor.peek(matcher(after + self._syntax.tail, is_padded=True))):
            return False
        yield from cursor.accept(matcher(after))
        is_clear = yield from self._is_clear()
        cursor.seek(start)
        return is_clear
