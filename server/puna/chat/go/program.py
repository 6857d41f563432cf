"""Compiles pipelines to closures and statements to steps, and runs them.

A step does one thing and returns the step that follows. Loops, jumps and calls between templates
therefore use none of Python's stack, and a template may recurse once per message of a long chat.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from operator import itemgetter
from typing import NamedTuple, TypeAlias

from puna.chat.go import syntax_tree as ast
from puna.chat.go import values
from puna.chat.go.fmt import show
from puna.chat.go.functions import BUILTINS, SHORT_CIRCUITS
from puna.chat.go.text import repair_utf8
from puna.chat.go.values import MAX_TEXT_LENGTH, TOO_MUCH_TEXT, GoError, Value, excerpt, select
from puna.chat.render_limits import RunawayError

Frame = list[Value]  # It holds the variables of one running template, each at its slot.
Expression = Callable[[Frame], Value]
Step: TypeAlias = Callable[["Execution"], "Step | None"]

# The last slot of every frame carries a value from one command of a pipeline to the next.
_PIPED_SLOT = -1


class Routine(NamedTuple):
    entry: Step
    slot_count: int


Program = Mapping[str, Routine]


def compile_program(definitions: Mapping[str, ast.Definition]) -> Program:
    return {
        name: Routine(_body(definition.body, Execution.leave, {}), definition.slot_count)
        for name, definition in definitions.items()
    }


class Execution:
    """The state of rendering one prompt. All its passes share the output and the limits."""

    def __init__(self, steps: int) -> None:
        self.program: Program = {}
        self.frame: Frame = []
        self.loops: list[Iterator[tuple[Value, Value]]] = []
        self._callers: list[tuple[Frame, Step | None]] = []
        self._output: list[str] = []
        self._characters_left = MAX_TEXT_LENGTH
        self._steps_left = iter(range(steps))

    def execute(self, program: Program, dot: Value) -> None:
        self.program = program
        step = self.enter(program[ast.MAIN], dot, None)
        for _ in self._steps_left:
            following = step(self)
            if following is None:
                return
            step = following
        raise RunawayError

    def text(self) -> str:
        return repair_utf8("".join(self._output))

    def write(self, text: str) -> None:
        self._characters_left -= len(text)
        if self._characters_left < 0:
            raise GoError(TOO_MUCH_TEXT)
        self._output.append(text)

    def enter(self, routine: Routine, dot: Value, then: Step | None) -> Step:
        # Every caller's frame stays alive, so routines with many variables get a lower limit.
        depth = len(self._callers)
        if depth > values.MAX_CALL_DEPTH or depth * routine.slot_count > values.MAX_FRAME_SLOTS:
            raise GoError("templates call each other too deeply")
        self._callers.append((self.frame, then))
        self.frame = [None] * (routine.slot_count + 1)  # The extra slot is _PIPED_SLOT.
        self.frame[ast.ROOT_SLOT] = self.frame[ast.DOT_SLOT] = dot
        return routine.entry

    def leave(self) -> Step | None:
        self.frame, then = self._callers.pop()
        return then


def _body(body: ast.Body, then: Step, jumps: Mapping[str, Step]) -> Step:
    for statement in reversed(body):
        then = _statement(statement, then, jumps)
    return then


def _statement(statement: ast.Statement, then: Step, jumps: Mapping[str, Step]) -> Step:
    match statement:
        case ast.Text(text):
            return _text(text, then)
        case ast.Pipeline():
            return _action(statement, then)
        case ast.Branch(keyword="range"):
            return _range(statement, then, jumps)
        case ast.Branch():
            return _conditional(statement, then, jumps)
        case ast.Jump(keyword):
            return jumps[keyword]
        case ast.Include():
            return _include(statement, then)


def _text(text: str, then: Step) -> Step:
    def write(run: Execution) -> Step:
        run.write(text)
        return then

    return write


def _action(pipeline: ast.Pipeline, then: Step) -> Step:
    evaluate = _pipeline(pipeline)

    def assign(run: Execution) -> Step:
        evaluate(run.frame)
        return then

    def write(run: Execution) -> Step:
        value = evaluate(run.frame)
        run.write(value if type(value) is str else show(value))
        return then

    return assign if pipeline.targets else write


def _conditional(branch: ast.Branch, then: Step, jumps: Mapping[str, Step]) -> Step:
    evaluate = _pipeline(branch.pipeline)
    body, otherwise = _body(branch.body, then, jumps), _body(branch.otherwise, then, jumps)

    def choose(run: Execution) -> Step:
        return body if evaluate(run.frame) else otherwise

    def choose_and_move_dot(run: Execution) -> Step:
        run.frame[branch.dot_slot] = value = evaluate(run.frame)
        return body if value else otherwise

    return choose if branch.keyword == "if" else choose_and_move_dot


def _range(branch: ast.Branch, then: Step, jumps: Mapping[str, Step]) -> Step:
    evaluate = _pipeline(branch.pipeline)
    targets = _target_slots(branch.pipeline)
    key_slots, element_slots = targets[:-1], [*targets[-1:], branch.dot_slot]

    def start(run: Execution) -> Step:
        value = evaluate(run.frame)
        try:
            if key_slots and values.is_integer(value):
                raise GoError("a range over a number takes one variable, not two")
            run.loops.append(values.enumerate_value(value))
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
            run.frame[slot] = item[0]
        for slot in element_slots:
            run.frame[slot] = item[1]
        return body

    def stop(run: Execution) -> Step:
        run.loops.pop()
        return then

    body = _body(branch.body, advance, {"break": stop, "continue": advance})
    # In Go, a break in the else part leaves this range, and a continue goes to the one around it.
    otherwise = _body(branch.otherwise, then, {**jumps, "break": then})
    return start


def _include(include: ast.Include, then: Step) -> Step:
    evaluate = _pipeline(include.pipeline)

    def call(run: Execution) -> Step:
        try:
            if include.name not in run.program:
                raise GoError(f"template {excerpt(include.name)} is not defined")
            return run.enter(run.program[include.name], evaluate(run.frame), then)
        except GoError as error:
            error.locate(include.offset)
            raise

    return call


def _pipeline(pipeline: ast.Pipeline) -> Expression:
    first = _command(pipeline.commands[0], is_piped=False)
    later = [_command(command, is_piped=True) for command in pipeline.commands[1:]]
    if not later and not pipeline.targets:
        return first
    for target in pipeline.targets:
        if target.slot is None:
            return _unbound(target)
    targets = _target_slots(pipeline)

    def evaluate(frame: Frame) -> Value:
        # A pipeline in parentheses must not disturb the one that it is an argument of.
        outer_input = frame[_PIPED_SLOT]
        value = first(frame)
        for stage in later:
            frame[_PIPED_SLOT] = value
            value = stage(frame)
        frame[_PIPED_SLOT] = outer_input
        for target in targets:
            frame[target] = value
        return value

    return evaluate


def _target_slots(pipeline: ast.Pipeline) -> list[int]:
    return [target.slot for target in pipeline.targets if target.slot is not None]


def _command(command: ast.Command, *, is_piped: bool) -> Expression:
    head, *rest = command.operands
    if isinstance(head, ast.Function):
        arguments = [_operand(operand) for operand in rest]
        return _call(head, [*arguments, itemgetter(_PIPED_SLOT)] if is_piped else arguments)
    if rest or is_piped:
        return _failure("this is not a function, so it takes no arguments", command.offset)
    if isinstance(head, ast.Constant) and head.value is None:
        return _failure("nil is not a command", command.offset)
    return _operand(head)


def _operand(operand: ast.Operand) -> Expression:
    match operand:
        case ast.Constant(value):
            return lambda _: value
        case ast.Reference(_, slot, fields, offset):
            if slot is None:
                return _unbound(operand)
            return _fields(itemgetter(slot), fields, offset) if fields else itemgetter(slot)
        case ast.Chain(base, fields, offset):
            return _fields(_operand(base), fields, offset)
        case ast.Function():
            return _call(operand, [])
        case ast.Pipeline():
            return _pipeline(operand)


def _fields(base: Expression, names: tuple[str, ...], offset: int) -> Expression:
    def evaluate(frame: Frame) -> Value:
        value = base(frame)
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


def _call(function: ast.Function, arguments: list[Expression]) -> Expression:
    name, count = function.name, len(arguments)
    if name in SHORT_CIRCUITS:
        if not arguments:
            return _failure(f"{name} needs an argument", function.offset)
        return _short_circuit(arguments, stop_at=SHORT_CIRCUITS[name])
    call, min_count, max_count = BUILTINS[name]
    if count < min_count or (max_count is not None and count > max_count):
        amount = "few" if count < min_count else "many"
        return _failure(f"too {amount} arguments for {name}: {count}", function.offset)

    def evaluate(frame: Frame) -> Value:
        try:
            value = call(*[argument(frame) for argument in arguments])
            if type(value) is str and len(value) > MAX_TEXT_LENGTH:
                raise GoError(TOO_MUCH_TEXT)
        except GoError as error:
            error.locate(function.offset)
            raise
        return value

    return evaluate


def _short_circuit(arguments: list[Expression], *, stop_at: bool) -> Expression:
    def evaluate(frame: Frame) -> Value:
        for argument in arguments:
            value = argument(frame)
            if bool(value) is stop_at:
                break
        return value

    return evaluate


def _unbound(variable: ast.Reference) -> Expression:
    return _failure(f"variable {variable.name} was not declared with :=", variable.offset)


def _failure(message: str, offset: int) -> Expression:
    """Compile a misuse to a closure that fails, as Go reports it only if that branch runs."""

    def fail(_: Frame) -> Value:
        raise GoError(message, offset)

    return fail
