"""Finds the tool calls at one place of a reply.

A call that starts as its template writes it counts wherever it stands. One that a model wrote with
a slip, in its thinking or as Markdown code counts only if no prose follows it, since the model may
be quoting it.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Literal

from puna.chat.output import call_prefixes, patterns
from puna.chat.output.call_prefixes import Prefixes, accept_ending, is_clear_of_prose
from puna.chat.output.cursor import Cursor, MismatchError, Parsing
from puna.chat.output.expected import ExpectedOutput
from puna.chat.output.patterns import KEY, NAME, is_distinct, matcher
from puna.chat.output.reply_format import BARE_JSON, CallSyntax, KeyValuePairs
from puna.chat.output.tool_calls import CallReader
from puna.messages.conversation import ToolCall

Place = Literal["start", "text", "code", "thinking"]

# These are shaped like control tokens, or speak of calls, and so are no markup of the answer's.
_STRAY_MARKER = re.compile(r"(?i)[|\uff5c]|^\[|tool|call|func")
_TOKEN_START = "<|"
_POSSIBLE_MARKER = re.compile(r"\s{0,64}(?:<[^\s<>]{0,48}>?|\[/?[A-Z_ ]{0,49}\]?)?")


class CallScanner:
    """`emit` takes each call, and `write` the text of one that turned out to be none."""

    def __init__(
        self,
        cursor: Cursor,
        expected: ExpectedOutput,
        emit: Callable[[ToolCall], None],
        write: Callable[[str], None],
    ) -> None:
        form = expected.format
        self._name_chars = patterns.unusual_characters(list(expected.tools))
        self._cursor, self._expected, self._emit, self._write = cursor, expected, emit, write
        self._syntaxes = [
            each for each in (form.calls, form.other_calls) if each and expected.tools
        ]
        self._marked = self._in_text(call_prefixes.prefixes_in_text)
        # Where calls have no marker, a model may lead into one with a token even after some text.
        is_bare = any(not is_distinct(each.prefix) for each in self._syntaxes)
        self._leads = [_TOKEN_START] * (is_bare and not expected.is_constrained)

    def finder(self, *others: str) -> re.Pattern[str]:
        """Return a regex for the next place where a call or one of these patterns may start."""
        loose = self._in_text(call_prefixes.loose_prefixes_in_text)
        finds_lines = bool(self._in_text(call_prefixes.loose_prefixes_of_lines))
        stops = (*others, *self._marked, *loose, *self._leads)
        return patterns.finder(stops, self._name_chars, finds_lines=finds_lines)

    def read(self, place: Place) -> Parsing[bool | None]:
        """Return True after calls, False after a false start, and None if nothing was consumed."""
        if place == "code" or (place != "start" and self._expected.is_constrained):
            return None
        for syntax in self._syntaxes:
            is_first = place == "start" and syntax is self._syntaxes[0]
            lookup = call_prefixes.first_prefixes if is_first else call_prefixes.prefixes_in_text
            outcome = yield from self._read_call(syntax, lookup(syntax), is_in_text=place == "text")
            if outcome:
                yield from self._read_further(syntax)
            if outcome is not None:
                return outcome
        return None

    def read_last(self, place: Place) -> Parsing[bool]:
        """Read calls that no prose follows, even with a slip, or else consume nothing."""
        cursor, start = self._cursor, self._cursor.offset
        if not self._syntaxes or self._expected.is_constrained or not cursor.may_reread:
            return False
        syntaxes = self._syntaxes + [BARE_JSON] * (place == "start")
        may_lead = place == "start" or (
            place == "text" and (yield from cursor.peek_any(self._leads, is_padded=True))
        )
        has_lead = bool(may_lead) and (yield from self._is_stray_marker())
        for syntax, skips_lead in [(s, lead) for lead in {False, has_lead} for s in syntaxes]:
            if skips_lead:
                yield from cursor.read_span(_POSSIBLE_MARKER)
            calls = yield from self._tentative_calls(
                syntax, "start" if skips_lead else place, skips_lead
            )
            if calls:
                for call in calls:
                    self._emit(call)
                return True
            cursor.seek(start)
        return False

    def read_addressed(self, name: str) -> Parsing[bool]:
        """Read the arguments after a header that names a tool. Return whether there were any."""
        for syntax in self._syntaxes:
            reader = self._reader(syntax, is_marked=True)
            if syntax.layout is None and reader.takes(name):
                with suppress(MismatchError):
                    self._emit((yield from reader.read(name, "")))
                    return True
        return False

    def _in_text(self, lookup: Callable[[CallSyntax], Prefixes]) -> Prefixes:
        syntaxes = () if self._expected.is_constrained else self._syntaxes
        return tuple(prefix for syntax in syntaxes for prefix in lookup(syntax))

    def _reader(
        self, syntax: CallSyntax, *, is_marked: bool, is_in_text: bool = False
    ) -> CallReader:
        takes_others = self._expected.takes_other_tools and (is_marked or not is_in_text)
        return CallReader(self._cursor, syntax, self._expected, is_marked, False, takes_others)

    def _read_further(self, syntax: CallSyntax) -> Parsing[None]:
        cursor, following = self._cursor, call_prefixes.next_prefixes(syntax)
        outcome: bool | None = True
        while outcome:
            yield from cursor.accept_loosely(syntax.tail)
            outcome = yield from self._read_call(syntax, following, is_in_text=False)
        if outcome is None:
            yield from accept_ending(cursor, syntax)
            if (yield from cursor.ends_after()):
                yield from cursor.skip_space()

    def _read_call(
        self, syntax: CallSyntax, prefixes: Prefixes, *, is_in_text: bool
    ) -> Parsing[bool | None]:
        cursor, start = self._cursor, self._cursor.offset
        for prefix in prefixes:
            found = yield from self._peek_prefix(syntax, prefix, is_in_text)
            is_marked = is_distinct(prefix)
            reader = self._reader(syntax, is_marked=is_marked, is_in_text=is_in_text)
            if not found or not _names_a_tool(found, reader):
                continue
            try:
                call = yield from _read_after(found, reader)
                is_offered = call.name in self._expected.tools
                # The model may only be talking about a call that has so little to show for it.
                is_weak = not is_offered and not (is_marked and call.arguments)
                must_be_last = is_weak or (is_in_text and not is_marked)
                if must_be_last and not (
                    yield from is_clear_of_prose(cursor, syntax, self._name_chars)
                ):
                    raise MismatchError
            except MismatchError:
                self._write(cursor.since(start))
                return False
            self._emit(call)
            return True
        return None

    def _peek_prefix(
        self, syntax: CallSyntax, prefix: str, is_in_text: bool
    ) -> Parsing[re.Match[str] | None]:
        """A first key that lacks its opener runs together with the name. Leave it out of that."""
        cursor, tools, pairs = self._cursor, self._expected.tools, syntax.layout
        found = yield from cursor.peek(matcher(prefix, self._name_chars, is_padded=is_in_text))
        if not (found and prefix.endswith(NAME) and isinstance(pairs, KeyValuePairs)):
            return found
        after_key = pairs.key.partition(KEY)[2] + pairs.style_of("string").before
        word, closers = found["name"], patterns.markers(after_key)
        if word in tools or not closers:
            return found
        names = [n for n in tools if word.startswith(n) and word[len(n) :] in tools[n].properties]
        if len(names) == 1 and (
            yield from cursor.peek_any([prefix + closers[0]], self._name_chars)
        ):
            return found.re.match(found[0].removesuffix(word) + names[0])
        return found

    def _tentative_calls(
        self, syntax: CallSyntax, place: Place, has_lead: bool
    ) -> Parsing[list[ToolCall]]:
        cursor, calls = self._cursor, list[ToolCall]()
        strict, loose = call_prefixes.first_prefixes(syntax), call_prefixes.loose_prefixes(syntax)
        later = (*call_prefixes.next_prefixes(syntax), *strict, *loose)
        if place != "start":
            strict = call_prefixes.prefixes_in_text(syntax) if place != "text" else ()
            loose = call_prefixes.loose_prefixes_in_text(syntax)
            loose += call_prefixes.loose_prefixes_of_lines(syntax)
        elif not has_lead and syntax in self._syntaxes:
            strict = ()  # `read` has tried these.
        prefixes, first, start = (*strict, *loose), "", cursor.offset
        # After a lead token, the template's own call counts as it would without the token.
        own = strict if has_lead and syntax in self._syntaxes else ()
        while found := (yield from self._tentative_call(syntax, prefixes, own, place, bool(calls))):
            calls.append(found[1])
            prefixes, first = later, first or found[0]
            yield from cursor.accept_loosely(syntax.tail)
        if not calls:
            return []
        yield from accept_ending(cursor, syntax)
        if place != "start" and not is_distinct(first):
            text = cursor.since(start)
            if not any(marker in text for marker in call_prefixes.own_markers(syntax)):
                return []
        return calls if (yield from self._ends_reply(place)) else []

    def _tentative_call(
        self,
        syntax: CallSyntax,
        prefixes: Iterable[str],
        own: Prefixes,
        place: Place,
        is_later: bool,
    ) -> Parsing[tuple[str, ToolCall] | None]:
        """Return the prefix and the call, or consume nothing."""
        cursor, tools, start = self._cursor, self._expected.tools, self._cursor.offset
        is_in_text = place != "start" and not is_later
        for prefix in prefixes:
            # Every reply starts with a word, which must not be held back for long.
            if prefix.lstrip().startswith(NAME) and not (yield from cursor.starts_with(tools)):
                continue
            found = yield from self._peek_prefix(syntax, prefix, is_in_text)
            if not found:
                continue
            is_strict = prefix in self._marked or prefix == syntax.next
            is_marked = is_strict and is_distinct(prefix)
            is_sure = is_marked or prefix in own
            takes_others = is_sure and self._expected.takes_other_tools
            reader = CallReader(cursor, syntax, self._expected, is_marked, True, takes_others)
            starts_line = (cursor.previous + patterns.padding(found[0])).endswith("\n")
            is_placed = not is_in_text or starts_line or is_marked or self._starts_as_marked(prefix)
            if not (is_placed and _names_a_tool(found, reader)):
                continue
            with suppress(MismatchError):
                call = yield from _read_after(found, reader)
                if is_sure or tools[call.name].fits(call.arguments):
                    return prefix, call
            cursor.seek(start)
        return None

    def _starts_as_marked(self, prefix: str) -> bool:
        first = patterns.atoms(prefix)[0][0]
        return patterns.is_marker(first) and any(e.lstrip().startswith(first) for e in self._marked)

    def _ends_reply(self, place: Place) -> Parsing[bool]:
        """Consume the end of the reply. In plain text, a marked call does as well."""
        cursor, thinking = self._cursor, self._expected.format.thinking
        if place == "thinking" and thinking:
            yield from cursor.accept(matcher(thinking.closer))
        elif place != "code" and (yield from cursor.peek_any(self._marked, self._name_chars)):
            return True
        if (yield from self._is_stray_marker()):
            yield from cursor.read_span(_POSSIBLE_MARKER)
        if not (yield from cursor.ends_after()) or cursor.is_cut:
            return False
        yield from cursor.skip_space()
        return True

    def _is_stray_marker(self) -> Parsing[bool]:
        text = (yield from self._cursor.peek_span(_POSSIBLE_MARKER)).strip()
        return patterns.is_marker(text) and bool(_STRAY_MARKER.search(text))


def _names_a_tool(prefix: re.Match[str], reader: CallReader) -> bool:
    """An envelope has the name, where its prefix does not."""
    return "name" not in prefix.groupdict() or reader.takes(prefix["name"].strip())


def _read_after(prefix: re.Match[str], reader: CallReader) -> Parsing[ToolCall]:
    groups = prefix.groupdict()
    reader.cursor.advance(len(prefix[0]))
    return reader.read(groups.get("name", "").strip(), groups.get("id", ""))
