"""Finds where a reply's answer starts, which is after its thinking, as the text comes."""

from puna.messages.generate import AnswerStops

_MAX_UNDECIDED = 256  # After this much whitespace, no thinking is expected.


class AnswerStart:
    def __init__(self, rule: AnswerStops) -> None:
        self.offset = 0  # The answer starts here at the earliest.
        self.is_found = False
        self._rule = rule
        self._is_thinking = self._has_framing = rule.is_open
        self._text = ""  # This is the text from `offset` on, or while thinking, its last part.

    def feed(self, text: str) -> None:
        rule = self._rule
        self.offset += len(text) * self._is_thinking
        self._text += text
        while not self.is_found:
            if self._is_thinking:
                _, closer, rest = self._text.partition(rule.closer)
                if not closer:
                    self._text = self._text[-len(rule.closer) :]
                    return
                self._is_thinking, self._text = False, rest
                self.offset -= len(rest)
            rest = self._text.lstrip()
            starts = (rule.opener, *rule.headers)
            if start := next((each for each in starts if rest.startswith(each)), None):
                self._is_thinking, self._has_framing = start == rule.opener, True
                self._skip_to(rest.removeprefix(start))
                self.offset += len(self._text) * self._is_thinking
                continue
            if self._has_framing:  # The whitespace after a marker is not shown either.
                self._skip_to(rest)
            if len(self._text) < _MAX_UNDECIDED and any(each.startswith(rest) for each in starts):
                return
            self.is_found = True

    def _skip_to(self, rest: str) -> None:
        self.offset += len(self._text) - len(rest)
        self._text = rest
