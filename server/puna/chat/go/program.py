"""Compile statements to steps, and run them.

A step does one thing and returns the step that follows. Loops, jumps and calls between templates
therefore use none of Python's stack, and a template may recurse once per message of a long chat.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

from puna.chat.go import faults
from puna.chat.go.expressions import Slots, compile_pipeline, new_slots, target_slots
from puna.chat.go.faults import GoError, excerpt
from puna.chat.go.nodes import (
    DOT_SLOT,
    MAIN,
    ROOT_SLOT,
    Body,
    Branch,
    Definition,
    Include,
    Jump,
    Pipeline,
    Statement,
    TextNode,
)
from puna.chat.go.text import mend
from puna.chat.go.values import Value, enumerate_value, is_integer
from puna.chat.go.verbs import show
from puna.chat.limits import RunawayError

Step: TypeAlias = Callable[["Execution"], "Step | None"]


class Routine(NamedTuple):
    entry: Step
    slot_count: int


Program = Mapping[str, Routine]


def compile_program(definitions: Mapping[str, Definition]) -> Program:
    return {
        name: Routine(_body(definition.body, Execution.leave, {}), definition.slot_count)
        for name, definition in definitions.items()
    }


class Execution:
    """The making of one prompt. Its passes share the output and the limits."""

    def __init__(self, steps: int) -> None:
        self.program: Program = {}
        self.slots: Slots = []
        self.loops: list[Iterator[tuple[Value, Value]]] = []
        self._callers: list[tuple[Slots, Step | None]] = []
        self._output: list[str] = []
        self._room = faults.MAX_TEXT_LENGTH
        self._fuel = iter(range(steps))

    def execute(self, program: Program, dot: Value) -> None:
        self.program = program
        step = self.enter(program[MAIN], dot, None)
        for _ in self._fuel:
            following = step(self)
            if following is None:
                return
            step = following
        raise RunawayError

    def text(self) -> str:
        return mend("".join(self._output))

    def write(self, text: str) -> None:
        self._room -= len(text)
        if self._room < 0:
            raise GoError(faults.TOO_MUCH_TEXT)
        self._output.append(text)

    def enter(self, routine: Routine, dot: Value, then: Step | None) -> Step:
        # Every caller's frame stays alive, so a routine with many variables may go less deep.
        depth = len(self._callers)
        if depth > faults.MAX_CALL_DEPTH or depth * routine.slot_count > faults.MAX_FRAME_SLOTS:
            raise GoError("templates call each other too deeply")
        self._callers.append((self.slots, then))
        self.slots = new_slots(routine.slot_count)
        self.slots[ROOT_SLOT] = self.slots[DOT_SLOT] = dot
        return routine.entry

    def leave(self) -> Step | None:
        self.slots, then = self._callers.pop()
        return then


def _body(body: Body, then: Step, jumps: Mapping[str, Step]) -> Step:
    for statement in reversed(body):
        then = _statement(statement, then, jumps)
    return then


def _statement(statement: Statement, then: Step, jumps: Mapping[str, Step]) -> Step:
    match statement:
        case TextNode(text):
            return _text(text, then)
        case Pipeline():
            return _action(statement, then)
        case Branch(keyword="range"):
            return _range(statement, then, jumps)
        case Branch():
            return _choice(statement, then, jumps)
        case Jump(keyword):
            return jumps[keyword]
        case Include():
            return _include(statement, then)


def _text(text: str, then: Step) -> Step:
    def write(run: Execution) -> Step:
        run.write(text)
        return then

    return write


def _action(pipeline: Pipeline, then: Step) -> Step:
    evaluate = compile_pipeline(pipeline)

    def assign(run: Execution) -> Step:
        evaluate(run.slots)
        return then

    def write(run: Execution) -> Step:
        value = evaluate(run.slots)
        run.write(value if type(value) is str else show(value))
        return then

    return assign if pipeline.targets else write


def _choice(branch: Branch, then: Step, jumps: Mapping[str, Step]) -> Step:
    evaluate = compile_pipeline(branch.pipeline)
    body, otherwise = _body(branch.body, then, jumps), _body(branch.otherwise, then, jumps)

    def choose(run: Execution) -> Step:
        return body if evaluate(run.slots) else otherwise

    def choose_and_move_dot(run: Execution) -> Step:
        run.slots[branch.dot_slot] = value = evaluate(run.slots)
        return body if value else otherwise

    return choose if branch.keyword == "if" else choose_and_move_dot


def _range(branch: Branch, then: Step, jumps: Mapping[str, Step]) -> Step:
    evaluate = compile_pipeline(branch.pipeline)
    targets = target_slots(branch.pipeline)
    key_slots, element_slots = targets[:-1], [*targets[-1:], branch.dot_slot]

    def start(run: Execution) -> Step:
        value = evaluate(run.slots)
        try:
            if key_slots and is_integer(value):
                raise GoError("a range over a number takes one variable, not two")
            run.loops.append(enumerate_value(value))
        except GoError as error:
            error.locate(branch.pipeline.offset)
            raise
        return advance(run, when_done=otherwise)

    def advance(run: Execution, when_done: Step = then) -> Step:
        item = next(run.loops[-1], None)
        if item is None:
            run.loops.pop()
            return when_done
        for slot in key_slots:
            run.slots[slot] = item[0]
        for slot in element_slots:
            run.slots[slot] = item[1]
        return body

    def stop(run: Execution) -> Step:
        run.loops.pop()
        return then

    body = _body(branch.body, advance, {"break": stop, "continue": advance})
    # In Go, a break in the else part leaves this range, and a continue goes to the one around it.
    otherwise = _body(branch.otherwise, then, {**jumps, "break": then})
    return start


def _include(include: Include, then: Step) -> Step:
    evaluate = compile_pipeline(include.pipeline)

    def call(run: Execution) -> Step:
        try:
            if include.name not in run.program:
                raise GoError(f"template {excerpt(include.name)} is not defined")
            return run.enter(run.program[include.name], evaluate(run.slots), then)
        except GoError as error:
            error.locate(include.offset)
            raise

    return call
