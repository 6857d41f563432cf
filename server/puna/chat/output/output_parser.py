"""Splits a reply into thinking, content and tool calls as it streams."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from puna.chat.output.cursor import Cursor, MismatchError, Parsing
from puna.chat.output.patterns import (
    finder,
    is_distinct,
    matcher,
    odd_characters,
    through_first_marker,
)
from puna.chat.output.reply_format import CallSyntax, Envelope, ReplyFormat, ThinkingTags
from puna.chat.output.tool_calls import CallReader, Leads, first_leads, leads_in_text, next_leads
from puna.chat.output.tool_schemas import ToolSchema
from puna.messages.conversation import ToolCall
from puna.messages.generate import Delta, Logprob

_TEMPLATE_ID_LENGTH = 9  # an id of this many letters and digits reaches a template unchanged


@dataclass(frozen=True, slots=True)
class ExpectedOutput:
    """What one request's reply may hold."""

    format: ReplyFormat
    tools: dict[str, ToolSchema] = field(default_factory=dict)
    is_thinking: bool = False  # the prompt leaves the thinking open
    may_think: bool = True  # else a grammar leaves no room for it
    is_bound: bool = False  # by a grammar
    is_parallel: bool = True
    used_ids: frozenset[str] = frozenset()


class OutputParser:
    """Whatever turns out not to be a call to one of the tools is content, as it was written."""

    def __init__(self, expected: ExpectedOutput) -> None:
        self.extra_calls: list[str] = []  # the names of those left out, if only one is allowed
        self._expected, self._format = expected, expected.format
        self._calls = expected.format.calls if expected.tools else None
        self._odd = odd_characters(list(expected.tools))
        self._ids = set(expected.used_ids)
        self._call_count = 0
        self._is_cut = False  # by a limit, where the model had more to say
        self._cursor = Cursor()
        self._thoughts: list[str] = []
        self._texts: list[str] = []
        self._ready: list[Delta] = []
        self._logprobs: list[Logprob] = []
        self._parsing = self._read()

    def feed(self, delta: Delta) -> list[Delta]:
        """Log-probabilities go with the next part that comes out."""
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
        if thinking and self._expected.is_thinking:
            yield from self._think(thinking)
        elif thinking and (
            yield from cursor.take(matcher(thinking.closer))
        ):  # it chose not to think
            yield from cursor.skip_space()
        while not cursor.is_over:
            if thinking and (yield from cursor.take(matcher(thinking.opener))):
                yield from self._think(thinking)
            elif not (yield from self._read_calls(first_leads(self._calls), is_in_text=False)):
                for opener in self._format.openers:
                    if (yield from cursor.take(matcher(opener))):
                        yield from cursor.skip_space()
                        break
                else:
                    yield from self._say()

    def _think(self, thinking: ThinkingTags) -> Parsing[None]:
        self._flush()
        cursor, closer = self._cursor, matcher(thinking.closer, is_padded=True)
        # Some models open the thinking though the prompt has done so.
        yield from cursor.take(matcher(thinking.opener))
        yield from cursor.skip_space()
        cursor.record()
        stops = finder((thinking.closer,))
        while not cursor.is_over:
            yield from cursor.pass_until(stops, self._thoughts.append)
            if (yield from cursor.take(closer)):
                cursor.recording()
                yield from cursor.skip_space()
                return
            self._pass_one(self._thoughts.append)
        self._recover_calls(cursor.recording())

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

    def _say(self) -> Parsing[None]:
        """Content, up to the end of its part of the reply."""
        cursor = self._cursor
        leads = () if self._expected.is_bound else leads_in_text(self._calls)
        closer = self._format.text_closer
        closer = closer if self._expected.is_bound else through_first_marker(closer)
        closers = [closer] if is_distinct(closer) else []
        stops = finder((*leads, *closers), self._odd)
        while not cursor.is_over:
            yield from cursor.pass_until(stops, self._texts.append)
            outcome = yield from self._read_calls(leads, is_in_text=True)
            if outcome or (closers and (yield from self._close_text(closer))):
                return
            if outcome is None:
                self._pass_one(self._texts.append)

    def _close_text(self, closer: str) -> Parsing[bool]:
        """Where nothing opens text, or a grammar binds it, its closer counts only at the end."""
        found = yield from self._cursor.look(matcher(closer, is_padded=True))
        may_go_on = self._format.openers and not self._expected.is_bound
        if not found or not (may_go_on or (yield from self._cursor.ends_after(len(found[0])))):
            return False
        yield from self._cursor.take_start_of(self._format.text_closer)
        yield from self._drop_last_space()
        return True

    def _read_calls(self, leads: Leads, *, is_in_text: bool) -> Parsing[bool | None]:
        """Whether there were calls; None if the text did not even start as one."""
        if not (syntax := self._calls):
            return None
        if not (outcome := (yield from self._read_call(syntax, leads, is_in_text))):
            return outcome
        while outcome:
            yield from self._cursor.take_start_of(syntax.tail)
            outcome = yield from self._read_call(syntax, next_leads(syntax), is_in_text=False)
        if outcome is None:
            yield from self._end_calls(syntax)
        return True

    def _end_calls(self, syntax: CallSyntax) -> Parsing[None]:
        ending = syntax.ending
        if isinstance(syntax.layout, Envelope):  # in a list or not, whatever the template does
            ending = ending.lstrip().removeprefix("]")
            if (yield from self._cursor.take(matcher("]"))):
                yield from self._cursor.take_start_of(syntax.tail)
        yield from self._cursor.take_start_of(ending)
        yield from self._drop_last_space()

    def _read_call(
        self, syntax: CallSyntax, leads: Leads, is_in_text: bool
    ) -> Parsing[bool | None]:
        cursor, tools = self._cursor, self._expected.tools
        for lead in leads:
            found = yield from cursor.look(matcher(lead, self._odd, is_padded=is_in_text))
            holes = found.groupdict() if found else {}
            name = holes.get("name", "").strip()
            if not found or ("name" in holes and name not in tools):
                continue
            cursor.record()
            cursor.advance(len(found[0]))
            reader = CallReader(cursor, syntax, tools, self._expected.is_bound)
            try:
                call = yield from reader.read(
                    name, holes.get("id", ""), is_marked=is_distinct(lead)
                )
                if is_in_text and not is_distinct(lead):
                    yield from self._require_last(syntax)
            except MismatchError:
                self._texts.append(cursor.recording())
                return False
            cursor.recording()
            self._emit(call)
            return True
        return None

    def _require_last(self, syntax: CallSyntax) -> Parsing[None]:
        """An unmarked call that prose goes on after is only being talked about."""
        cursor = self._cursor
        if syntax.next and (yield from cursor.look(matcher(syntax.tail + syntax.next, self._odd))):
            return
        yield from cursor.take_start_of(syntax.tail + syntax.ending)
        if not (yield from cursor.ends_after()):
            raise MismatchError

    def _emit(self, call: ToolCall) -> None:
        if self._call_count and not self._expected.is_parallel:
            self.extra_calls.append(call.name)
            return
        # The model's own id lets the next prompt repeat this reply, and so find it in the cache.
        is_kept = len(call.id) == _TEMPLATE_ID_LENGTH and call.id.isalnum() and call.id.isascii()
        is_kept = is_kept and call.id not in self._ids
        call_id = call.id if is_kept else f"call_{secrets.token_hex(6)}"
        self._ids.add(call_id)
        self._flush(replace(call, id=call_id, index=self._call_count))
        self._call_count += 1

    def _pass_one(self, sink: Callable[[str], None]) -> None:
        if character := self._cursor.advance(1):
            sink(character)

    def _drop_last_space(self) -> Parsing[None]:
        if (yield from self._cursor.ends_after()):
            yield from self._cursor.skip_space()
