"""Formats that rendering cannot show, each known by a text that its templates have."""

import re
from dataclasses import replace

from puna.chat.replies.formats import (
    CallSyntax,
    Envelope,
    KeyValuePairs,
    ReplyFormat,
    ThinkingTags,
    ValueForm,
)
from puna.chat.replies.patterns import ARGUMENTS, ID, KEY, NAME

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
