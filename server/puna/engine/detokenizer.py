"""Turns tokens into text that is safe to stream: whole characters, and no part of a stop string."""

import codecs
from collections import deque
from collections.abc import Sequence

from puna.engine.answer_start import AnswerStart
from puna.engine.line_limits import LineLimiter
from puna.messages.generate import AnswerStops, Delta, LineLimits, Logprob


class Detokenizer:
    def __init__(
        self,
        stops: tuple[str, ...],
        line_limits: LineLimits | None = None,
        answer_stops: AnswerStops | None = None,
    ) -> None:
        self.stop_string = ""  # It is set once the text reaches one.
        self.tokens: list[int] = []  # These are the tokens of the text that has been taken.
        self._stops = [stop for stop in stops if stop]
        self._answer_stops = answer_stops.stops if answer_stops else ()
        self._answer = AnswerStart(answer_stops) if answer_stops else None
        self._limiter = LineLimiter(line_limits) if line_limits else None
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._ready: list[str] = []
        self._held = ""  # This text may turn out to be the start of a stop string.
        self._released = 0  # This counts all characters released so far.
        # Each token not yet taken is kept with the offset at which its text starts.
        self._marks: deque[tuple[int, int, Logprob | None]] = deque()

    def feed(self, token: int, piece: bytes, logprob: Logprob | None = None) -> None:
        self._marks.append((self._released + len(self._held), token, logprob))
        text = self._held + self._decoder.decode(piece)
        new_text = text[len(self._held) :]
        hits = [(index, stop) for stop in self._stops if (index := text.find(stop)) >= 0]
        if self._limiter and (end := self._limiter.find_end(new_text)) is not None:
            hits.append((len(self._held) + end, "\n"))
        safe = _possible_stop(text, 0, self._stops)
        if answer := self._answer:
            if not answer.is_found:
                answer.feed(new_text)
            start, stops = max(0, answer.offset - self._released), self._answer_stops
            if answer.is_found:
                hits += [(index, stop) for stop in stops if (index := text.find(stop, start)) >= 0]
            safe = min(safe, _possible_stop(text, start, stops) if answer.is_found else start)
        safe, self.stop_string = min(hits) if hits else (safe, "")
        self._release(text[:safe])
        self._held = "" if hits else text[safe:]

    def close(self) -> None:
        """Release what was held for a stop that never came. Half a character is dropped."""
        self._release(self._held)
        self._held = ""
        if not self.stop_string:
            self._released += 1  # The tokens of that half character are then still taken.

    def take(self) -> Delta | None:
        """The text released since the last call."""
        text = "".join(self._ready)
        self._ready.clear()
        logprobs = []
        while self._marks and self._marks[0][0] < self._released:
            _, token, logprob = self._marks.popleft()
            self.tokens.append(token)
            if logprob:
                logprobs.append(logprob)
        return Delta(text, tuple(logprobs)) if text or logprobs else None

    def _release(self, text: str) -> None:
        self._ready.append(text)
        self._released += len(text)


def _possible_stop(text: str, first: int, stops: Sequence[str]) -> int:
    """Where the longest tail that could grow into a stop string begins, from `first` on."""
    safe = len(text)
    for stop in stops:
        start = text.find(stop[0], max(first, len(text) - len(stop)), safe)
        while start >= 0 and not stop.startswith(text[start:]):
            start = text.find(stop[0], start + 1, safe)
        safe = safe if start < 0 else start
    return safe
