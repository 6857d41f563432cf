"""The proposer that looks a reply's latest tokens up in its prompt, and in the reply itself."""

from bisect import bisect_right

from puna.engine.speculation.draft import MAX_DRAFT, Acceptance, Draft

# Matches are classed by their length. Each class has a prior chance that the match continues.
_CLASS_LENGTHS = (2, 3, 4, 6, 10, 20)
_PRIOR_CHANCES = (0.25, 0.4, 0.55, 0.75, 0.88, 0.95)
_MAX_NGRAM = 32


class NgramProposer:
    """Proposes what followed the longest earlier match of the latest tokens.

    Its prediction is scored against every token, drafted or not. So it costs no computing to find
    out that drafts have begun or ceased to pay.
    """

    def __init__(self, tokens: list[int]) -> None:
        # Each token is stored as a character, so that searching runs in C and needs no index.
        self._text = "".join(map(chr, tokens))
        self._acceptance = Acceptance(_PRIOR_CHANCES)
        self._next = self._length = 0  # The match has `_length` tokens, and continues at `_next`.
        self._search()

    def observe(self, token: int) -> None:
        self._text += chr(token)
        is_hit = self._length > 0 and self._text[self._next] == self._text[-1]
        if self._length:
            self._acceptance.record(_class_of(self._length), is_hit)
        if is_hit:
            self._next, self._length = self._next + 1, self._length + 1
        else:
            self._search()

    def propose(self, room: int, limit: int = MAX_DRAFT) -> Draft:
        """Past `limit` tokens a draft is padded, so that one request's cap binds no other."""
        if not self._length:
            return Draft(room=room)
        count = min(room, limit)
        ahead = self._text[self._next : self._next + count]
        ahead = (ahead * count)[:count]  # A match that reaches the end of the text is a loop.
        by_class = self._acceptance.chances()
        chances = [by_class[_class_of(self._length + index)] for index in range(count)]
        return Draft(list(map(ord, ahead)), chances, room)

    def _search(self) -> None:
        text, length = self._text, _CLASS_LENGTHS[0]
        end, self._length = len(text) - 1, 0
        while length <= _MAX_NGRAM and (start := text.rfind(text[-length:], 0, end)) >= 0:
            end = self._next = start + length  # A longer match cannot end later.
            self._length = length
            length += 1


def _class_of(length: int) -> int:
    return bisect_right(_CLASS_LENGTHS, length) - 1
