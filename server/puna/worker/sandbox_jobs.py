"""What the sandbox does with a template, and the CPU time that each step may take.

A first request may wait for the samples of two templates and then for its own rendering, and all
three must be cut off within two seconds.
"""

import signal
from collections.abc import Callable
from functools import partial
from typing import NoReturn, TypeVar

from puna.chat import rendering
from puna.chat.rendering import Adapter, Markers, Rendered
from puna.chat.templates import Template
from puna.errors import TemplateError
from puna.types import Conversation

Result = TypeVar("Result")

TOO_SLOW = "the template was cut off, as it ran for too long; it may loop for ever"
_SAMPLING_SECONDS = 0.25  # real templates take milliseconds
_GRACE_SECONDS = 0.2


def compile_template(template: Template) -> None:
    """This has a limit of its own, so that a long template gets no more time to loop in."""
    _within(min(0.5 + len(template.source) / 40_000, 1.5), partial(rendering.compiled, template))


def sample(template: Template, study: Callable[[Template], Result]) -> Result:
    compile_template(template)
    return _within(_SAMPLING_SECONDS, partial(study, template))


def render(
    template: Template, conversation: Conversation, markers: Markers, adapt: Adapter | None
) -> Rendered:
    compile_template(template)
    count = len(conversation.messages)
    size = sum(len(message.content) for message in conversation.messages)
    # The first few hundred messages get more, as some real templates look back from each one.
    seconds = max(min(0.5 + count / 600, 1.3), count / 6000) + size / 5e6
    return _within(seconds, rendering.prepare(template, conversation, markers, adapt))


class _OutOfTime(BaseException):
    """Not an Exception, so that no second try at rendering takes it for a refusal."""


def _interrupt(*_: object) -> NoReturn:
    raise _OutOfTime


def _within(seconds: float, work: Callable[[], Result]) -> Result:
    # An interruption keeps the process and what it has compiled, but cannot reach into C. There,
    # SIGPROF ends the process.
    signal.signal(signal.SIGVTALRM, _interrupt)
    signal.setitimer(signal.ITIMER_PROF, seconds + _GRACE_SECONDS)
    try:
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
            return work()
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    except _OutOfTime:
        raise TemplateError(TOO_SLOW) from None
    except MemoryError:
        raise TemplateError("the template was cut off, as it used too much memory") from None
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
