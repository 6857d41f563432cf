"""Learns a template's `ReplyFormat` from what it writes between the parts of known turns."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from puna.chat.output import reply_format
from puna.chat.output.patterns import (
    ARGUMENTS,
    ID,
    INDEX,
    NAME,
    TEXT,
    THOUGHT,
    atoms,
    from_last_marker,
    is_marker,
    padding,
    shared_start,
    through_first_marker,
)
from puna.chat.output.probes import MIXED, STRINGS, TOOL, ArgumentLayout, Prober, learn_layout
from puna.chat.output.reply_format import CallSyntax, KeyValuePairs, ReplyFormat, ThinkingTags
from puna.chat.rendering import Markers
from puna.chat.templates import Template
from puna.messages.conversation import SpecialTokens

_LONGEST_PATTERN = 512  # what is longer is a template's prose, and no part of a reply


def learn_format(
    template: Template,
    capabilities: frozenset[str],
    special: SpecialTokens,
    end_of_turn: str | None,
) -> ReplyFormat:
    if found := reply_format.known_format(template.source):
        return found
    tokens = special.control | special.added
    enders = {text for text, token in tokens.items() if token in special.ending}
    enders.update(filter(None, (special.eos, end_of_turn)))
    markers = Markers(special.bos, special.eos)
    unsaid = Prober(template, markers, frozenset(enders), "tools" in capabilities, think=None)
    # Some templates refuse to have their thinking turned off, or on.
    probers = (replace(unsaid, think=think) for think in (True, False))
    on, off = (prober if prober.prompt else unsaid for prober in probers)
    thinking = None
    if "thinking" in capabilities:
        thinking = _learn_thinking(on, off) or reply_format.known_thinking(template.source)
    learner = _Learner(on, off, thinking)
    found = reply_format.with_known_framing(
        learner.text_format(), template.source, off.around_result()
    )
    if not on.has_tools:
        return found
    if calls := learner.calls():
        return replace(found, calls=calls)
    calls = reply_format.known_calls(template.source, frozenset(tokens))
    return replace(found, calls=calls, loses_calls=TOOL not in off.turn(STRINGS))


def _learn_thinking(on: Prober, off: Prober) -> ThinkingTags | None:
    # Some templates keep only the thinking that led to a call.
    for turn in (on.turn(text=True, thought=True), on.turn(STRINGS, thought=True)):
        start, thought, rest = turn.partition(THOUGHT)
        closer = through_first_marker(rest.partition(TEXT)[0].partition(TOOL)[0])
        if not thought or not closer.strip() or TEXT in start or TOOL in start:
            continue
        openers = (
            on.after_prompt(start),  # the model writes it
            on.prompt[shared_start(on.prompt, start)[0] :],  # only the prompt has it
            start[shared_start(start, off.prompt)[0] :],  # from where a plain answer differs
            from_last_marker(start),
        )
        for padded in openers:
            opener = padded.strip()
            is_plausible = opener and max(len(opener), len(closer)) < _LONGEST_PATTERN
            if is_plausible and not opener.endswith(closer.strip()):
                return ThinkingTags(opener, closer, padding(padded))
    return None


@dataclass(frozen=True, slots=True)
class _Learner:
    on: Prober
    off: Prober
    thinking: ThinkingTags | None

    def text_format(self) -> ReplyFormat:
        start, text, ending = self.off.turn(text=True).partition(TEXT)
        opener = self._opening(start) if text else ""
        thoughtful, text, _ = self.on.turn(text=True, thought=True).partition(TEXT)
        later = self._after_thought(thoughtful) if text else None
        patterns = (opener, opener if later is None else later, self.off.before_end(ending))
        others = tuple(self._openers_before_calls())
        if max(map(len, patterns + others)) > _LONGEST_PATTERN:
            return ReplyFormat(self.thinking)
        return ReplyFormat(self.thinking, None, *patterns, others)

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
        start, found, ending = layout.with_holes(turn).partition(ARGUMENTS)
        lead, ending = self._opening(start), self.off.before_end(ending)
        tail, following, ending = self._joints(layout, ending)
        thoughtful = layout.with_holes(self.on.turn(STRINGS, thought=True))
        after_thinking = self._after_thought(thoughtful.partition(ARGUMENTS)[0])
        wordy, is_called, _ = layout.with_holes(self.off.turn(STRINGS, text=True)).partition(
            ARGUMENTS
        )
        after_text = wordy.partition(TEXT)[2] if is_called and TEXT in wordy else None
        is_pairs = isinstance(layout.shape, KeyValuePairs)
        if not found or max(len(lead), len(tail + ending)) > _LONGEST_PATTERN:
            return None
        if is_pairs and not tail.strip():
            return None
        if not tail and lead.count("{") > lead.count("}") + ending.count("}"):
            tail = "}"  # the template forgot it, and its model will not

        def finished(pattern: str) -> str:
            if layout.shape is None and NAME not in pattern:  # Kimi's ids have the name in them
                pattern = pattern.replace(ID, f"functions.{NAME}:{INDEX}")
            return pattern if is_pairs else pattern + ARGUMENTS

        if layout.shape is None and NAME not in finished(lead):
            return None
        return CallSyntax(
            finished(lead),
            finished(lead if after_thinking is None else after_thinking),
            None if after_text is None else finished(after_text),
            None if following is None else finished(following),
            tail,
            ending,
            layout.shape,
            _without_id(finished(lead)),
        )

    def _joints(self, layout: ArgumentLayout, ending: str) -> tuple[str, str | None, str]:
        """What ends every call, what leads to a second, and what ends the last."""
        parts = layout.with_holes(self.off.turn(STRINGS, STRINGS)).split(ARGUMENTS)
        if len(parts) != 3 or any(ender in parts[1] for ender in self.off.enders):
            return ending, None, ""
        cut, ending_cut = shared_start(parts[1], ending)
        return parts[1][:cut], parts[1][cut:], ending[ending_cut:]

    def _opening(self, start: str) -> str:
        """What the model writes of a turn's start, less any empty thinking."""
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


def _without_id(lead: str) -> tuple[str, ...]:
    """Models often leave out an id that has a marker of its own."""
    return tuple(
        lead[: marker.start()] + lead[hole.end() :]
        for marker, hole in pairwise(atoms(lead)[1:])
        if hole[0] == ID and is_marker(marker[0])
    )
