"""Compiles pipelines to closures and statements to steps, and runs them.

A step does one thing and returns the step that follows. Loops, jumps and calls between templates
therefore use none of Python's stack, and a template may recurse once per message of a long chat.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from operator import itemgetter
from typing import NamedTuple, TypeAlias

from puna.chat.go import values
from puna.chat.go.fmt import show
from puna.chat.go.functions import BUILTINS, SHORT_CIRCUITS
from puna.chat.go.syntax_tree import (
    DOT_SLOT,
    MAIN,
    ROOT_SLOT,
    Body,
    Branch,
    Chain,
    Command,
    Constant,
    Definition,
    FunctionNode,
    Include,
    Jump,
    Operand,
    Pipeline,
    ReferenceNode,
    Statement,
    TextNode,
)
from puna.chat.go.text import mend
from puna.chat.go.values import (
    MAX_TEXT_LENGTH,
    TOO_MUCH_TEXT,
    GoError,
    Value,
    enumerate_value,
    excerpt,
    is_integer,
    select,
)
from puna.chat.render_limits import RunawayError

Slots = list[Value]
Expression = Callable[[Slots], Value]

# The last slot of every frame carries a value from one command of a pipeline to the next.
_PIPED_SLOT = -1

Step: TypeAlias = Callable[["Execution"], "Step | None"]


# Compile pipelines to closures over a frame's slots. A misuse compiles to a closure that fails,
# because Go reports it only if that branch runs.
def new_slots(count: int) -> Slots:
    return [None] * (count + 1)


def compile_pipeline(pipeline: Pipeline) -> Expression:
    first, *later = (
        _command(command, is_piped=index > 0) for index, command in enumerate(pipeline.commands)
    )
    if not later and not pipeline.targets:
        return first
    for target in pipeline.targets:
        if target.slot is None:
            return _unbound(target)
    targets = target_slots(pipeline)

    def evaluate(slots: Slots) -> Value:
        # A pipeline in parentheses must not disturb the one that it is an argument of.
        outer_input = slots[_PIPED_SLOT]
        value = first(slots)
        for stage in later:
            slots[_PIPED_SLOT] = value
            value = stage(slots)
        slots[_PIPED_SLOT] = outer_input
        for target in targets:
            slots[target] = value
        return value

    return evaluate


def target_slots(pipeline: Pipeline) -> list[int]:
    return [target.slot for target in pipeline.targets if target.slot is not None]


def _command(command: Command, *, is_piped: bool) -> Expression:
    head, *rest = command.operands
    if isinstance(head, FunctionNode):
        arguments = [_operand(operand) for operand in rest]
        return _call(head, [*arguments, itemgetter(_PIPED_SLOT)] if is_piped else arguments)
    if rest or is_piped:
        return _failure("this is not a function, so it takes no arguments", command.offset)
    if isinstance(head, Constant) and head.value is None:
        return _failure("nil is not a command", command.offset)
    return _operand(head)


def _operand(operand: Operand) -> Expression:
    match operand:
        case Constant(value):
            return lambda _: value
        case ReferenceNode(_, slot, fields, offset):
            if slot is None:
                return _unbound(operand)
            return _fields(itemgetter(slot), fields, offset) if fields else itemgetter(slot)
        case Chain(base, fields, offset):
            return _fields(_operand(base), fields, offset)
        case FunctionNode():
            return _call(operand, [])
        case Pipeline():
            return compile_pipeline(operand)


def _fields(base: Expression, names: tuple[str, ...], offset: int) -> Expression:
    def evaluate(slots: Slots) -> Value:
        value = base(slots)
        if value is None:
            return None
        try:
            for name in names:
                value = select(value, name)
        except GoError as error:
            error.locate(offset)
            raise
        return value

    return evaluate


def _call(function: FunctionNode, arguments: list[Expression]) -> Expression:
    name, count = function.name, len(arguments)
    if name in SHORT_CIRCUITS:
        if not arguments:
            return _failure(f"{name} needs an argument", function.offset)
        return _short_circuit(arguments, stop_at=SHORT_CIRCUITS[name])
    call, fewest, most = BUILTINS[name]
    if count < fewest or (most is not None and count > most):
        amount = "few" if count < fewest else "many"
        return _failure(f"too {amount} arguments for {name}: {count}", function.offset)

    def evaluate(slots: Slots) -> Value:
        try:
            value = call(*[argument(slots) for argument in arguments])
            if type(value) is str and len(value) > MAX_TEXT_LENGTH:
                raise GoError(TOO_MUCH_TEXT)
        except GoError as error:
            error.locate(function.offset)
            raise
        return value

    return evaluate


def _short_circuit(arguments: list[Expression], *, stop_at: bool) -> Expression:
    def evaluate(slots: Slots) -> Value:
        for argument in arguments:
            value = argument(slots)
            if bool(value) is stop_at:
                break
        return value

    return evaluate


def _unbound(variable: ReferenceNode) -> Expression:
    return _failure(f"variable {variable.name} was not declared with :=", variable.offset)


def _failure(message: str, offset: int) -> Expression:
    def fail(_: Slots) -> Value:
        raise GoError(message, offset)

    return fail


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
        self._room = values.MAX_TEXT_LENGTH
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
            raise GoError(values.TOO_MUCH_TEXT)
        self._output.append(text)

    def enter(self, routine: Routine, dot: Value, then: Step | None) -> Step:
        # Every caller's frame stays alive, so a routine with many variables may go less deep.
        depth = len(self._callers)
        if depth > values.MAX_CALL_DEPTH or depth * routine.slot_count > values.MAX_FRAME_SLOTS:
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
