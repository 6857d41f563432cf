"""The jobs that the sandbox runs on a template or a schema, and the time that each may take."""

import signal
from collections.abc import Callable
from functools import partial
from typing import NoReturn, TypeVar

from puna.chat import rendering
from puna.chat.output import schema_check
from puna.chat.render_limits import MIN_SECONDS, OverrunError, RenderLimits
from puna.chat.rendering import ConversationEdit, Rendered, SpecialTexts
from puna.chat.templates import Template
from puna.messages.conversation import Conversation

Result = TypeVar("Result")

TOO_SLOW = "the template was cut off, as it ran for too long; it may loop for ever"
_KILL_FACTOR = 1.2  # The process is killed once it has used this multiple of a job's limit.
_MAX_COMPILE_SECONDS = 10


def compile_template(template: Template) -> None:
    """Compiling has a limit of its own, so that a long template gets no more time to loop in."""
    seconds = min(MIN_SECONDS + len(template.source) / 10_000, _MAX_COMPILE_SECONDS)
    _with_time_limit(seconds, partial(rendering.compiled, template))


def sample(template: Template, learn: Callable[[Template], Result]) -> Result:
    compile_template(template)
    return _with_time_limit(MIN_SECONDS, partial(learn, template))


def render(
    template: Template,
    conversation: Conversation,
    markers: SpecialTexts,
    adapt: ConversationEdit | None,
) -> Rendered:
    compile_template(template)
    work = rendering.prepare(template, conversation, markers, adapt)
    return _with_time_limit(RenderLimits.of(conversation).seconds, work)


def find_fault(schema_text: str, value_text: str) -> str | None:
    """Return what the value breaks of its schema, or None if that cannot be known."""
    seconds = MIN_SECONDS + (len(schema_text) + len(value_text)) / 20_000
    try:
        return _with_time_limit(seconds, partial(schema_check.find_fault, schema_text, value_text))
    except schema_check.UncheckedError:
        return None


class _OutOfTime(BaseException):
    """This is not an Exception, so that no retry mistakes it for the template's refusal."""


def _interrupt(*_: object) -> NoReturn:
    raise _OutOfTime


def _with_time_limit(seconds: float, work: Callable[[], Result]) -> Result:
    # SIGVTALRM interrupts Python code, which keeps the process and its compiled templates. It
    # cannot interrupt C code, so SIGPROF kills the process a little later.
    signal.signal(signal.SIGVTALRM, _interrupt)
    signal.setitimer(signal.ITIMER_PROF, seconds * _KILL_FACTOR)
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
