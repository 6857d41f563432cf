"""Learns a `ReplyFormat` from the text that a template puts between the parts of sample turns."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from puna.chat.output import patterns, reply_format
from puna.chat.output.patterns import ARGUMENTS, ID, INDEX, NAME, TEXT, THOUGHT, shared_start
from puna.chat.output.probes import MIXED, STRINGS, TOOL, ArgumentLayout, Prober, learn_layout
from puna.chat.output.reply_format import CallSyntax, KeyValuePairs, ReplyFormat, ThinkingTags
from puna.chat.rendering import SpecialTexts
from puna.chat.templates import Template
from puna.messages.conversation import SpecialTokens

_MAX_PATTERN_LENGTH = 512  # Anything longer is the template's prose, not part of a reply.


def learn_format(
    template: Template,
    capabilities: frozenset[str],
    special: SpecialTokens,
    end_of_turn: str | None,
) -> ReplyFormat:
    if found := reply_format.known_format(template.source):
        return found
    tokens = special.control | special.added
    end_texts = {text for text, token in tokens.items() if token in special.ending}
    end_texts.update(filter(None, (special.eos, end_of_turn)))
    markers = SpecialTexts(special.bos, special.eos)
    default = Prober(template, markers, frozenset(end_texts), "tools" in capabilities, think=None)
    # Some templates refuse to have their thinking turned off, or on.
    probers = (replace(default, think=think) for think in (True, False))
    on, off = (prober if prober.prompt else default for prober in probers)
    thinking = None
    if "thinking" in capabilities:
        thinking = _learn_thinking(on, off) or reply_format.known_thinking(template.source)
    learner = _Learner(on, off, thinking)
    found = learner.text_format()
    found = reply_format.with_answer_tags(found, template.source, off.around_result())
    if not on.has_tools:
        return found
    if calls := learner.calls():
        other_calls = reply_format.asked_calls(template.source, calls)
        return replace(found, calls=calls, other_calls=other_calls)
    calls = reply_format.known_calls(template.source, frozenset(tokens))
    return replace(found, calls=calls, loses_calls=TOOL not in off.turn(STRINGS))


def _learn_thinking(on: Prober, off: Prober) -> ThinkingTags | None:
    # Some templates keep only the thinking that led to a call.
    for turn in (on.turn(text=True, thought=True), on.turn(STRINGS, thought=True)):
        start, thought, rest = turn.partition(THOUGHT)
        closer = patterns.through_first_marker(rest.partition(TEXT)[0].partition(TOOL)[0])
        if not thought or not closer.strip() or TEXT in start or TOOL in start:
            continue
        openers = (
            on.after_prompt(start),  # The model writes the opener.
            on.prompt[shared_start(on.prompt, start)[0] :],  # Only the prompt has it.
            start[shared_start(start, off.prompt)[0] :],  # It starts where a plain answer differs.
            patterns.from_last_marker(start),
        )
        for padded in openers:
            opener = padded.strip()
            is_plausible = opener and max(len(opener), len(closer)) < _MAX_PATTERN_LENGTH
            if is_plausible and not opener.endswith(closer.strip()):
                return ThinkingTags(opener, closer, patterns.padding(padded))
    return None


@dataclass(frozen=True, slots=True)
class _Learner:
    """`on` and `off` render sample turns with thinking turned on and off."""

    on: Prober
    off: Prober
    thinking: ThinkingTags | None

    def text_format(self) -> ReplyFormat:
        start, text, ending = self.off.turn(text=True).partition(TEXT)
        opener = self._opening(start) if text else ""
        thoughtful, text, _ = self.on.turn(text=True, thought=True).partition(TEXT)
        later = self._after_thought(thoughtful) if text else None
        framing = (opener, opener if later is None else later, self.off.before_end(ending))
        others = tuple(self._openers_before_calls())
        if max(map(len, framing + others)) > _MAX_PATTERN_LENGTH:
            return ReplyFormat(self.thinking)
        return ReplyFormat(self.thinking, None, *framing, others)

    def _openers_before_calls(self) -> Iterator[str]:
        if not self.on.has_tools:
            return
        start, text, _ = self.off.turn(STRINGS, text=True).partition(TEXT)
        if text and TOOL not in start:
            yield self._opening(start)
        start, text, _ = self.on.turn(STRINGS, text=True, thought=True).partition(TEXT)
        if text and TOOL not in start:
            yield self._after_thought(start) or ""

    def calls(self) -> CallSyntax | None:
        turn = self.off.turn(STRINGS)
        if not (layout := learn_layout(turn, self.off.turn(MIXED))):
            return None
        start, found, ending = layout.with_placeholders(turn).partition(ARGUMENTS)
        prefix, ending = self._opening(start), self.off.before_end(ending)
        tail, following, ending = self._split_ending(layout, ending)
        thoughtful = layout.with_placeholders(self.on.turn(STRINGS, thought=True))
        after_thinking = self._after_thought(thoughtful.partition(ARGUMENTS)[0])
        wordy_turn = layout.with_placeholders(self.off.turn(STRINGS, text=True))
        wordy, is_called, _ = wordy_turn.partition(ARGUMENTS)
        after_text = wordy.partition(TEXT)[2] if is_called and TEXT in wordy else None
        is_pairs = isinstance(layout.shape, KeyValuePairs)
        if not found or max(len(prefix), len(tail + ending)) > _MAX_PATTERN_LENGTH:
            return None
        if is_pairs and not tail.strip():
            return None
        if not tail and prefix.count("{") > prefix.count("}") + ending.count("}"):
            tail = "}"  # The template forgets this brace, but its model writes it.

        def finished(pattern: str) -> str:
            if layout.shape is None and NAME not in pattern:  # Kimi puts the name in the id.
                pattern = pattern.replace(ID, f"functions.{NAME}:{INDEX}")
            return pattern if is_pairs else pattern + ARGUMENTS

        if layout.shape is None and NAME not in finished(prefix):
            return None
        return CallSyntax(
            finished(prefix),
            finished(prefix if after_thinking is None else after_thinking),
            None if after_text is None else finished(after_text),
            None if following is None else finished(following),
            tail,
            ending,
            layout.shape,
            _without_id(finished(prefix)),
        )

    def _split_ending(self, layout: ArgumentLayout, ending: str) -> tuple[str, str | None, str]:
        """Return every call's tail, a second call's prefix, and the text after the last call."""
        parts = layout.with_placeholders(self.off.turn(STRINGS, STRINGS)).split(ARGUMENTS)
        if len(parts) != 3 or any(end_text in parts[1] for end_text in self.off.end_texts):
            return ending, None, ""
        cut, ending_cut = shared_start(parts[1], ending)
        return parts[1][:cut], parts[1][cut:], ending[ending_cut:]

    def _opening(self, start: str) -> str:
        """Return the part of a turn's start that the model writes, without any empty thinking."""
        opening = self.off.after_prompt(start)
        if self.thinking:
            rest = opening.lstrip().removeprefix(self.thinking.opener).lstrip()
            if rest.startswith(closer := self.thinking.closer.strip()):
                return rest.removeprefix(closer)
        return opening

    def _after_thought(self, start: str) -> str | None:
        rest = start.partition(THOUGHT)[2].lstrip()
        if self.thinking and rest.startswith(closer := self.thinking.closer.strip()):
            return rest.removeprefix(closer)
        return None


def _without_id(prefix: str) -> tuple[str, ...]:
    """Return variants of the prefix without a marked id, which models often leave out."""
    return tuple(
        prefix[: marker.start()] + prefix[placeholder.end() :]
        for marker, placeholder in pairwise(patterns.atoms(prefix)[1:])
        if placeholder[0] == ID and patterns.is_marker(marker[0])
    )
