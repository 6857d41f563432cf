"""Compiles a request's grammar to a matcher for one vocabulary. It is thread-safe."""

import json
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import any_to_lark

from puna.engine.grammar.json_schema import UnenforceableError
from puna.engine.grammar.matcher import GrammarMatcher
from puna.engine.grammar.schema_rewrite import tightened
from puna.errors import BadRequestError
from puna.limits import COMPILING_SECONDS, MAX_OPTIONAL_PROPERTIES, check_grammar_length
from puna.llama.spelling import spell
from puna.llama.vocabulary import Vocabulary
from puna.messages.generate import Grammar
from puna.util.marker_search import MarkerSearch

_CACHED_GRAMMARS = 64
# llguidance recurses along a chain of rules or references, and an overflow would end the process.
# This stack holds the longest chain that a grammar may have, and only touched pages take memory.
_STACK_BYTES = 2**29
# Each optional property takes four of the parser's items.
_MAX_ITEMS_IN_ROW = 10 * MAX_OPTIONAL_PROPERTIES
_SPECIAL = b"\xff"  # llguidance marks a token that is not text with this byte.
# Where whitespace is free nothing is ever forced, so keys would cost a step for each token.
_FIXED_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_BOUNDED_SPACING = {"whitespace_pattern": r"\x20|\n{1,2}[\x20\t]{0,20}"}
_KEYWORDS = {  # These errors of llguidance name no keyword, so they are known by their start.
    "regex parse error": "pattern: ",
    "Failed to generate regex for": "minimum or maximum: ",
}


class GrammarCompiler:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._markers = MarkerSearch(vocabulary.special.control)
        self._tokenizer = _tokenizer(vocabulary)
        # Futures are cached, so that a retry does not start a slow compilation again.
        self._compiling = lru_cache(_CACHED_GRAMMARS)(self._start_on_deep_stack)
        self._lock = threading.Lock()

    def matcher(self, grammar: Grammar) -> GrammarMatcher:
        """A new matcher at the grammar's start. Raises BadRequestError if it cannot be enforced."""
        with self._lock:
            compiling = self._compiling(grammar)
        try:
            original, banned = compiling.result(COMPILING_SECONDS)
        except TimeoutError:  # llguidance cannot be interrupted, but the request can end.
            raise BadRequestError(
                f"{grammar.field}: it is too complex: it was not compiled in {COMPILING_SECONDS} s"
            ) from None
        except BadRequestError as error:  # The cached error would collect every retry's frames.
            raise BadRequestError(str(error.with_traceback(None))) from None
        with self._lock:
            return GrammarMatcher(original.deep_copy(), self._vocabulary, grammar.field, banned)

    def _start_on_deep_stack(self, grammar: Grammar) -> Future[tuple[LLMatcher, list[int]]]:
        thread = ThreadPoolExecutor(1)
        usual = threading.stack_size(_STACK_BYTES)
        try:
            return thread.submit(self._compile, grammar)
        finally:
            threading.stack_size(usual)
            thread.shutdown(wait=False)

    def _compile(self, grammar: Grammar) -> tuple[LLMatcher, list[int]]:
        parts = list(_flattened("", grammar))
        text = "\0".join(part.source for _, part in parts)
        check_grammar_length(grammar.field, len(text))
        definitions = [_definition(part) | ({"name": name} if name else {}) for name, part in parts]
        matcher = LLMatcher(
            self._tokenizer,
            json.dumps({"grammars": definitions}),
            log_level=0,
            limits=LLParserLimits(verbose_errors=False, max_items_in_row=_MAX_ITEMS_IN_ROW),
        )
        matcher.compute_bitmask()  # Some errors show only at the first mask.
        if matcher.is_error():
            cause = _cause(
                matcher.get_error(), has_schema=any(p.syntax == "json" for _, p in parts)
            )
            raise BadRequestError(f"{grammar.field}: it cannot be enforced: {cause}")
        # Inside a string a control token would pass as text, but the model never meant it so.
        named = set(self._markers.split(text.replace("\\", ""))[1::2])
        control = self._vocabulary.special.control
        return matcher, [token for marker, token in control.items() if marker not in named]


def _cause(error: str, *, has_schema: bool) -> str:
    if error.startswith("NoExtension"):
        return "no text can match it"
    if has_schema and error.startswith("Resource "):
        return f"$ref: {error.split()[1][:200]} is outside the schema, and nothing is fetched"
    keyword = next((name for start, name in _KEYWORDS.items() if error.startswith(start)), "")
    return keyword * has_schema + " ".join(error.split())[:400]


def _flattened(name: str, grammar: Grammar) -> Iterator[tuple[str, Grammar]]:
    yield name, grammar
    for part in grammar.parts:
        yield from _flattened(*part)


def _definition(grammar: Grammar) -> dict[str, Any]:
    try:
        if grammar.syntax == "json":
            return {"json_schema": _json_schema(grammar.source)}
        if grammar.syntax == "regex":
            return dict(json.loads(LLMatcher.grammar_from_regex(grammar.source))["grammars"][0])
        return {"lark_grammar": any_to_lark(grammar.source.removeprefix("\ufeff"))}
    except UnenforceableError as error:
        raise BadRequestError(f"{grammar.field}: it cannot be enforced: {error}") from None
    except RecursionError:
        raise BadRequestError(f"{grammar.field}: it is nested too deeply") from None
    except Exception as error:  # The GBNF reader raises nothing narrower.
        raise BadRequestError(f"{grammar.field}: it is not valid: {str(error)[:400]}") from None


def _json_schema(source: str) -> dict[str, Any]:
    schema = json.loads(source)
    if not isinstance(schema, dict):
        schema = {"allOf": [schema]}
    spacing = _FIXED_SPACING if '"properties"' in source else _BOUNDED_SPACING
    return tightened(schema) | {"x-guidance": spacing | {"coerce_one_of": True}}


class _Pieces:
    """A vocabulary for llguidance. Its end token is made up, as `Constraints` decides on ends."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.tokens = [*map(vocabulary.piece, range(vocabulary.size)), _SPECIAL + b"<end>"]
        for token in vocabulary.special.ending:
            self.tokens[token] = _SPECIAL + self.tokens[token]
        self.eos_token_id, self.bos_token_id = vocabulary.size, None

    def __call__(self, text: bytes) -> list[int]:
        return spell(self._vocabulary, text.decode())


def _tokenizer(vocabulary: Vocabulary) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Pieces(vocabulary)))
