"""Which request the running code works for, so that a log line can name it."""

import asyncio
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass(eq=False, slots=True)
class Trace:
    id: str
    task: asyncio.Task[object]
    # These two go into the request's line in the access log.
    facts: dict[str, str] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)

    @property
    def is_open(self) -> bool:
        """Timers and tasks that a request started keep its context, and may outlive it by days."""
        return not self.task.done()


_current: ContextVar[Trace | None] = ContextVar("trace", default=None)


def begin_trace(request_id: str) -> Trace:
    """The trace covers this task, and the tasks and threads that inherit its context."""
    task = asyncio.current_task()
    assert task
    _current.set(trace := Trace(request_id, task))
    return trace


def current_trace() -> Trace | None:
    trace = _current.get()
    return trace if trace and trace.is_open else None


def note(**facts: str) -> None:
    """Add to the request's line in the log. Never pass this a user's text."""
    if trace := current_trace():
        trace.facts.update(facts)


def tally(**counts: int) -> None:
    """Add to the counts in the request's log line. They sum, as it may have several replies."""
    if trace := current_trace():
        for name, count in counts.items():
            trace.counts[name] = trace.counts.get(name, 0) + count
