"""Describes how a model writes its reply, and lists the formats that rendering cannot reveal.

Every string in a format is a pattern, and so may have placeholders. A reply has this form:

    reply     = (thinking.opener THOUGHT thinking.closer)? (opener TEXT text_closer | calls)
    calls     = prefix arguments tail (next arguments tail)* ending
    arguments = a JSON object | an Envelope | KeyValuePairs
"""

import re
from dataclasses import dataclass, replace

from puna.chat.output.patterns import ARGUMENTS, ID, KEY, NAME, words


@dataclass(frozen=True, slots=True)
class ThinkingTags:
    opener: str
    closer: str
    padding: str = ""  # The model writes this whitespace before the opener.


@dataclass(frozen=True, slots=True)
class Envelope:
    """A JSON object that holds the tool's name as well as its arguments."""

    pattern: str
    name_key: str = "name"
    arguments_key: str = "arguments"
    keys: frozenset[str] = frozenset()  # These are all the keys that the template writes.


@dataclass(frozen=True, slots=True)
class ValueStyle:
    """The text around a value of one JSON type. `before` starts right after the key."""

    json_type: str
    before: str
    after: str

    @property
    def quote(self) -> str:
        """The quotation mark if the value is a string literal with escapes, or else ""."""
        last = self.before[-1:]
        return last if last in ("'", '"') and self.after.startswith(last) else ""


@dataclass(frozen=True, slots=True)
class KeyValuePairs:
    """Arguments written one by one: in tags, or as in a Python call."""

    key: str
    separator: str
    styles: tuple[ValueStyle, ...]
    escapes_html: bool = False

    def style_of(self, json_type: str) -> ValueStyle:
        """A type that the template writes like a number has no style of its own."""
        wanted = (json_type, "number")
        return next(style for name in wanted for style in self.styles if style.json_type == name)


@dataclass(frozen=True, slots=True)
class CallSyntax:
    """A prefix runs up to a call's arguments. It has the tool's name, unless an envelope does."""

    prefix: str  # This one is used at the start of a reply.
    prefix_after_thinking: str
    prefix_after_text: str | None = None  # It is None if the template writes no text before a call.
    next: str | None = None  # This is the prefix of later calls, or None if there can be only one.
    tail: str = ""
    ending: str = ""
    layout: Envelope | KeyValuePairs | None = None  # None means a plain JSON object.
    other_prefixes: tuple[str, ...] = ()  # Models write these, although their template does not.


@dataclass(frozen=True, slots=True)
class ReplyFormat:
    thinking: ThinkingTags | None = None
    calls: CallSyntax | None = None
    text_opener: str = ""
    text_opener_after_thinking: str = ""
    text_closer: str = ""
    other_openers: tuple[str, ...] = ()
    loses_calls: bool = False  # The template leaves earlier calls out of the prompt.
    other_calls: CallSyntax | None = None  # The prompt asks for this syntax, but shows `calls`.

    @property
    def openers(self) -> list[str]:
        """The patterns that may precede content without being part of it, longest first."""
        found = {self.text_opener, self.text_opener_after_thinking, *self.other_openers}
        return sorted(filter(str.strip, found), key=len, reverse=True)

    @property
    def header_words(self) -> frozenset[str]:
        """The roles and channels that open a part of the reply, and so name no tool."""
        thinking = self.thinking.opener if self.thinking and self.openers else ""
        return frozenset(words(" ".join([thinking, *self.openers])))


_ENVELOPE = Envelope(f'{{"name": "{NAME}", "arguments": {ARGUMENTS}}}')
_PYTHON = KeyValuePairs(KEY, ", ", (ValueStyle("string", '="', '"'), ValueStyle("number", "=", "")))


def _calls(
    prefix: str, following: str, tail: str, ending: str, layout: Envelope | KeyValuePairs
) -> CallSyntax:
    return CallSyntax(prefix, prefix, prefix, following, tail, ending, layout)


BARE_JSON = CallSyntax(ARGUMENTS, ARGUMENTS, None, "\n" + ARGUMENTS, layout=_ENVELOPE)

# If a template offers tools but never writes a call, one of these markers reveals the syntax.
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

# If a template leaves thinking out of earlier turns, its source is searched for these tags.
_THINKING_TAG = re.compile(r"(?i)([<\[]\|?)/?([\w:]*(?:think|thought|reasoning)[\w:]*)(\|?[>\]])")
_THINKING = (
    ThinkingTags("<think>", "</think>"),
    ThinkingTags("<|inner_prefix|>", "<|inner_suffix|>"),
)
# Some templates ask for the answer in these tags, but do not wrap earlier answers in them.
_ANSWER_TAGS = (("<response>", "</response>"), ("<answer>", "</answer>"))

# Harmony's models put the recipient on either side of the channel, but its templates show only one.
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
    CallSyntax(_HARMONY_CALL, _START + _HARMONY_CALL, other_prefixes=_HEADERS),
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


def asked_calls(source: str, written: CallSyntax) -> CallSyntax | None:
    """Return the JSON syntax if the template's instructions ask for it, yet it writes tags."""
    is_asked_for = '<tool_call>\\n{"name"' in source
    is_pairs = isinstance(written.layout, KeyValuePairs)
    return _CALLS["<tool_call>"] if is_asked_for and is_pairs else None


def known_thinking(source: str) -> ThinkingTags | None:
    for start, word, end in _THINKING_TAG.findall(source):
        if (closer := f"{start}/{word}{end}") in source:
            return ThinkingTags(f"{start}{word}{end}", closer)
    return next((tags for tags in _THINKING if tags.opener in source), None)


def with_answer_tags(form: ReplyFormat, source: str, tool_result: str) -> ReplyFormat:
    """Add the tags that the template asks for, unless they are those around its `tool_result`."""
    for opener, closer in _ANSWER_TAGS:
        is_asked_for = opener in source and closer in source and opener not in tool_result
        if form.thinking and not form.openers and is_asked_for:
            return replace(form, other_openers=(opener,), text_closer=closer)
    return form
