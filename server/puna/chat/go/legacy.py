"""Templates that know only .System, .Prompt and .Response, and so are run once per turn."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from puna.chat.go.nodes import (
    DOT_SLOT,
    Body,
    Branch,
    Command,
    Definition,
    Operand,
    Pipeline,
    ReferenceNode,
    Statement,
)
from puna.types import Message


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
