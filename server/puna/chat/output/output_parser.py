"""Splits a reply into thinking, content and tool calls as it streams."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from puna.chat.jinja import CALL_ID_LENGTH
from puna.chat.output import patterns, tool_calls
from puna.chat.output.cursor import Cursor, MismatchError, Parsing
from puna.chat.output.patterns import finder, is_distinct, matcher
from puna.chat.output.reply_format import CallSyntax, Envelope, ReplyFormat, ThinkingTags
from puna.chat.output.tool_calls import CallReader, Prefixes
from puna.chat.output.tool_schemas import ToolSchema
from puna.messages.conversation import ToolCall
from puna.messages.generate import Delta, Logprob


@dataclass(frozen=True, slots=True)
class ExpectedOutput:
    """What one request's reply may hold."""

    format: ReplyFormat
    tools: dict[str, ToolSchema] = field(default_factory=dict)
    is_thinking: bool = False  # The prompt ends inside an open thinking block.
    may_think: bool = True  # If this is false, a grammar allows no new thinking block.
    is_constrained: bool = False  # A grammar constrains the reply.
    is_parallel: bool = True
    used_ids: frozenset[str] = frozenset()


class OutputParser:
    """Text that turns out not to be a call to one of the tools is passed on as content."""

    def __init__(self, expected: ExpectedOutput) -> None:
        self.extra_calls: list[str] = []  # These were dropped because parallel calls are off.
        self._expected, self._format = expected, expected.format
        self._calls = expected.format.calls if expected.tools else None
        self._other_calls = expected.format.other_calls if self._calls else None
        self._other_prefixes = tool_calls.prefixes_in_text(self._other_calls)
        self._extra_chars = patterns.unusual_characters(list(expected.tools))
        self._ids = set(expected.used_ids)
        self._call_count = 0
        self._is_cut = False  # A limit ended the reply before the model did.
        self._cursor = Cursor()
        self._thoughts: list[str] = []
        self._texts: list[str] = []
        self._ready: list[Delta] = []
        self._logprobs: list[Logprob] = []
        self._parsing = self._read()

    def feed(self, delta: Delta) -> list[Delta]:
        """Return the parts that are now certain. Logprobs are attached to the next such part."""
        self._cursor.feed(delta.text)
        self._logprobs += delta.logprobs
        return self._resume()

    def close(self, *, is_cut: bool = False) -> list[Delta]:
        self._cursor.is_closed, self._is_cut = True, is_cut
        return self._resume()

    def _resume(self) -> list[Delta]:
        next(self._parsing, None)
        self._flush()
        ready, self._ready = self._ready, []
        if self._logprobs and (ready or self._cursor.is_closed):
            last = ready.pop() if ready else Delta("")
            ready.append(replace(last, logprobs=tuple(self._logprobs)))
            self._logprobs.clear()
        return ready

    def _flush(self, *calls: ToolCall) -> None:
        if self._texts or self._thoughts or calls:
            self._ready.append(Delta("".join(self._texts), (), "".join(self._thoughts), calls))
            self._texts.clear()
            self._thoughts.clear()

    def _read(self) -> Parsing[None]:
        cursor, thinking = self._cursor, self._format.thinking
        prefixes = tool_calls.first_prefixes(self._calls)
        if thinking and self._expected.is_thinking:
            yield from self._read_thinking(thinking)
        elif thinking and (yield from cursor.accept(matcher(thinking.closer))):
            yield from cursor.skip_space()  # The model chose not to think.
        while not cursor.is_at_end:
            if thinking and (yield from cursor.accept(matcher(thinking.opener))):
                yield from self._read_thinking(thinking)
            elif not (yield from self._read_calls(prefixes, is_in_text=False)):
                for opener in self._format.openers:
                    if (yield from cursor.accept(matcher(opener))):
                        yield from cursor.skip_space()
                        break
                else:
                    yield from self._read_content()

    def _read_thinking(self, thinking: ThinkingTags) -> Parsing[None]:
        self._flush()
        cursor, closer = self._cursor, matcher(thinking.closer, is_padded=True)
        # Some models open the thinking though the prompt has done so.
        yield from cursor.accept(matcher(thinking.opener))
        yield from cursor.skip_space()
        cursor.start_recording()
        stops = finder((thinking.closer,))
        while not cursor.is_at_end:
            yield from cursor.read_until(stops, self._thoughts.append)
            if (yield from cursor.accept(closer)):
                cursor.stop_recording()
                yield from cursor.skip_space()
                return
            self._read_character(self._thoughts.append)
        self._recover_calls(cursor.stop_recording())

    def _recover_calls(self, thoughts: str) -> None:
        """Some models end their turn with calls and never close the thinking."""
        if not self._calls or self._is_cut:
            return
        plain = replace(self._format, thinking=None)
        parser = OutputParser(replace(self._expected, format=plain, is_parallel=True))
        parts = parser.feed(Delta(thoughts)) + parser.close()
        last_text = max((i for i, part in enumerate(parts) if part.text.strip()), default=0)
        for part in parts[last_text:]:
            for call in part.tool_calls:
                self._emit(call)

    def _read_content(self) -> Parsing[None]:
        """Read content up to a call, the content's closer or the end of the reply."""
        cursor = self._cursor
        prefixes = () if self._expected.is_constrained else tool_calls.prefixes_in_text(self._calls)
        closer = self._format.text_closer
        closer = closer if self._expected.is_constrained else patterns.through_first_marker(closer)
        closers = [closer] if is_distinct(closer) else []
        stops = finder((*prefixes, *self._other_prefixes, *closers), self._extra_chars)
        while not cursor.is_at_end:
            yield from cursor.read_until(stops, self._texts.append)
            outcome = yield from self._read_calls(prefixes, is_in_text=True)
            if outcome or (closers and (yield from self._close_text(closer))):
                return
            if outcome is None:
                self._read_character(self._texts.append)

    def _close_text(self, closer: str) -> Parsing[bool]:
        """Under a grammar, or in a format with no openers, the closer counts only at the end."""
        found = yield from self._cursor.peek(matcher(closer, is_padded=True))
        may_go_on = self._format.openers and not self._expected.is_constrained
        if not found or not (may_go_on or (yield from self._cursor.ends_after(len(found[0])))):
            return False
        yield from self._cursor.accept_start_of(self._format.text_closer)
        yield from self._drop_last_space()
        return True

    def _read_calls(self, prefixes: Prefixes, *, is_in_text: bool) -> Parsing[bool | None]:
        """Return True after a call, False after a false start, and None if no prefix matched."""
        if not (syntax := self._calls):
            return None
        outcome = yield from self._read_call(syntax, prefixes, is_in_text)
        if outcome is None and prefixes and self._other_calls:
            syntax = self._other_calls
            outcome = yield from self._read_call(syntax, self._other_prefixes, is_in_text)
        if not outcome:
            return outcome
        following = tool_calls.next_prefixes(syntax)
        while outcome:
            yield from self._cursor.accept_start_of(syntax.tail)
            outcome = yield from self._read_call(syntax, following, is_in_text=False)
        if outcome is None:
            yield from self._end_calls(syntax)
        return True

    def _end_calls(self, syntax: CallSyntax) -> Parsing[None]:
        ending = syntax.ending
        # A model may or may not put its calls in a list, whatever its template does.
        if isinstance(syntax.layout, Envelope):
            ending = ending.lstrip().removeprefix("]")
            if (yield from self._cursor.accept(matcher("]"))):
                yield from self._cursor.accept_start_of(syntax.tail)
        yield from self._cursor.accept_start_of(ending)
        yield from self._drop_last_space()

    def _read_call(
        self, syntax: CallSyntax, prefixes: Prefixes, is_in_text: bool
    ) -> Parsing[bool | None]:
        cursor, tools = self._cursor, self._expected.tools
        for prefix in prefixes:
            found = yield from cursor.peek(matcher(prefix, self._extra_chars, is_padded=is_in_text))
            groups = found.groupdict() if found else {}
            name = groups.get("name", "").strip()
            if not found or ("name" in groups and name not in tools):
                continue
            cursor.start_recording()
            cursor.advance(len(found[0]))
            reader = CallReader(cursor, syntax, tools, self._expected.is_constrained)
            is_marked = is_distinct(prefix)
            try:
                call = yield from reader.read(name, groups.get("id", ""), is_marked=is_marked)
                if is_in_text and not is_marked:
                    yield from self._require_last(syntax)
            except MismatchError:
                self._texts.append(cursor.stop_recording())
                return False
            cursor.stop_recording()
            self._emit(call)
            return True
        return None

    def _require_last(self, syntax: CallSyntax) -> Parsing[None]:
        """Reject an unmarked call that prose follows, as the model is only talking about it."""
        cursor = self._cursor
        following = syntax.next and matcher(syntax.tail + syntax.next, self._extra_chars)
        if following and (yield from cursor.peek(following)):
            return
        yield from cursor.accept_start_of(syntax.tail + syntax.ending)
        if not (yield from cursor.ends_after()):
            raise MismatchError

    def _emit(self, call: ToolCall) -> None:
        if self._call_count and not self._expected.is_parallel:
            self.extra_calls.append(call.name)
            return
        # The model's own id lets the next prompt repeat this reply, and so find it in the cache.
        is_kept = len(call.id) == CALL_ID_LENGTH and call.id.isalnum() and call.id.isascii()
        is_kept = is_kept and call.id not in self._ids
        call_id = call.id if is_kept else f"call_{secrets.token_hex(6)}"
        self._ids.add(call_id)
        self._flush(replace(call, id=call_id, index=self._call_count))
        self._call_count += 1

    def _read_character(self, sink: Callable[[str], None]) -> None:
        if character := self._cursor.advance(1):
            sink(character)

    def _drop_last_space(self) -> Parsing[None]:
        if (yield from self._cursor.ends_after()):
            yield from self._cursor.skip_space()
