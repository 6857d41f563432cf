"""Parses a template into a syntax tree, and rejects the same templates as Ollama."""

from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from puna.chat.go import lexer
from puna.chat.go import syntax_tree as ast
from puna.chat.go.functions import FUNCTION_NAMES
from puna.chat.go.lexer import Lexeme, tokenize
from puna.chat.go.values import MAX_NESTING, GoError, excerpt

_NAMED_CONSTANTS = {"true": True, "false": False, "nil": None}
_KEYWORDS = {
    "block",
    "break",
    "continue",
    "define",
    "else",
    "end",
    "if",
    "range",
    "template",
    "with",
}


def parse(source: str) -> dict[str, ast.Definition]:
    """Return the main template and those that it defines, by name."""
    return _Parser(source).parse()


@dataclass
class _Scope:
    """The variables in scope within one definition.

    Go's parser accepts a name in places where it has no value when the template runs: in its own
    declaration, on the left of `=`, and in the else part of the branch that declared it.
    Such a name is in `known`, but not in `slots`.
    """

    known: ChainMap[str, None] = field(default_factory=lambda: ChainMap({"$": None}))
    slots: ChainMap[str, int] = field(default_factory=lambda: ChainMap({"$": ast.ROOT_SLOT}))
    slot_count: int = ast.DOT_SLOT + 1
    dot_slot: int = ast.DOT_SLOT
    in_range: bool = False

    def new_slot(self) -> int:
        self.slot_count += 1
        return self.slot_count - 1

    def declare(self, token: Lexeme) -> ast.Reference:
        self.slots[token.text] = self.new_slot()
        return self.find(token)

    def find(self, token: Lexeme) -> ast.Reference:
        if token.text not in self.known:
            raise GoError(f"undefined variable {excerpt(token.text)}", token.offset)
        return ast.Reference(token.text, self.slots.get(token.text), (), token.offset)


class _Parser:
    def __init__(self, source: str) -> None:
        self._tokens = list(tokenize(source))
        self._position = 0
        self._depth = 0
        self._scope = _Scope()
        self._definitions: dict[str, ast.Definition] = {}

    def parse(self) -> dict[str, ast.Definition]:
        body = self._body()
        if (token := self._take()).kind != "eof":
            raise GoError(f"this {{{{ {token.text} }}}} belongs to nothing", token.offset)
        self._add(ast.MAIN, ast.Definition(body, self._scope.slot_count), 0)
        return self._definitions

    def _body(self) -> ast.Body:
        """Read statements until the next token is `else`, `end` or the end of the source."""
        statements: list[ast.Statement] = []
        while self._peek().kind != "eof":
            token = self._take()
            if token.kind == "text":
                statements.append(ast.Text(token.text))
            elif self._peek().text in ("else", "end"):
                break
            elif self._peek().text == "define" and self._depth == 0:
                keyword, name = self._take(), self._template_name()
                self._expect("}}")
                self._definition(keyword, name)
            else:
                statements.append(self._action())
        return tuple(statements)

    def _action(self) -> ast.Statement:
        match self._peek().text:
            case "if" | "with" | "range":
                return self._branch(self._take())
            case "template" | "block":
                return self._include(self._take())
            case "break" | "continue":
                keyword = self._take()
                self._expect("}}")
                if not self._scope.in_range:
                    raise GoError(f"{{{{ {keyword.text} }}}} is outside any range", keyword.offset)
                return ast.Jump(keyword.text)
        return self._pipeline("}}")

    def _branch(self, keyword: Lexeme) -> ast.Branch:
        scope = self._scope
        outer_dot, in_range = scope.dot_slot, scope.in_range
        scope.known, scope.slots = scope.known.new_child(), scope.slots.new_child()
        with self._nested(keyword):
            pipeline = self._pipeline("}}", max_targets=2 if keyword.text == "range" else 1)
            dot_slot = outer_dot if keyword.text == "if" else scope.new_slot()
            scope.dot_slot, scope.in_range = dot_slot, in_range or keyword.text == "range"
            scope.slots = scope.slots.new_child()
            body = self._body()
            scope.dot_slot, scope.in_range, scope.slots = outer_dot, in_range, scope.slots.parents
            otherwise = self._otherwise(keyword)
        scope.known, scope.slots = scope.known.parents, scope.slots.parents
        return ast.Branch(keyword.text, pipeline, body, otherwise, dot_slot)

    def _otherwise(self, keyword: Lexeme) -> ast.Body:
        body: ast.Body = ()
        if self._peek().text == "else":
            self._take()
            if self._peek().text == keyword.text != "range":
                return (self._branch(self._take()),)
            self._expect("}}")
            body = self._body()
        self._end(keyword)
        return body

    def _end(self, keyword: Lexeme) -> None:
        token = self._take()
        if token.kind == "eof":
            raise GoError(f"this {{{{ {keyword.text} }}}} has no {{{{ end }}}}", keyword.offset)
        if token.text != "end":
            raise _unexpected(token)
        self._expect("}}")

    def _include(self, keyword: Lexeme) -> ast.Include:
        name = self._template_name()
        if self._peek().kind == "}}":
            raise GoError(f"{keyword.text} needs a value after its name, such as .", keyword.offset)
        pipeline = self._pipeline("}}")
        if keyword.text == "block":
            self._definition(keyword, name)
        return ast.Include(name, pipeline, keyword.offset)

    def _template_name(self) -> str:
        return lexer.string_value(self._expect("string"))

    def _definition(self, keyword: Lexeme, name: str) -> None:
        outer_scope, self._scope = self._scope, _Scope()
        with self._nested(keyword):
            body = self._body()
        self._end(keyword)
        self._add(name, ast.Definition(body, self._scope.slot_count), keyword.offset)
        self._scope = outer_scope

    def _add(self, name: str, definition: ast.Definition, offset: int) -> None:
        if name not in self._definitions or _is_blank(self._definitions[name]):
            self._definitions[name] = definition
        elif not _is_blank(definition):
            raise GoError(f"template {excerpt(name)} is defined twice", offset)

    def _pipeline(self, closer: str, *, max_targets: int = 1) -> ast.Pipeline:
        offset = self._peek().offset
        variables, operator = self._targets(max_targets)
        self._scope.known.update((variable.text, None) for variable in variables)
        commands: list[ast.Command] = []
        while self._peek().kind != closer:
            command = self._command()
            if commands and _takes_no_input(command.operands[0]):
                raise GoError("only a function can follow |", command.offset)
            commands.append(command)
            if self._peek().kind == "|":
                self._take()
        self._take()
        if not commands:
            raise GoError("a value is missing here", offset)
        bind = self._scope.declare if operator == ":=" else self._scope.find
        return ast.Pipeline(tuple(commands), tuple(map(bind, variables)), offset)

    def _targets(self, limit: int) -> tuple[list[Lexeme], str]:
        """Read `$x :=`, `$x =` or `$i, $x :=`, if the pipeline opens with one."""
        start = self._position
        if self._peek().kind == "variable":
            variables = [self._take()]
            while self._peek().kind == ",":
                comma = self._take()
                if len(variables) == limit:
                    raise GoError("too many variables", comma.offset)
                variables.append(self._expect("variable"))
            if self._peek().kind in (":=", "="):
                return variables, self._take().kind
        self._position = start
        return [], ""

    def _command(self) -> ast.Command:
        offset = self._peek().offset
        operands = []
        while True:
            operands.append(self._operand())
            if self._adjacent().kind not in ("space", "|", ")", "}}"):
                raise _unexpected(self._adjacent())
            if self._peek().kind in ("|", ")", "}}"):
                return ast.Command(tuple(operands), offset)

    def _operand(self) -> ast.Operand:
        token = self._take()
        term = self._term(token)
        fields = []
        while self._adjacent().kind == "field" and self._adjacent().text != ".":
            fields.append(self._take().text[1:])
        if not fields:
            return term
        if _takes_no_input(term):
            raise GoError(f"unexpected . after {excerpt(token.text)}", token.offset)
        if isinstance(term, ast.Reference):
            return replace(term, fields=(*term.fields, *fields))
        return ast.Chain(term, tuple(fields), token.offset)

    def _term(self, token: Lexeme) -> ast.Operand:
        match token.kind:
            case "field":
                fields = (token.text[1:],) if token.text != "." else ()
                return ast.Reference(".", self._scope.dot_slot, fields, token.offset)
            case "variable":
                return self._scope.find(token)
            case "string":
                return ast.Constant(lexer.string_value(token))
            case "character":
                return ast.Constant(lexer.character_value(token))
            case "number":
                return ast.Constant(lexer.number_value(token))
            case "word" if token.text in _NAMED_CONSTANTS:
                return ast.Constant(_NAMED_CONSTANTS[token.text])
            case "word" if token.text in FUNCTION_NAMES:
                return ast.Function(token.text, token.offset)
            case "word" if token.text not in _KEYWORDS:
                raise GoError(f"function {excerpt(token.text)} is not defined", token.offset)
            case "(":
                with self._nested(token):
                    return self._pipeline(")")
        raise _unexpected(token)

    @contextmanager
    def _nested(self, token: Lexeme) -> Iterator[None]:
        if self._depth == MAX_NESTING:
            raise GoError(f"the template nests more than {MAX_NESTING} levels deep", token.offset)
        self._depth += 1
        yield
        self._depth -= 1

    def _adjacent(self) -> Lexeme:
        return self._tokens[self._position]

    def _peek(self) -> Lexeme:
        while self._adjacent().kind == "space":
            self._position += 1
        return self._adjacent()

    def _take(self) -> Lexeme:
        token = self._peek()
        if token.kind != "eof":
            self._position += 1
        return token

    def _expect(self, kind: str) -> Lexeme:
        token = self._take()
        if token.kind != kind:
            wanted = kind if kind == "}}" else f"a {kind}"
            raise GoError(f"expected {wanted}, not {excerpt(token.text)}", token.offset)
        return token


def _unexpected(token: Lexeme) -> GoError:
    hints = {"=": '; compare with eq, as in eq .Role "user"', "}}": "; a ( is not closed"}
    return GoError(f"unexpected {excerpt(token.text)}{hints.get(token.kind, '')}", token.offset)


def _takes_no_input(operand: ast.Operand) -> bool:
    is_dot = isinstance(operand, ast.Reference) and operand.name == "." and not operand.fields
    return is_dot or isinstance(operand, ast.Constant)


def _is_blank(definition: ast.Definition) -> bool:
    return all(isinstance(node, ast.Text) and node.text.isspace() for node in definition.body)
