"""Parses one tool call: the prefixes that it may start with, and its arguments."""

import html
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from puna.chat.output import patterns, reply_format
from puna.chat.output.cursor import Cursor, MismatchError, Parsing
from puna.chat.output.literals import LiteralReader, read_literal, unescape
from puna.chat.output.patterns import ARGUMENTS, KEY, atoms, finder, is_distinct, matcher
from puna.chat.output.reply_format import CallSyntax, Envelope, KeyValuePairs, ValueStyle
from puna.chat.output.tool_schemas import ToolSchema, read_elements
from puna.messages.conversation import ToolCall

Prefixes = tuple[str, ...]

_LIST_START = re.compile(rf"\[\s*{ARGUMENTS}")

_ARGUMENTS_KEYS = ("arguments", "parameters", "args")
_USUAL_KEYS = frozenset({"name", "id", "type", "function", *_ARGUMENTS_KEYS})
_ONE_LINE_LITERAL = {quote: re.compile(rf"(?:[^\\\n{quote}]|\\.)*+") for quote in "\"'"}
_LINE_END = re.compile(r"(?:[ \t]{0,8}\r?\n|[ \t]{0,8}\r?\Z)?")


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
    own = syntax.prefix_after_text if syntax else None
    return tuple(each for each in first_prefixes(syntax) if is_distinct(each) or each == own)


@lru_cache(maxsize=64)
def next_prefixes(syntax: CallSyntax) -> Prefixes:
    """Return the prefixes that may follow a call. Models write commas that templates omit."""
    prefixes = [] if syntax.next is None else [syntax.next, "," + syntax.next]
    if not is_distinct(syntax.prefix):
        prefixes += [mark + syntax.prefix for mark in ";,"]
    if isinstance(syntax.layout, Envelope):
        prefixes += [ARGUMENTS, "," + ARGUMENTS]
    return _unique(prefixes)


def call_marker(form: reply_format.ReplyFormat) -> str:
    """Return the atom that starts every call and occurs in no other framing, or else ""."""
    starts = {atoms(prefix)[0][0] for prefix in prefixes_in_text(form.calls)}
    thinking = [form.thinking.opener, form.thinking.closer] if form.thinking else []
    marker = atoms(form.calls.prefix)[0][0] if form.calls else ""
    is_shared = any(marker in text for text in (*form.openers, form.text_closer, *thinking))
    return marker if marker in starts and not is_shared else ""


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


@dataclass(frozen=True, slots=True)
class CallReader:
    """Raises MismatchError where the text stops being a call to one of the tools."""

    cursor: Cursor
    syntax: CallSyntax
    tools: dict[str, ToolSchema]
    is_constrained: bool  # A grammar constrained the call.

    def read(self, name: str, call_id: str, *, is_marked: bool) -> Parsing[ToolCall]:
        layout = self.syntax.layout
        if isinstance(layout, KeyValuePairs):
            reader = _PairReader(self, layout, self.tools[name])
            return ToolCall(name, (yield from reader.read()), call_id)
        if layout:
            fields = yield from self._read_envelope(layout, is_marked)
            name, arguments = self._unwrap(layout, fields, name)
            call_id = str(fields.get("id", call_id))
        else:
            arguments = yield from LiteralReader(
                self.cursor, is_constrained=self.is_constrained
            ).value()
        if isinstance(arguments, str):  # OpenAI's API has the arguments as JSON in a string.
            arguments = read_literal(arguments or "{}")
        if not isinstance(arguments, dict):
            raise MismatchError
        tool = self.tools[name]
        schemas = tool.properties
        typed = {key: tool.coerce(schemas.get(key), value) for key, value in arguments.items()}
        return ToolCall(name, typed, call_id)

    def _read_envelope(self, envelope: Envelope, is_marked: bool) -> Parsing[dict[str, Any]]:
        """Fail as early as possible, so that JSON which is not a call is not held back."""
        literals, fields = LiteralReader(self.cursor, is_constrained=self.is_constrained), {}
        self.cursor.advance(1)
        while (key := (yield from literals.next_key())) is not None:
            if not (is_marked or key in _USUAL_KEYS or key in envelope.keys or key in self.tools):
                raise MismatchError
            fields[key] = value = yield from literals.value()
            if key == envelope.name_key and isinstance(value, str) and value not in self.tools:
                raise MismatchError
            yield from literals.skip_comma("}")
        return fields

    def _unwrap(self, envelope: Envelope, fields: dict[str, Any], name: str) -> tuple[str, Any]:
        if not envelope.name_key and len(named := fields.keys() & self.tools.keys()) == 1:
            name = named.pop()
            return name, fields[name]
        nested = (each for each in fields.values() if isinstance(each, dict))
        for holder in (fields, *nested):
            found = holder.get(envelope.name_key) or holder.get("name") or name
            if isinstance(found, str) and found in self.tools:
                keys = (envelope.arguments_key, *_ARGUMENTS_KEYS)
                if key := next((key for key in keys if key in holder), None):
                    return found, {} if holder[key] is None else holder[key]
                # Any other keys would be misplaced arguments, which must not be lost silently.
                if holder.keys() <= _USUAL_KEYS | envelope.keys:
                    return found, {}
        raise MismatchError


class _PairReader:
    def __init__(self, call: CallReader, pairs: KeyValuePairs, tool: ToolSchema) -> None:
        self._cursor, self._syntax, self._is_constrained = (
            call.cursor,
            call.syntax,
            call.is_constrained,
        )
        self._pairs, self._tool = pairs, tool
        self._schemas = tool.properties
        self._extra_chars = patterns.unusual_characters(list(self._schemas))
        self._styles = sorted(pairs.styles, key=lambda style: -len(style.before.strip()))
        self._string, self._number = pairs.style_of("string"), pairs.style_of("number")
        self._closer = patterns.through_first_marker(call.syntax.tail)

    def read(self) -> Parsing[dict[str, Any]]:
        arguments = {}
        while not (yield from self._cursor.peek(matcher(self._closer))):
            key, style = yield from self._read_key()
            arguments[key] = yield from self._read_value(key, style)
            if self._pairs.separator.strip():
                yield from self._cursor.accept(matcher(self._pairs.separator))
        return arguments

    def _read_key(self) -> Parsing[tuple[str, ValueStyle]]:
        found = []
        for style in self._styles:
            pattern = matcher(self._pairs.key + style.before, self._extra_chars)
            if match := (yield from self._cursor.peek(pattern)):
                found.append((match, style))
        if not found:
            raise MismatchError
        # With only a colon after it, a key could also run on to a later pair's colon.
        match, style = min(found, key=lambda each: len(each[0]["key"]))
        self._cursor.advance(len(match[0]))
        return match["key"].strip(), style

    def _read_value(self, key: str, style: ValueStyle) -> Parsing[Any]:
        schema = self._schemas.get(key)
        if not style.after.strip() and (yield from self._is_literal()):
            quote = "" if self._string.quote else self._string.after.strip()
            literals = LiteralReader(self._cursor, quote, self._is_constrained)
            return self._tool.coerce(schema, (yield from literals.value()))
        if style.before.endswith("\n"):
            yield from self._cursor.read_span(_LINE_END)
        elif style.before.endswith(" "):
            yield from self._cursor.skip_space()
        text = yield from self._read_text(style.after.replace(KEY, key), style.quote)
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

    def _read_text(self, after: str, quote: str) -> Parsing[str]:
        """A value may contain its own closer, which ends it only if more of the call follows."""
        cursor = self._cursor
        parts: list[str] = []
        # Models forget to close the last value, and go straight to the end of their calls.
        last = patterns.padding(after) + (self._syntax.tail + self._syntax.ending).lstrip()
        stops = finder((after, "\\" if quote else last))
        while True:
            yield from cursor.read_until(stops, parts.append)
            if cursor.is_at_end:
                raise MismatchError
            if (yield from self._is_end_of_value(after, quote)):
                yield from cursor.accept(matcher(after))
                return "".join(parts)
            found = None if quote else (yield from cursor.peek(matcher(last, is_padded=True)))
            if found and is_distinct(last) and (yield from cursor.ends_after(len(found[0]))):
                return "".join(parts)
            parts.append(cursor.advance(1))
            if quote and parts[-1] == "\\":
                parts.append(cursor.advance(1))

    def _is_end_of_value(self, after: str, quote: str) -> Parsing[bool]:
        pairs, syntax = self._pairs, self._syntax
        follows = [pairs.separator + pairs.key + style.before for style in self._styles]
        if not quote and after.strip():
            follows.append(self._closer)
        else:  # Code is full of `")`, which some templates neither escape nor quote.
            ending = "".join(atom[0] for atom in atoms(syntax.ending)[:1])
            follows += [syntax.tail + each for each in (syntax.next, ending) if each]
            last = yield from self._cursor.peek(matcher(after + self._closer, is_padded=True))
            if last and (yield from self._cursor.ends_after(len(last[0]))):
                return True
        for following in follows:
            pattern = matcher(after + following, self._extra_chars, is_padded=True)
            if (yield from self._cursor.peek(pattern)):
                return True
        return False
