"""Splits a reply into thinking, content and tool calls as it streams."""

import secrets
from collections.abc import Callable
from dataclasses import replace

from puna.chat.jinja import CALL_ID_LENGTH
from puna.chat.output import patterns
from puna.chat.output.call_scanner import CallScanner, Place
from puna.chat.output.cursor import Cursor, Parsing
from puna.chat.output.expected import ExpectedOutput
from puna.chat.output.headers import header_syntax
from puna.chat.output.markdown import Markdown
from puna.chat.output.patterns import is_distinct, matcher
from puna.chat.output.reply_format import ThinkingTags
from puna.messages.conversation import ToolCall
from puna.messages.generate import Delta, Logprob


class OutputParser:
    """Text that turns out not to be a call is passed on as content."""

    def __init__(self, expected: ExpectedOutput) -> None:
        self.extra_calls: list[str] = []  # These were dropped because parallel calls are off.
        self._expected, self._format = expected, expected.format
        self._headers = None if expected.is_constrained else header_syntax(expected.format)
        self._ids = set(expected.used_ids)
        self._call_count = 0
        self._cursor = Cursor()
        self._thoughts: list[str] = []
        self._texts: list[str] = []
        self._markdown = Markdown()
        self._calls = CallScanner(self._cursor, expected, self._emit, self._write)
        self._ready: list[Delta] = []
        self._logprobs: list[Logprob] = []
        self._parsing = self._read()

    def feed(self, delta: Delta) -> list[Delta]:
        """Return the parts that are now certain. Logprobs are attached to the next such part."""
        self._cursor.feed(delta.text)
        self._logprobs += delta.logprobs
        return self._resume()

    def close(self, *, is_cut: bool = False) -> list[Delta]:
        self._cursor.is_closed, self._cursor.is_cut = True, is_cut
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
        if thinking and self._expected.is_thinking:
            yield from self._read_thinking(thinking)
        elif thinking and (yield from cursor.accept(matcher(thinking.closer))):
            yield from cursor.skip_space()  # The model chose not to think.
        while not cursor.is_at_end:
            if thinking and (yield from cursor.accept(matcher(thinking.opener))):
                yield from self._read_thinking(thinking)
            elif (outcome := (yield from self._calls.read("start"))) is None:
                yield from self._read_other_part()
            elif not outcome:
                yield from self._read_content()

    def _read_other_part(self) -> Parsing[None]:
        """Read a part that does not start as thinking or a call should."""
        cursor, start = self._cursor, self._cursor.offset
        if opener := (yield from cursor.peek_any(self._format.openers)):
            cursor.advance(len(opener[0]))
            yield from cursor.skip_space()
            return
        if (
            self._headers
            and cursor.may_reread
            and (header := (yield from self._headers.read(cursor)))
        ):
            if header.kind == "thinking" and self._format.thinking:
                yield from self._read_thinking(self._format.thinking)
                return
            if header.kind == "text" or (yield from self._calls.read_addressed(header.recipient)):
                yield from cursor.skip_space()
                return
            cursor.seek(start)
        if not (yield from self._calls.read_last("start")):
            yield from self._read_content()

    def _read_thinking(self, thinking: ThinkingTags) -> Parsing[None]:
        self._flush()
        cursor, closer = self._cursor, matcher(thinking.closer, is_padded=True)
        # Some models open the thinking though the prompt has done so.
        yield from cursor.accept(matcher(thinking.opener))
        yield from cursor.skip_space()
        # The answer's header ends the thinking too, if the model forgets the closer.
        answers = [self._format.text_opener_after_thinking] if self._headers else []
        answers = list(filter(is_distinct, answers))
        stops = self._calls.finder(thinking.closer, *answers)
        while not cursor.is_at_end:
            yield from cursor.read_until(stops, self._thoughts.append)
            if (yield from cursor.accept(closer)):
                yield from cursor.skip_space()
                return
            if (yield from cursor.peek_any(answers, is_padded=True)):
                return
            if (yield from self._calls.read_last("thinking")):
                return
            self._read_character(self._thoughts.append)

    def _read_content(self) -> Parsing[None]:
        """Read content up to a call, the content's closer or the end of the reply."""
        cursor, calls, closer = self._cursor, self._calls, self._format.text_closer
        closer = closer if self._expected.is_constrained else patterns.through_first_marker(closer)
        closers = [closer] if is_distinct(closer) else []
        stops = calls.finder(*closers)
        while not cursor.is_at_end:
            yield from cursor.read_until(stops, self._write)
            place: Place = "code" if self._markdown.is_in_code else "text"
            outcome = yield from calls.read(place)
            if outcome or (outcome is None and (yield from calls.read_last(place))):
                return
            if closers and (yield from self._close_text(closer)):
                return
            if outcome is None:
                self._read_character(self._write)

    def _close_text(self, closer: str) -> Parsing[bool]:
        """Under a grammar, or in a format with no openers, the closer counts only at the end."""
        cursor = self._cursor
        found = yield from cursor.peek(matcher(closer, is_padded=True))
        may_go_on = self._format.openers and not self._expected.is_constrained
        if not found or not (may_go_on or (yield from cursor.ends_after(len(found[0])))):
            return False
        yield from cursor.accept_loosely(self._format.text_closer)
        if (yield from cursor.ends_after()):
            yield from cursor.skip_space()
        return True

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

    def _write(self, text: str) -> None:
        self._texts.append(text)
        self._markdown.feed(text)

    def _read_character(self, sink: Callable[[str], None]) -> None:
        if character := self._cursor.advance(1):
            sink(character)
