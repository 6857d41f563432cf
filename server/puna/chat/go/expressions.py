"""Compile pipelines to closures over a frame's slots.

A misuse compiles to a closure that fails, because Go reports it only if that branch runs.
"""

from collections.abc import Callable
from operator import itemgetter

from puna.chat.go.faults import MAX_TEXT_LENGTH, TOO_MUCH_TEXT, GoError
from puna.chat.go.functions import BUILTINS, SHORT_CIRCUITS
from puna.chat.go.nodes import (
    Chain,
    Command,
    Constant,
    FunctionNode,
    Operand,
    Pipeline,
    ReferenceNode,
)
from puna.chat.go.values import Value, select

Slots = list[Value]
Expression = Callable[[Slots], Value]

# The last slot of every frame carries a value from one command of a pipeline to the next.
_PIPED_SLOT = -1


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
