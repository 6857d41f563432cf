"""Rewrites a Jinja template's loops, to count their turns and to skip those that do nothing."""

from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from operator import itemgetter
from typing import Any, NoReturn

from jinja2 import nodes, pass_context
from jinja2.runtime import Context

from puna.chat.limits import RunawayError

# No template can spell this name of a filter and of a variable.
STEPS = "steps left"


def steps_left(count: int) -> Iterator[None]:
    def refuse() -> NoReturn:
        raise RunawayError

    return chain(repeat(None, count), iter(refuse, None))


@pass_context
def counted(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    return map(itemgetter(0), zip(items, context.parent[STEPS], strict=False))


def rewrite_loops(template: nodes.Template) -> nodes.Template:
    for loop in list(template.find_all(nodes.For)):
        _leave_when_idle(loop)
        loop.iter = nodes.Filter(loop.iter, STEPS, [], [], None, None, lineno=loop.lineno)
    return template


def _leave_when_idle(loop: nodes.For) -> None:
    """Add the `break` to a search that sets a flag instead, and so is quadratic in a chat's length.

    If a flag makes one turn of the loop do nothing, nothing can change it for the later turns.
    """
    match loop:
        case nodes.For(
            target=nodes.Name(name=counter),
            iter=nodes.Call(node=nodes.Name(name="range")),
            body=[nodes.If() as branch],
            else_=[],
            test=None,
            recursive=False,
        ):
            test = branch.test.node if isinstance(branch.test, nodes.Not) else branch.test
        case _:
            return
    match test:
        case nodes.Getattr(node=nodes.Name(name=name)) if name not in (counter, "loop"):
            if not branch.body:
                branch.body = [nodes.Break(lineno=loop.lineno)]
            elif not (branch.elif_ or branch.else_):
                branch.else_ = [nodes.Break(lineno=loop.lineno)]
