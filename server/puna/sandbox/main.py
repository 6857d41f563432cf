"""The process in which templates run. They come with downloaded models, so none is trusted.

Jinja's own sandbox limits what a template can access, but not its time or memory, which one filter
can exhaust. The kernel's limits on this process hold whatever code is running.
"""

import contextlib
import resource
from collections.abc import Callable
from functools import partial

import puna.chat.inspection
import puna.chat.message_rewrite
import puna.chat.output.learning
import puna.sandbox.jobs  # noqa: F401  # These load now, so that no request waits for them.
from puna.errors import BadRequestError
from puna.ipc.channel import Cancel, Parent

MEMORY_LIMIT_BYTES = 512 * 2**20


def _run(work: Callable[[], object]) -> object:
    try:
        return work()
    except MemoryError:  # `jobs` has already handled those from the template itself.
        raise BadRequestError("messages: too large to turn into a prompt") from None


def main() -> None:
    with contextlib.suppress(ValueError, OSError):  # macOS refuses, but still limits time.
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    parent = Parent()
    for request_id, request in parent.requests():
        if not isinstance(request, Cancel):
            parent.answer(request_id, partial(_run, request))


if __name__ == "__main__":
    main()
