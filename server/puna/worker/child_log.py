"""What a child process prints, as records in the server's log."""

import logging

from puna.tracing import Trace

# The manual tells users to filter on this name.
relayed_log = logging.getLogger("puna.worker.child_log")

_TRACEBACK_OPENING = "Traceback (most recent call last):"
_TRACEBACK_LINKS = (
    "During handling of the above exception",
    "The above exception was the direct cause",
)
_MOST_TRACEBACK_LINES = 200


class ChildLog:
    """Each line is a record, but a traceback is one error."""

    def __init__(self) -> None:
        self._traceback: list[str] = []

    def write(self, label: str, line: str, trace: Trace | None) -> None:
        if line == _TRACEBACK_OPENING or self._traceback:
            self._traceback.append(line)
            # Its frames are indented, and the exception that follows them is not.
            if (
                not (line == _TRACEBACK_OPENING or line[0].isspace())
                or len(self._traceback) > _MOST_TRACEBACK_LINES
            ):
                lines, self._traceback = self._traceback, []
                relayed_log.error("%s: %s", label, line, extra={"trace": trace, "traceback": lines})
        elif not line.startswith(_TRACEBACK_LINKS):
            relayed_log.info("%s: %s", label, line.strip(), extra={"trace": trace})
