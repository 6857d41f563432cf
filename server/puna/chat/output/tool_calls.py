"""Reads one tool call: the ways in which it may begin, and its arguments."""

import html
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from puna.chat.output.cursor import Cursor, MismatchError, Parsing
from puna.chat.output.literals import LiteralReader, read_literal, unescape
from puna.chat.output.patterns import (
    ARGUMENTS,
    KEY,
    atoms,
    finder,
    is_distinct,
    matcher,
    odd_characters,
    padding,
    through_first_marker,
)
from puna.chat.output.reply_format import (
    CallSyntax,
    Envelope,
    KeyValuePairs,
    ReplyFormat,
    ValueForm,
)
from puna.chat.output.tool_schemas import ToolSchema, read_elements
from puna.messages.conversation import ToolCall

Leads = tuple[str, ...]

_LIST_START = re.compile(rf"\[\s*{ARGUMENTS}")

_ARGUMENTS_KEYS = ("arguments", "parameters", "args")
_USUAL_KEYS = frozenset({"name", "id", "type", "function", *_ARGUMENTS_KEYS})
_ONE_LINE_LITERAL = {quote: re.compile(rf"(?:[^\\\n{quote}]|\\.)*+") for quote in "\"'"}
_LINE_END = re.compile(r"(?:[ \t]{0,8}\r?\n|[ \t]{0,8}\r?\Z)?")


@lru_cache(maxsize=64)
def first_leads(syntax: CallSyntax | None) -> Leads:
    """Those that may start a part of the reply."""
    if not syntax:
        return ()
    marked = [syntax.next] if syntax.next and is_distinct(syntax.next) else []
    own = [syntax.lead_after_text, syntax.lead, syntax.lead_after_thinking]
    leads = _unique([*own, *syntax.other_leads, *marked])
    if isinstance(syntax.layout, Envelope):
        return _unique([*leads, *map(_relisted, leads)])
    return leads


@lru_cache(maxsize=64)
def leads_in_text(syntax: CallSyntax | None) -> Leads:
    own = syntax.lead_after_text if syntax else None
    return tuple(lead for lead in first_leads(syntax) if is_distinct(lead) or lead == own)


@lru_cache(maxsize=64)
def next_leads(syntax: CallSyntax) -> Leads:
    """Those that may follow a call. Many templates leave out the comma that their models write."""
    leads = [] if syntax.next is None else [syntax.next, "," + syntax.next]
    if not is_distinct(syntax.lead):
        leads += [mark + syntax.lead for mark in ";,"]
    if isinstance(syntax.layout, Envelope):
        leads += [ARGUMENTS, "," + ARGUMENTS]
    return _unique(leads)


def call_marker(form: ReplyFormat) -> str:
    """What every call starts with and no other part of a reply has, or nothing."""
    starts = {atoms(lead)[0][0] for lead in leads_in_text(form.calls)}
    thinking = [form.thinking.opener, form.thinking.closer] if form.thinking else []
    marker = atoms(form.calls.lead)[0][0] if form.calls else ""
    is_shared = any(marker in each for each in (*form.openers, form.text_closer, *thinking))
    return marker if marker in starts and not is_shared else ""


def _relisted(lead: str) -> str:
    """With the bracket of a list if it has none, and without it if it has."""
    bare, count = _LIST_START.subn(ARGUMENTS, lead)
    return bare if count else lead.replace(ARGUMENTS, "[" + ARGUMENTS)


def _unique(patterns: Iterable[str | None]) -> Leads:
    """The first of each set that differs only in space."""
    first: dict[str, str] = {}
    for pattern in filter(None, patterns):
        first.setdefault("".join(pattern.split()), pattern)
    return tuple(first.values())


@dataclass(frozen=True, slots=True)
class CallReader:
    """Raises MismatchError where the text stops being a call to one of the tools."""

    cursor: Cursor
    syntax: CallSyntax
    tools: dict[str, ToolSchema]
    is_bound: bool  # a grammar wrote the call

    def read(self, name: str, call_id: str, *, is_marked: bool) -> Parsing[ToolCall]:
        layout = self.syntax.layout
        if isinstance(layout, KeyValuePairs):
            reader = _PairReader(self, layout, self.tools[name])
            return ToolCall(name, (yield from reader.read()), call_id)
        if layout:
            fields = yield from self._envelope(layout, is_marked)
            name, arguments = self._unwrap(layout, fields, name)
            call_id = str(fields.get("id", call_id))
        else:
            arguments = yield from LiteralReader(self.cursor, is_bound=self.is_bound).value()
        if isinstance(arguments, str):  # as on OpenAI's wire
            arguments = read_literal(arguments or "{}")
        if not isinstance(arguments, dict):
            raise MismatchError
        tool = self.tools[name]
        schemas = tool.properties
        typed = {key: tool.typed(schemas.get(key), value) for key, value in arguments.items()}
        return ToolCall(name, typed, call_id)

    def _envelope(self, envelope: Envelope, is_marked: bool) -> Parsing[dict[str, Any]]:
        """Gives up as early as it can, so that JSON which is no call is not held back."""
        literals, fields = LiteralReader(self.cursor, is_bound=self.is_bound), {}
        self.cursor.advance(1)
        while (key := (yield from literals.next_key())) is not None:
            if not (is_marked or key in _USUAL_KEYS or key in envelope.keys or key in self.tools):
                raise MismatchError
            fields[key] = value = yield from literals.value()
            if key == envelope.name_key and isinstance(value, str) and value not in self.tools:
                raise MismatchError
            yield from literals.pass_comma("}")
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
                # Other keys would be arguments out of place, which must not vanish.
                if holder.keys() <= _USUAL_KEYS | envelope.keys:
                    return found, {}
        raise MismatchError


class _PairReader:
    def __init__(self, call: CallReader, pairs: KeyValuePairs, tool: ToolSchema) -> None:
        self._cursor, self._syntax, self._is_bound = call.cursor, call.syntax, call.is_bound
        self._pairs, self._tool = pairs, tool
        self._schemas = tool.properties
        self._odd = odd_characters(list(self._schemas))
        self._forms = sorted(pairs.forms, key=lambda form: -len(form.before.strip()))
        self._string, self._number = pairs.form_of("string"), pairs.form_of("number")
        self._closer = through_first_marker(call.syntax.tail)

    def read(self) -> Parsing[dict[str, Any]]:
        arguments = {}
        while not (yield from self._cursor.look(matcher(self._closer))):
            key, form = yield from self._key()
            arguments[key] = yield from self._value(key, form)
            if self._pairs.separator.strip():
                yield from self._cursor.take(matcher(self._pairs.separator))
        return arguments

    def _key(self) -> Parsing[tuple[str, ValueForm]]:
        found = []
        for form in self._forms:
            pattern = matcher(self._pairs.key + form.before, self._odd)
            if match := (yield from self._cursor.look(pattern)):
                found.append((match, form))
        if not found:
            raise MismatchError
        # With only a colon after it, a key could also run on to a later pair's colon.
        match, form = min(found, key=lambda each: len(each[0]["key"]))
        self._cursor.advance(len(match[0]))
        return match["key"].strip(), form

    def _value(self, key: str, form: ValueForm) -> Parsing[Any]:
        schema = self._schemas.get(key)
        if not form.after.strip() and (yield from self._is_literal()):
            quote = "" if self._string.quote else self._string.after.strip()
            literals = LiteralReader(self._cursor, quote, self._is_bound)
            return self._tool.typed(schema, (yield from literals.value()))
        if form.before.endswith("\n"):
            self._cursor.advance(len((yield from self._cursor.run(_LINE_END))))
        elif form.before.endswith(" "):
            yield from self._cursor.skip_space()
        text = yield from self._text(form.after.replace(KEY, key), form.quote)
        if form.quote and _ONE_LINE_LITERAL[form.quote].fullmatch(text):
            text = unescape(text)
        if self._is_bound:
            is_json = not form.quote and self._tool.bare_strings(schema) is None
            if is_json:
                return read_literal(text, is_bound=True)
        elif self._pairs.escapes_html:
            text = html.unescape(text)
        if KEY in form.after and self._tool.kinds(schema) & {"array", "object"}:
            with suppress(MismatchError):
                return read_elements(text, self._tool, schema)
        if form.kind == "string" and form.before != self._number.before:
            return self._tool.typed(schema, text)
        return self._tool.from_text(schema, text)

    def _is_literal(self) -> Parsing[bool]:
        """Of a value with no closer. A model quotes strings even where its template does not."""
        if self._is_bound or self._string.after.strip():
            return True
        return (yield from self._cursor.skip_space()) in ("'", '"')

    def _text(self, after: str, quote: str) -> Parsing[str]:
        """A value may hold its own closer, so that only counts if the call goes on after it."""
        cursor = self._cursor
        parts: list[str] = []
        # Models forget to close the last value, and go straight to the end of their calls.
        last = padding(after) + (self._syntax.tail + self._syntax.ending).lstrip()
        stops = finder((after, "\\" if quote else last))
        while True:
            yield from cursor.pass_until(stops, parts.append)
            if cursor.is_over:
                raise MismatchError
            if (yield from self._is_end_of_value(after, quote)):
                yield from cursor.take(matcher(after))
                return "".join(parts)
            found = None if quote else (yield from cursor.look(matcher(last, is_padded=True)))
            if found and is_distinct(last) and (yield from cursor.ends_after(len(found[0]))):
                return "".join(parts)
            parts.append(cursor.advance(1))
            if quote and parts[-1] == "\\":
                parts.append(cursor.advance(1))

    def _is_end_of_value(self, after: str, quote: str) -> Parsing[bool]:
        pairs, syntax = self._pairs, self._syntax
        follows = [pairs.separator + pairs.key + form.before for form in self._forms]
        if not quote and after.strip():
            follows.append(self._closer)
        else:  # code is full of `")`, and some templates do not escape it, or even quote it
            ending = "".join(atom[0] for atom in atoms(syntax.ending)[:1])
            follows += [syntax.tail + each for each in (syntax.next, ending) if each]
            last = yield from self._cursor.look(matcher(after + self._closer, is_padded=True))
            if last and (yield from self._cursor.ends_after(len(last[0]))):
                return True
        for following in follows:
            pattern = matcher(after + following, self._odd, is_padded=True)
            if (yield from self._cursor.look(pattern)):
                return True
        return False
