"""Tokenises and detokenises, on any thread."""

import ctypes
import re
import unicodedata
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from itertools import accumulate, pairwise

import numpy as np
from llama_cpp import llama_cpp as lib

from puna.errors import BadRequestError, PunaError
from puna.llama.wordpiece import WordPiece
from puna.messages.conversation import PromptText, SpecialTokens
from puna.util.marker_search import MarkerSearch

WINDOW_CHARACTERS = 8192
_OVERLAP_CHARACTERS = 128
_CUTS_TO_TRY = 64  # This is more than the length of any special token.

Tokenizer = Callable[[str], list[int]]

_CONTROL = lib.LLAMA_TOKEN_ATTR_CONTROL | lib.LLAMA_TOKEN_ATTR_UNKNOWN
# llama.cpp demotes some markers (Harmony's among them) to user-defined tokens.
_MARKER = re.compile(r"<\|.+\|>")
# SentencePiece puts a space before a text, so this goes first to absorb it. It merges with nothing.
_LEAD = "\x02"
_C_WHITESPACE = " \t\n\r\v\f"


def tokenize_in_windows(text: str, tokenize: Tokenizer) -> list[int]:
    """Tokenise a long text a window at a time, with the result that one call would have.

    In one call, llama.cpp's `std::regex` overflows the stack on a long run of one kind of
    character. Its time also grows with the square of the special tokens, and of the characters
    without a token.
    """
    return [token for window in windows_of_tokens(text, tokenize) for token in window]


def windows_of_tokens(text: str, tokenize: Tokenizer) -> Iterator[list[int]]:
    """Each window starts with the end of the one before, whose tokens are then left out.

    So whatever a tokenizer does at the start of a text, such as adding a space, stays out too.
    """
    origin = start = 0
    lead: list[int] = []  # These are the tokens from `origin` to `start`.
    while start < len(text):
        next_origin, end, next_lead = _clean_cut(text, start + WINDOW_CHARACTERS, tokenize)
        window = tokenize(text[origin:end])
        is_joined = window[: len(lead)] == lead
        yield window[len(lead) :] if is_joined else tokenize(text[start:end])
        origin, start, lead = next_origin, end, next_lead


def _clean_cut(text: str, limit: int, tokenize: Tokenizer) -> tuple[int, int, list[int]]:
    """A cut near `limit` that no token crosses, as (overlap start, cut, overlap tokens)."""
    if limit < len(text):
        origin = limit - _OVERLAP_CHARACTERS
        across = tokenize(text[origin : limit + _OVERLAP_CHARACTERS])
        for cut in range(limit, limit - _CUTS_TO_TRY, -1):
            lead = tokenize(text[origin:cut])
            if across[: len(lead)] == lead:
                return origin, cut, lead
    return limit, limit, []


class Vocabulary:
    def __init__(self, model: lib.llama_model_p) -> None:
        pointer = lib.llama_model_get_vocab(model)
        if not pointer or not lib.llama_vocab_n_tokens(pointer):
            raise PunaError("the model file has no vocabulary")
        self.pointer = pointer
        self.size = lib.llama_vocab_n_tokens(pointer)
        self.bos = lib.llama_vocab_bos(pointer)
        self.adds_bos = lib.llama_vocab_get_add_bos(pointer) and self.bos >= 0
        self._pieces: dict[int, bytes] = {}
        self.special = self._read_special_tokens()
        self._control_search = MarkerSearch(self.special.control)
        kind = lib.llama_vocab_type(pointer)
        self._wordpiece = self._read_wordpiece(model) if kind == lib.LLAMA_VOCAB_TYPE_WPM else None
        # llama.cpp obeys this key only in a Unigram vocabulary.
        self._composes = (
            kind == lib.LLAMA_VOCAB_TYPE_BPE and _metadata(model, "normalizer.nfc") == "true"
        )

    def suppressed(self) -> list[int]:
        """Tokens that the model file says must never be sampled."""
        count = ctypes.c_int32()
        tokens = lib.llama_vocab_get_suppress_tokens(self.pointer, ctypes.pointer(count))
        return tokens[: count.value] if tokens else []

    def check(self, tokens: Iterable[int], field: str) -> None:
        """Refuse an id outside the vocabulary, which would abort the process."""
        for token in tokens:
            if not 0 <= token < self.size:
                raise BadRequestError(
                    f"{field}: token id {token} is outside the vocabulary (0 to {self.size - 1})"
                )

    def piece(self, token: int) -> bytes:
        piece = self._pieces.get(token)
        if piece is None:
            size = -lib.llama_token_to_piece(self.pointer, token, b"", 0, 0, True)
            buffer = ctypes.create_string_buffer(size)
            lib.llama_token_to_piece(self.pointer, token, buffer, size, 0, True)
            piece = self._pieces[token] = buffer.raw
        return piece

    def tokenize(self, text: str, *, add_special: bool, parse_special: bool) -> list[int]:
        at_once = partial(self._tokenize_at_once, parse_special=parse_special)
        if self._wordpiece:
            tokens = self._wordpiece.tokenize(text, parse_special=parse_special)
        elif self._composes and not unicodedata.is_normalized("NFC", text):
            tokens = self._tokenize_composed(text, parse_special=parse_special)
        elif len(text) <= WINDOW_CHARACTERS:
            return at_once(text, add_special=add_special)
        else:
            tokens = tokenize_in_windows(text, partial(at_once, add_special=False))
        before, after = self.wrapping() if add_special else ([], [])
        return before + tokens + after

    def tokenize_continuation(self, text: str, *, parse_special: bool) -> list[int]:
        """The tokens of a text that goes straight on from another."""
        lead, whole = (
            self.tokenize(each, add_special=False, parse_special=parse_special)
            for each in (_LEAD, _LEAD + text)
        )
        if whole[: len(lead)] == lead:
            return whole[len(lead) :]
        return self.tokenize(text, add_special=False, parse_special=parse_special)

    def wrapping(self) -> tuple[list[int], list[int]]:
        """The tokens that the model adds before and after every text."""
        added = partial(self._tokenize_at_once, add_special=True, parse_special=False)
        tokens = added("")
        before = int(tokens[:1] == added("a")[:1])
        return tokens[:before], tokens[before:]

    def between_texts(self) -> list[int]:
        """The tokens that separate a reranker's query from its document."""
        _, closing = self.wrapping()
        separator = lib.llama_vocab_sep(self.pointer)
        is_added = separator >= 0 and lib.llama_vocab_get_add_sep(self.pointer)
        return [*closing, separator] if is_added and not self._wordpiece else closing

    def _tokenize_composed(self, text: str, *, parse_special: bool) -> list[int]:
        """Special tokens are found first, as composing could make one or join an accent to it."""
        special = self.special.added | (self.special.control if parse_special else {})
        tokens: list[int] = []
        for index, part in enumerate(MarkerSearch(special).split(text)):
            if index % 2:
                tokens.append(special[part])
            else:
                composed = unicodedata.normalize("NFC", part)
                tokens += self.tokenize(composed, add_special=False, parse_special=False)
        return tokens

    def _tokenize_at_once(self, text: str, *, add_special: bool, parse_special: bool) -> list[int]:
        data = text.encode()
        size = len(data) + 8
        while True:
            tokens = (lib.llama_token * size)()
            count = lib.llama_tokenize(
                self.pointer, data, len(data), tokens, size, add_special, parse_special
            )
            if count >= 0:
                return tokens[:count]
            size = -count

    def detokenize(self, tokens: list[int]) -> str:
        array = (lib.llama_token * len(tokens))(*tokens)
        size = sum(len(self.piece(token)) for token in tokens) + 1
        buffer = ctypes.create_string_buffer(size)
        length = lib.llama_detokenize(self.pointer, array, len(tokens), buffer, size, False, True)
        return buffer.raw[:length].decode(errors="replace")

    def encode_prompt(self, prompt: PromptText, context: list[int]) -> list[int]:
        """The tokens of `context` and then of the prompt, after one BOS if the model takes one."""
        own = self.encode_piece(prompt)
        if not self.adds_bos:
            return context + own  # BOS may then open a turn, as in SmolLM2, and must stay.
        return [self.bos, *self._without_bos(context), *self._without_bos(own)]

    def encode_piece(self, prompt: PromptText) -> list[int]:
        if prompt.escape:
            return self._tokenize_in_parts(prompt)
        return self.tokenize(prompt.text, add_special=False, parse_special=True)

    def _without_bos(self, tokens: list[int]) -> list[int]:
        start = next((i for i, token in enumerate(tokens) if token != self.bos), len(tokens))
        return tokens[start:]

    def _tokenize_in_parts(self, prompt: PromptText) -> list[int]:
        # Split only at special tokens, where one call would also have SentencePiece add a space.
        parts = self._control_search.split(prompt.text)
        markers = [self.special.control[text] for text in parts[1::2]]
        tokens: list[int] = []
        for index, text in enumerate(parts[::2]):
            if index and self._has(markers[index - 1], lib.LLAMA_TOKEN_ATTR_RSTRIP):
                text = text.lstrip(_C_WHITESPACE)
            closer = markers[index : index + 1]
            if closer and self._has(closer[0], lib.LLAMA_TOKEN_ATTR_LSTRIP):
                text = text.rstrip(_C_WHITESPACE)
            first, *rest = self._unescape(text, prompt.escape)
            tokens += self.tokenize(first, add_special=False, parse_special=False) if first else []
            for plain in rest:
                tokens += self.tokenize_continuation(plain, parse_special=False)
            tokens += closer
        return tokens

    def _unescape(self, text: str, escape: str) -> list[str]:
        """A user-defined token matches even without `parse_special`, unless it is cut in two."""
        pieces = text.split(escape)
        if len(pieces) == 1:
            return pieces
        whole, places = "".join(pieces), list(accumulate(map(len, pieces)))
        cuts = {0, len(whole)}
        for start, marker in self._user_defined_search.find(whole):
            if (place := places[bisect_right(places, start)]) < start + len(marker):
                cuts.add(place)
        return [whole[start:end] for start, end in pairwise(sorted(cuts))] or [""]

    @cached_property
    def _user_defined_search(self) -> MarkerSearch:
        tokens = self.special.control | self.special.added
        return MarkerSearch(text for text in tokens if not self._has(tokens[text], _CONTROL))

    def _has(self, token: int, attribute: int) -> bool:
        return bool(lib.llama_vocab_get_attr(self.pointer, token) & attribute)

    def _text(self, token: int) -> str:
        return self.piece(token).decode(errors="replace") if token >= 0 else ""

    def _read_special_tokens(self) -> SpecialTokens:
        attributes, is_ending = np.empty(self.size, np.int32), np.empty(self.size, bool)
        describe = lib._lib.puna_describe_tokens  # It is in native/vocabulary.cpp.
        describe(ctypes.c_void_p(self.pointer), attributes.ctypes, is_ending.ctypes)
        control, added, ending = {}, {}, is_ending.nonzero()[0].tolist()
        is_special = attributes & (_CONTROL | lib.LLAMA_TOKEN_ATTR_USER_DEFINED)
        for token in is_special.nonzero()[0].tolist():
            text = self._text(token)
            if text and (attributes[token] & _CONTROL or _MARKER.fullmatch(text)):
                control[text] = token
            elif text.strip():
                added[text] = token
        eos = lib.llama_vocab_eos(self.pointer)
        return SpecialTokens(
            self._text(self.bos), self._text(eos), control, added, frozenset(ending)
        )

    def _read_wordpiece(self, model: lib.llama_model_p) -> WordPiece:
        metadata = partial(_metadata, model)
        spell = partial(lib.llama_vocab_get_text, self.pointer)
        ids = {spell(token).decode(errors="replace"): token for token in range(self.size)}
        # The bindings have no call for this token. llama.cpp's default is BERT's.
        unknown = int(metadata("unknown_token_id") or 100)
        lowercases = metadata("normalizer.lowercase") != "false"
        strips = {"true": True, "false": False}.get(
            metadata("normalizer.strip_accents"), lowercases
        )
        return WordPiece(ids, self.special, unknown, lowercases=lowercases, strips_accents=strips)


def _metadata(model: lib.llama_model_p, key: str) -> str:
    """A short setting of the tokenizer, or "" if the file has none."""
    text = ctypes.create_string_buffer(16)
    lib.llama_model_meta_val_str(model, f"tokenizer.ggml.{key}".encode(), text, len(text))
    return text.value.decode(errors="replace")
