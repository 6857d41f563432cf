"""The server's log, as text or as JSON. All that the process would print goes through it."""

import json
import logging
import re
import sys
import threading
from datetime import UTC, datetime
from types import TracebackType

from puna.tracing import current_trace

log = logging.getLogger(__name__)

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


def start_log(*, is_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if is_json else _Text("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("puna").setLevel(logging.INFO)
    logging.captureWarnings(True)
    sys.excepthook = _log_uncaught
    threading.excepthook = lambda e: _log_uncaught(e.exc_type, e.exc_value, e.exc_traceback)
    sys.unraisablehook = lambda e: _log_uncaught(e.exc_type, e.exc_value, e.exc_traceback)


def _log_uncaught(
    kind: type[BaseException], error: BaseException | None, traceback: TracebackType | None
) -> None:
    log.error("nothing caught this %s", kind.__name__, exc_info=(kind, error or kind(), traceback))


def _request_id(record: logging.LogRecord) -> str:
    """A record's own `trace`, if it has one, overrides the current task's."""
    trace = getattr(record, "trace", current_trace())
    return trace.id if trace else ""


def _printable(text: str) -> str:
    return _CONTROLS.sub(lambda control: ascii(control[0])[1:-1], text)


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        """Escape control characters, so that a request cannot forge a line or steer a terminal."""
        line = _printable(super().formatMessage(record).rstrip())
        if request_id := _request_id(record):
            line += f" request_id={request_id}"
        return "\n".join([line, *map(_printable, getattr(record, "traceback", ()))])

    def format(self, record: logging.LogRecord) -> str:
        """An exception's text follows the message, and may quote a request too."""
        return "\n".join(map(_printable, super().format(record).split("\n")))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage().rstrip(),
            **getattr(record, "fields", {}),
        }
        if request_id := _request_id(record):
            line["request_id"] = request_id
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        elif relayed := getattr(record, "traceback", ()):  # A child's traceback comes as lines.
            line["traceback"] = "\n".join(relayed)
        return json.dumps(line)
