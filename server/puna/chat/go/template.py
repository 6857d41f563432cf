"""A compiled template, and the three modes in which Ollama runs one. One that knows only .System,
.Prompt and .Response is run once for each turn.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby

from puna.chat.go import data, syntax_tree
from puna.chat.go.parser import parse
from puna.chat.go.program import Execution, Program, compile_program
from puna.chat.go.syntax_tree import (
    DOT_SLOT,
    MAIN,
    Body,
    Branch,
    Command,
    Definition,
    Operand,
    Pipeline,
    ReferenceNode,
    Statement,
)
from puna.chat.go.text import without_surrogates
from puna.chat.go.values import GoError, Map, Value
from puna.chat.render_limits import RenderLimits
from puna.errors import TemplateError
from puna.messages.conversation import Conversation, Message

Pass = tuple[Program, dict[str, Value]]


@dataclass(slots=True)
class LegacyTurn:
    system: str = ""
    prompt: str = ""
    response: str = ""


def split_into_turns(messages: Iterable[Message]) -> list[LegacyTurn]:
    """There is always a last turn, the one that the model is to finish."""
    turns = [LegacyTurn()]
    for message in messages:
        if message.role == "system":
            if turns[-1].prompt or turns[-1].response:
                turns.append(LegacyTurn())
            turns[-1].system = message.content
        elif message.role == "user":
            if turns[-1].response:
                turns.append(LegacyTurn())
            turns[-1].prompt = message.content
        elif message.role == "assistant":
            turns[-1].response = message.content
    return turns


def with_response_appended(definition: Definition) -> Definition:
    response = Command((ReferenceNode(".", DOT_SLOT, ("Response",), 0),), 0)
    return replace(definition, body=(*definition.body, Pipeline((response,), (), 0)))


def cut_after_response(definition: Definition) -> Definition:
    """Drop all that follows the first `.Response`. One in a condition does not count."""
    return replace(definition, body=_Cutter().body(definition.body))


class _Cutter:
    def __init__(self) -> None:
        self._is_past_response = False

    def body(self, body: Body) -> Body:
        kept: list[Statement] = []
        for statement in body:
            if self._is_past_response:
                break
            if isinstance(statement, Branch):
                parts = self.body(statement.body), self.body(statement.otherwise)
                kept.append(replace(statement, body=parts[0], otherwise=parts[1]))
            elif not isinstance(statement, Pipeline):
                kept.append(statement)
            elif pipeline := self._pipeline(statement):
                kept.append(pipeline)
        return tuple(kept)

    def _pipeline(self, pipeline: Pipeline) -> Pipeline | None:
        """A pipeline that would lose a whole command is dropped altogether."""
        commands = []
        for command in pipeline.commands:
            operands = tuple(filter(None, map(self._operand, command.operands)))
            if not operands:
                return None
            commands.append(replace(command, operands=operands))
        return replace(pipeline, commands=tuple(commands))

    def _operand(self, operand: Operand) -> Operand | None:
        if self._is_past_response:
            return None
        if isinstance(operand, Pipeline):
            return self._pipeline(operand)
        if isinstance(operand, ReferenceNode) and operand.name == ".":
            self._is_past_response = "Response" in operand.fields
        return operand


class GoTemplate:
    """Raises TemplateError, with a line and a column, if `source` is not a valid template."""

    capabilities: frozenset[str]  # of "tools", "insert" and "thinking"
    names: frozenset[str]  # the fields and variables that it reads, in lower case

    def __init__(self, source: str) -> None:
        self._source = without_surrogates(source)
        with self._reporting("invalid template"):
            definitions = parse(self._source)
            names = {n for d in definitions.values() for n in syntax_tree.mentioned_names(d.body)}
            if not names & {"messages", "response"}:
                definitions[MAIN] = with_response_appended(definitions[MAIN])
                names.add("response")
            self._whole = self._up_to_response = compile_program(definitions)
            if "messages" not in names:
                cut = compile_program({MAIN: cut_after_response(definitions[MAIN])})
                self._up_to_response = {**self._whole, **cut}
            supported = {
                "tools": "tools" in names,
                "insert": "suffix" in names,
                "thinking": syntax_tree.has_thinking_tags(definitions[MAIN].body),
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
                entries = {"Response": "", **thinking, **values}
                run.execute(program, Map(data.OBJECT, _with_valid_text(entries)))
            return run.text()

    def _passes(self, conversation: Conversation) -> Iterator[Pass]:
        messages = conversation.messages
        if conversation.suffix:
            prompt = next((m.content for m in reversed(messages) if m.role == "user"), "")
            yield self._whole, {"Prompt": prompt, "Suffix": conversation.suffix}
        elif "messages" in self.names:
            values = {
                "System": "\n\n".join(m.content for m in messages if m.role == "system"),
                "Messages": data.messages_value(_join_neighbours(messages)),
                "Tools": data.tools_value(
                    conversation.tools or (None if conversation.is_chat else ())
                ),
            }
            yield self._whole, values
        else:
            turns = split_into_turns(_join_neighbours(messages))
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


def _with_valid_text(entries: dict[str, Value]) -> dict[str, Value]:
    return {k: without_surrogates(v) if isinstance(v, str) else v for k, v in entries.items()}


def _join_neighbours(messages: Iterable[Message]) -> Iterator[Message]:
    """Make one message of each run of one role. Tool results stay apart, as each has a name."""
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
