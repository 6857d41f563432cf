"""The process in which templates run. They come with downloaded models, so none is trusted.

Jinja's sandbox keeps a template from reaching anything, but not from taking for ever or taking all
memory, even within one filter. The kernel's limits hold wherever it is.
"""

import contextlib
import resource
import signal
from collections.abc import Callable
from functools import partial

import puna.chat.inspection  # noqa: F401  # so that no request's time goes to imports
from puna.errors import TemplateError
from puna.worker.channel import Cancel, Parent

MEMORY_LIMIT_BYTES = 512 * 2**20


def _limited(work: Callable[[], object], cpu_seconds: float) -> object:
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # SIGPROF ends the process
    try:
        return work()
    except MemoryError:
        raise TemplateError("the template was cut off, as it used too much memory") from None
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def main() -> None:
    with contextlib.suppress(ValueError, OSError):  # macOS refuses; the time limit remains
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    parent = Parent()
    for request_id, request in parent.requests():
        if not isinstance(request, Cancel):
            parent.answer(request_id, partial(_limited, *request))


if __name__ == "__main__":
    main()
