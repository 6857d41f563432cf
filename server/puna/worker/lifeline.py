"""Has the kernel end a child with the front, however the front ends.

A child exits by itself when its socket closes, but one that is stopped or hung cannot notice.
"""

import fcntl
import os
import signal
from typing import Any

_SET_SIGNAL: int | None = getattr(fcntl, "F_SETSIG", None)  # Linux has it


class Lifeline:
    """A pipe that nobody writes to. Its only event is that the front's end closes.

    Unlike PR_SET_PDEATHSIG, it holds before the child has run any code, and is tied to no thread.
    """

    def __init__(self) -> None:
        self.childs_end, self._own_end = os.pipe()

    @property
    def spawn_options(self) -> dict[str, Any]:
        """Either keeps Ctrl-C for the front, which ends its children in order."""
        if _SET_SIGNAL:
            return {"start_new_session": True}
        # A stopped process is hung up on when its group loses its last parent in the session.
        return {"preexec_fn": os.setpgrp}

    def attach(self, pid: int) -> None:
        if _SET_SIGNAL:
            fcntl.fcntl(self.childs_end, fcntl.F_SETOWN, pid)
            fcntl.fcntl(self.childs_end, _SET_SIGNAL, signal.SIGKILL)
            fcntl.fcntl(self.childs_end, fcntl.F_SETFL, os.O_ASYNC)

    def close(self) -> None:
        os.close(self.childs_end)
        os.close(self._own_end)
