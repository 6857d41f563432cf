"""A worker's grammars. Nothing is imported or built until a request has one."""

import threading
from typing import TYPE_CHECKING

from puna.engine.grammar.matcher import GrammarMatcher
from puna.llama.vocabulary import Vocabulary
from puna.types import Grammar

if TYPE_CHECKING:
    from puna.engine.grammar.compiler import GrammarCompiler


class Grammars:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._compiler: GrammarCompiler | None = None
        self._starting = threading.Lock()

    def compile(self, grammar: Grammar) -> None:
        """So that `matcher` will be quick."""
        self.matcher(grammar)

    def matcher(self, grammar: Grammar) -> GrammarMatcher:
        from puna.engine.grammar.compiler import GrammarCompiler

        with self._starting:
            self._compiler = self._compiler or GrammarCompiler(self._vocabulary)
        return self._compiler.matcher(grammar)
