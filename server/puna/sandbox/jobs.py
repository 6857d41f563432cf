"""What the sandbox does with a template, and the processor time that each job may take."""

import signal
from collections.abc import Callable
from functools import partial
from typing import NoReturn, TypeVar

from puna.chat import rendering
from puna.chat.render_limits import LEAST_SECONDS, OverrunError, RenderLimits
from puna.chat.rendering import ConversationEdit, Markers, Rendered
from puna.chat.templates import Template
from puna.messages.conversation import Conversation

Result = TypeVar("Result")

TOO_SLOW = "the template was cut off, as it ran for too long; it may loop for ever"
_GRACE = 1.2
_MOST_COMPILING_SECONDS = 10


def compile_template(template: Template) -> None:
    """This has a limit of its own, so that a long template gets no more time to loop in."""
    seconds = min(LEAST_SECONDS + len(template.source) / 10_000, _MOST_COMPILING_SECONDS)
    _within(seconds, partial(rendering.compiled, template))


def sample(template: Template, study: Callable[[Template], Result]) -> Result:
    compile_template(template)
    return _within(LEAST_SECONDS, partial(study, template))


def render(
    template: Template, conversation: Conversation, markers: Markers, adapt: ConversationEdit | None
) -> Rendered:
    compile_template(template)
    work = rendering.prepare(template, conversation, markers, adapt)
    return _within(RenderLimits.of(conversation).seconds, work)


class _OutOfTime(BaseException):
    """Not an Exception, so that no second try at rendering takes it for a refusal."""


def _interrupt(*_: object) -> NoReturn:
    raise _OutOfTime


def _within(seconds: float, work: Callable[[], Result]) -> Result:
    # An interruption keeps the process and what it has compiled, but cannot reach into C. There,
    # SIGPROF ends the process.
    signal.signal(signal.SIGVTALRM, _interrupt)
    signal.setitimer(signal.ITIMER_PROF, seconds * _GRACE)
    try:
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
            return work()
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    except _OutOfTime:
        raise OverrunError(TOO_SLOW) from None
    except MemoryError:
        raise OverrunError("the template was cut off, as it used too much memory") from None
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
