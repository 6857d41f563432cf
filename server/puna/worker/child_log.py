"""What a child process prints, as records in the server's log."""

import logging

from puna.tracing import Trace

log = logging.getLogger(__name__)

_OPENING = "Traceback (most recent call last):"
_LINKS = ("During handling of the above exception", "The above exception was the direct cause")
_MOST_LINES = 200


class ChildLog:
    """Each line is a record, but a traceback is one error."""

    def __init__(self) -> None:
        self._traceback: list[str] = []

    def write(self, label: str, line: str, trace: Trace | None) -> None:
        if line == _OPENING or self._traceback:
            self._traceback.append(line)
            # Its frames are indented, and the exception that follows them is not.
            if not (line == _OPENING or line[0].isspace()) or len(self._traceback) > _MOST_LINES:
                lines, self._traceback = self._traceback, []
                log.error("%s: %s", label, line, extra={"trace": trace, "traceback": lines})
        elif not line.startswith(_LINKS):
            log.info("%s: %s", label, line.strip(), extra={"trace": trace})
