"""A compiled Go template, which runs in one of Ollama's three modes.

A request with a suffix gets one pass with .Prompt and .Suffix. A template that reads .Messages gets
one pass over the whole chat. A legacy template, which knows only .System, .Prompt and .Response,
gets one pass for each turn.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby

from puna.chat.go import data
from puna.chat.go import syntax_tree as ast
from puna.chat.go.parser import parse
from puna.chat.go.program import Execution, Program, compile_program
from puna.chat.go.text import without_surrogates
from puna.chat.go.values import GoError, Map, Value
from puna.chat.render_limits import RenderLimits
from puna.errors import TemplateError
from puna.messages.conversation import Conversation, Message

_Pass = tuple[Program, dict[str, Value]]


class GoTemplate:
    """Raises TemplateError, with a line and a column, if `source` is not a valid template."""

    capabilities: frozenset[str]  # This is a subset of "tools", "insert" and "thinking".
    names: frozenset[str]  # These are the fields and variables that it reads, in lower case.

    def __init__(self, source: str) -> None:
        self._source = without_surrogates(source)
        with self._reporting("invalid template"):
            definitions = parse(self._source)
            names = {n for d in definitions.values() for n in ast.mentioned_names(d.body)}
            if not names & {"messages", "response"}:
                definitions[ast.MAIN] = _with_response_appended(definitions[ast.MAIN])
                names.add("response")
            self._whole = self._up_to_response = compile_program(definitions)
            if "messages" not in names:
                main = definitions[ast.MAIN]
                cut = replace(main, body=_ResponseCutter().body(main.body))
                self._up_to_response = {**self._whole, **compile_program({ast.MAIN: cut})}
            supported = {
                "tools": "tools" in names,
                "insert": "suffix" in names,
                "thinking": ast.has_thinking_tags(definitions[ast.MAIN].body),
            }
        self.names = frozenset(names)
        self.capabilities = frozenset(name for name in supported if supported[name])

    def __reduce__(self) -> tuple[type["GoTemplate"], tuple[str]]:
        # Closures do not pickle, so another process compiles the source again.
        return GoTemplate, (self._source,)

    def render(self, conversation: Conversation) -> str:
        """Return the prompt. Without tools, `.Tools` prints as null in chat and [] in generate."""
        thinking = _thinking_values(conversation.think)
        with self._reporting("the template failed"):
            run = Execution(RenderLimits.of(conversation).steps)
            for program, values in self._passes(conversation):
                entries = data.map_entries({"Response": "", **thinking, **values})
                run.execute(program, Map(data.OBJECT, entries))
            return run.text()

    def _passes(self, conversation: Conversation) -> Iterator[_Pass]:
        messages = conversation.messages
        if conversation.suffix:
            prompt = next((m.content for m in reversed(messages) if m.role == "user"), "")
            yield self._whole, {"Prompt": prompt, "Suffix": conversation.suffix}
        elif "messages" in self.names:
            no_tools = None if conversation.is_chat else ()
            values = {
                "System": "\n\n".join(m.content for m in messages if m.role == "system"),
                "Messages": data.messages_value(_join_neighbours(messages)),
                "Tools": data.tools_value(conversation.tools or no_tools),
            }
            yield self._whole, values
        else:
            turns = _split_into_turns(_join_neighbours(messages))
            for turn in turns:
                values = {"System": turn.system, "Prompt": turn.prompt, "Response": turn.response}
                yield self._up_to_response if turn is turns[-1] else self._whole, values

    @contextmanager
    def _reporting(self, heading: str) -> Iterator[None]:
        try:
            yield
        except GoError as error:
            message = without_surrogates(error.describe(self._source))
            raise TemplateError(f"{heading}: {message}") from None
        except RecursionError:
            raise TemplateError(f"{heading}: its input is nested too deeply") from None
        except MemoryError:
            raise TemplateError(f"{heading}: it needs too much memory") from None


def _thinking_values(think: bool | str | None) -> dict[str, Value]:
    level = "medium" if think is True else think or ""
    return {"Think": bool(think), "ThinkLevel": level, "IsThinkSet": think is not None}


def _join_neighbours(messages: Iterable[Message]) -> Iterator[Message]:
    """Merge consecutive messages of one role, except tool results, which each have a name."""
    for role, neighbours in groupby(messages, key=lambda message: message.role):
        group = list(neighbours)
        if role == "tool" or len(group) == 1:
            yield from group
        else:
            yield replace(
                group[0],
                content="\n\n".join(message.content for message in group),
                thinking="\n\n".join(message.thinking for message in group if message.thinking),
                tool_calls=tuple(call for message in group for call in message.tool_calls),
            )


@dataclass(slots=True)
class _LegacyTurn:
    system: str = ""
    prompt: str = ""
    response: str = ""


def _split_into_turns(messages: Iterable[Message]) -> list[_LegacyTurn]:
    """Group messages into turns. There is always a last turn, which the model is to finish."""
    turns = [_LegacyTurn()]
    for message in messages:
        if message.role == "system":
            if turns[-1].prompt or turns[-1].response:
                turns.append(_LegacyTurn())
            turns[-1].system = message.content
        elif message.role == "user":
            if turns[-1].response:
                turns.append(_LegacyTurn())
            turns[-1].prompt = message.content
        elif message.role == "assistant":
            turns[-1].response = message.content
    return turns


def _with_response_appended(definition: ast.Definition) -> ast.Definition:
    response = ast.Command((ast.Reference(".", ast.DOT_SLOT, ("Response",), 0),), 0)
    return replace(definition, body=(*definition.body, ast.Pipeline((response,), (), 0)))


@dataclass(slots=True)
class _ResponseCutter:
    """Drops all that follows the first `.Response`, unless that is in a branch's condition."""

    _is_past_response: bool = False

    def body(self, body: ast.Body) -> ast.Body:
        kept: list[ast.Statement] = []
        for statement in body:
            if self._is_past_response:
                break
            if isinstance(statement, ast.Branch):
                parts = self.body(statement.body), self.body(statement.otherwise)
                kept.append(replace(statement, body=parts[0], otherwise=parts[1]))
            elif not isinstance(statement, ast.Pipeline):
                kept.append(statement)
            elif pipeline := self._pipeline(statement):
                kept.append(pipeline)
        return tuple(kept)

    def _pipeline(self, pipeline: ast.Pipeline) -> ast.Pipeline | None:
        """A pipeline that would lose a whole command is dropped altogether."""
        commands = []
        for command in pipeline.commands:
            operands = tuple(filter(None, map(self._operand, command.operands)))
            if not operands:
                return None
            commands.append(replace(command, operands=operands))
        return replace(pipeline, commands=tuple(commands))

    def _operand(self, operand: ast.Operand) -> ast.Operand | None:
        if self._is_past_response:
            return None
        if isinstance(operand, ast.Pipeline):
            return self._pipeline(operand)
        if isinstance(operand, ast.Reference) and operand.name == ".":
            self._is_past_response = "Response" in operand.fields
        return operand
