"""How a model writes its turn. Every text here is a pattern, which may have holes.

reply     = (thinking.opener THOUGHT thinking.closer)? (opener TEXT text_closer | calls)
calls     = lead arguments tail (next arguments tail)* ending
arguments = a JSON object | an envelope | pairs
"""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ThinkingTags:
    opener: str
    closer: str
    padding: str = ""  # the space that the model writes before the opener


@dataclass(frozen=True, slots=True)
class Envelope:
    """A JSON object that holds the tool's name as well as its arguments."""

    pattern: str
    name_key: str = "name"
    arguments_key: str = "arguments"
    keys: frozenset[str] = frozenset()  # all that the template writes


@dataclass(frozen=True, slots=True)
class ValueForm:
    kind: str  # a JSON Schema type
    before: str  # from the key to the value
    after: str

    @property
    def quote(self) -> str:
        """The character that makes the value a string literal, with escapes, if one does."""
        last = self.before[-1:]
        return last if last in ("'", '"') and self.after.startswith(last) else ""


@dataclass(frozen=True, slots=True)
class KeyValuePairs:
    """Arguments written one by one: in tags, or as in a Python call."""

    key: str
    separator: str
    forms: tuple[ValueForm, ...]
    escapes_html: bool = False

    def form_of(self, kind: str) -> ValueForm:
        """Kinds that the template writes as it does numbers have no form of their own."""
        return next(form for each in (kind, "number") for form in self.forms if form.kind == each)


@dataclass(frozen=True, slots=True)
class CallSyntax:
    """A lead runs up to a call's arguments, and so has the name, unless an envelope has that."""

    lead: str  # at the start of a reply
    lead_after_thinking: str
    lead_after_text: str | None = None  # None if the template writes no text before a call
    next: str | None = None  # None if it writes only one call
    tail: str = ""
    ending: str = ""
    layout: Envelope | KeyValuePairs | None = None  # None for a plain JSON object
    other_leads: tuple[str, ...] = ()  # that models write, and their template does not


@dataclass(frozen=True, slots=True)
class ReplyFormat:
    thinking: ThinkingTags | None = None
    calls: CallSyntax | None = None
    text_opener: str = ""
    text_opener_after_thinking: str = ""
    text_closer: str = ""
    other_openers: tuple[str, ...] = ()
    loses_calls: bool = False  # the template leaves earlier calls out of the prompt

    @property
    def openers(self) -> list[str]:
        """What may stand before text and is no part of it, longest first."""
        found = {self.text_opener, self.text_opener_after_thinking, *self.other_openers}
        return sorted(filter(str.strip, found), key=len, reverse=True)
