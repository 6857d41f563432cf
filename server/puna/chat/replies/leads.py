"""The ways in which a call may begin: its template's, and those that models slip into."""

import re
from collections.abc import Iterable
from functools import lru_cache

from puna.chat.replies.formats import CallSyntax, Envelope, ReplyFormat
from puna.chat.replies.patterns import ARGUMENTS, atoms, is_distinct

Leads = tuple[str, ...]

_LIST_START = re.compile(rf"\[\s*{ARGUMENTS}")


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
