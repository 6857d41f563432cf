"""Reads a garbled header, in a format where a header opens each part of a reply, as in Harmony."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from puna.chat.output.call_prefixes import first_prefixes
from puna.chat.output.cursor import Cursor, Parsing
from puna.chat.output.patterns import NAME, atoms, is_marker, words
from puna.chat.output.reply_format import ReplyFormat

_MAX_LENGTH = 256
_BEFORE_NAME = re.compile(rf"([^\s>]+){NAME}")


@dataclass(frozen=True, slots=True)
class Header:
    kind: Literal["thinking", "text", "call"]
    recipient: str = ""


@dataclass(frozen=True, slots=True)
class HeaderSyntax:
    starts: tuple[str, ...]
    end: str
    span: re.Pattern[str]
    thinking_word: str
    text_words: frozenset[str]
    own_words: frozenset[str]
    recipient: re.Pattern[str]

    def read(self, cursor: Cursor) -> Parsing[Header | None]:
        """Consume a header if one comes next. Of several channels in it, the last one counts."""
        if not (yield from cursor.peek_any(self.starts)):
            return None
        text = yield from cursor.peek_span(self.span)
        names = [name for name in self.recipient.findall(text) if name not in self.own_words]
        channels = [word for word in words(text) if word in (self.thinking_word, *self.text_words)]
        if not (text.endswith(self.end) and (names or channels)):
            return None
        cursor.advance(len(text))
        if names:
            return Header("call", names[-1])
        return Header("thinking" if channels[-1] == self.thinking_word else "text")


@lru_cache(maxsize=64)
def header_syntax(form: ReplyFormat) -> HeaderSyntax | None:
    """A format has headers if its thinking and its text open alike, but for one word."""
    if not (form.thinking and words(form.thinking.opener)):
        return None
    end, thinking_word = atoms(form.thinking.opener)[-1][0], words(form.thinking.opener)[-1]
    openers = [each for each in form.openers if each.endswith(end) and words(each)]
    text_words = frozenset(words(each)[-1] for each in openers)
    if not (is_marker(end) and text_words) or thinking_word in text_words:
        return None
    leads = {lead for prefix in first_prefixes(form.calls) for lead in _BEFORE_NAME.findall(prefix)}
    leads = {lead for lead in leads if '"' not in lead}
    addresses = "|".join(map(re.escape, sorted(leads, key=len, reverse=True))) or "(?!)"
    firsts = (atoms(each)[0][0] for each in (form.thinking.opener, *openers))
    closed = re.escape(end)
    return HeaderSyntax(
        (*dict.fromkeys(filter(is_marker, firsts)), *sorted(leads)),
        end,
        re.compile(
            rf"\s{{0,64}}(?:(?!{closed}).){{0,{_MAX_LENGTH}}}+(?:{closed}|.{{0,{len(end)}}})"
        ),
        thinking_word,
        text_words,
        form.header_words,
        re.compile(rf"(?:{addresses})([\w.:-]+)"),
    )
