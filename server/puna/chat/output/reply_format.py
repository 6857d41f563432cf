"""How a model writes its turn, with the formats that rendering cannot show. Every text here is a
pattern, which may have holes.

reply     = (thinking.opener THOUGHT thinking.closer)? (opener TEXT text_closer | calls)
calls     = lead arguments tail (next arguments tail)* ending
arguments = a JSON object | an envelope | pairs
"""

import re
from dataclasses import dataclass, replace

from puna.chat.output.patterns import ARGUMENTS, ID, KEY, NAME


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


_ENVELOPE = Envelope(f'{{"name": "{NAME}", "arguments": {ARGUMENTS}}}')
_PYTHON = KeyValuePairs(KEY, ", ", (ValueForm("string", '="', '"'), ValueForm("number", "=", "")))


def _calls(
    lead: str, following: str, tail: str, ending: str, layout: Envelope | KeyValuePairs
) -> CallSyntax:
    return CallSyntax(lead, lead, lead, following, tail, ending, layout)


BARE_JSON = CallSyntax(ARGUMENTS, ARGUMENTS, None, "\n" + ARGUMENTS, layout=_ENVELOPE)

# For templates that offer tools and do not write calls.
_CALLS = {
    "<tool_call>": _calls(
        f"<tool_call>\n{ARGUMENTS}", f"\n<tool_call>\n{ARGUMENTS}", "\n</tool_call>", "", _ENVELOPE
    ),
    "<|tool_call_start|>": _calls(
        f"<|tool_call_start|>[{NAME}(", f", {NAME}(", ")", "]<|tool_call_end|>", _PYTHON
    ),
    "<|tool_call|>": _calls(
        f"<|tool_call|>[{ARGUMENTS}", f", {ARGUMENTS}", "", "]<|/tool_call|>", _ENVELOPE
    ),
}
_CALLS |= dict.fromkeys(("<|tool_list_start|>", "List of tools: ["), _CALLS["<|tool_call_start|>"])

# For templates that leave thinking out of earlier turns.
_THINKING_TAG = re.compile(r"(?i)([<\[]\|?)/?([\w:]*(?:think|thought|reasoning)[\w:]*)(\|?[>\]])")
_THINKING = (
    ThinkingTags("<think>", "</think>"),
    ThinkingTags("<|inner_prefix|>", "<|inner_suffix|>"),
)
# For templates that ask for an answer in tags, and do not put earlier ones in them.
_ANSWER_TAGS = (("<response>", "</response>"), ("<answer>", "</answer>"))

# Harmony's models put the recipient on either side of the channel, and its templates on one.
_START = "<|start|>assistant"
_HEADERS = tuple(
    f"{address}{constraint}{ID}<|message|>{ARGUMENTS}"
    for recipient in (f" to=functions.{NAME}", f" to={NAME}")
    for address in (f"<|channel|>{ID}{recipient} ", f"{recipient}<|channel|>{ID} ")
    for constraint in ("<|constrain|>", "")
)
_HARMONY_CALL = f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>{ARGUMENTS}"
_HARMONY = ReplyFormat(
    ThinkingTags("<|channel|>analysis<|message|>", "<|end|>"),
    CallSyntax(_HARMONY_CALL, _START + _HARMONY_CALL, other_leads=_HEADERS),
    text_opener="<|channel|>final<|message|>",
    text_opener_after_thinking=f"{_START}<|channel|>final<|message|>",
    text_closer="<|end|>",
    other_openers=(
        _START,
        "<|call|>",
        "<|channel|>commentary<|message|>",
        f"<|channel|>final <|constrain|>{ID}<|message|>",
    ),
)


def known_format(source: str) -> ReplyFormat | None:
    is_harmony = all(each in source for each in ("<|channel|>", "<|message|>", "analysis"))
    return _HARMONY if is_harmony else None


def known_calls(source: str, vocabulary: frozenset[str]) -> CallSyntax:
    signs = [sign for sign in _CALLS if sign in source] or sorted(_CALLS.keys() & vocabulary)
    return _CALLS[signs[0]] if signs else BARE_JSON


def known_thinking(source: str) -> ThinkingTags | None:
    for start, word, end in _THINKING_TAG.findall(source):
        if (closer := f"{start}/{word}{end}") in source:
            return ThinkingTags(f"{start}{word}{end}", closer)
    return next((tags for tags in _THINKING if tags.opener in source), None)


def with_known_framing(form: ReplyFormat, source: str, results: str) -> ReplyFormat:
    """`results` is how the template writes those of tools, for which some have the same tags."""
    for opener, closer in _ANSWER_TAGS:
        is_asked_for = opener in source and closer in source and opener not in results
        if form.thinking and not form.openers and is_asked_for:
            return replace(form, other_openers=(opener,), text_closer=closer)
    return form
