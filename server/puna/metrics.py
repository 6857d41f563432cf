"""What the server counts for Prometheus. A reply is counted when it ends, never token by token."""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)

from puna.messages.generate import CacheSource, Finish, TokenCounts
from puna.tracing import note, tally

MAX_MODELS = 100  # Without a limit, a server that creates models all day would leak series.

# These are histogram buckets in seconds, for waits and for the gaps between tokens.
_WAITS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, 600)
_GAPS = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5)
_SOURCES: dict[CacheSource, str] = {"a slot": "slot", "RAM": "ram", "disk": "disk"}
_ENDINGS = ("stop", "length", "memory", "cancelled", "error")

disable_created_metrics()  # type: ignore[no-untyped-call]
REGISTRY = CollectorRegistry()
ProcessCollector(namespace="puna", registry=REGISTRY)

_models: OrderedDict[str, None] = OrderedDict()  # The least recently counted comes first.
# Each metric that has a model label is listed with the values of its second label, if any.
_by_model: list[tuple[Counter | Histogram, Sequence[str]]] = []


def _counter(name: str, meaning: str, label: str = "", values: Sequence[str] = ()) -> Counter:
    labels = ["model", label] if label else ["model"]
    _by_model.append((counter := Counter(name, meaning, labels, registry=REGISTRY), values))
    return counter


def _histogram(name: str, meaning: str, buckets: Sequence[float]) -> Histogram:
    histogram = Histogram(name, meaning, ["model"], buckets=buckets, registry=REGISTRY)
    _by_model.append((histogram, ()))
    return histogram


_first_token = _histogram(
    "puna_time_to_first_token_seconds", "From a request to its first token, with any load.", _WAITS
)
_per_token = _histogram(
    "puna_time_per_token_seconds", "Each reply's mean time between tokens.", _GAPS
)
_queue_wait = _histogram("puna_queue_wait_seconds", "How long a request waited for a slot.", _WAITS)
_loads = _histogram("puna_load_seconds", "How long a model took to load.", _WAITS)
_replies = _counter("puna_replies_total", "Replies, by how they ended.", "reason", _ENDINGS)
_prefilled = _counter("puna_tokens_read_total", "Prompt tokens that were computed.")
_cached = _counter(
    "puna_tokens_cached_total", "Prompt tokens that were reused.", "source", [*_SOURCES.values()]
)
_generated = _counter("puna_tokens_generated_total", "Tokens of replies.")
_drafted = _counter("puna_draft_tokens_total", "Tokens that were guessed ahead.")
_accepted = _counter("puna_draft_tokens_accepted_total", "Guessed tokens that were right.")
_restarts = _counter("puna_worker_restarts_total", "Workers lost, which the next request replaces.")

_requests = Counter(
    "puna_http_requests_total", "HTTP requests.", ["route", "status"], registry=REGISTRY
)


def count_request(route: str, status: int) -> None:
    """`route` must be a route's pattern, because clients' paths would make endless series."""
    _requests.labels(route, str(status)).inc()


def count_load(model: str, seconds: float) -> None:
    _loads.labels(_tracked(model)).observe(seconds)


def count_exit(model: str, *, was_planned: bool) -> None:
    if not was_planned:
        _restarts.labels(_tracked(model)).inc()


def count_token_use(model: str, counts: TokenCounts) -> None:
    model = _tracked(model)
    _prefilled.labels(model).inc(counts.prefilled)
    _cached.labels(model, _SOURCES[counts.cached_from]).inc(counts.cached)
    _generated.labels(model).inc(counts.generated)
    _drafted.labels(model).inc(counts.drafted)
    _accepted.labels(model).inc(counts.accepted)


def count_embedded(model: str, tokens: int) -> None:
    note(model=model)
    tally(prompt_tokens=tokens)
    count_token_use(model, TokenCounts(prefilled=tokens))


@contextmanager
def metered(model: str, prompt_count: int, started_ns: int) -> Iterator[Callable[[Finish], None]]:
    """Count a reply from its submission. Call the yielded function with the reply's `Finish`."""
    preparing_ns = time.perf_counter_ns() - started_ns
    ending = "cancelled"

    def finished(finish: Finish) -> None:
        nonlocal ending
        ending = finish.reason
        _count_finish(_tracked(model), preparing_ns, finish)

    note(model=model)
    tally(prompt_tokens=prompt_count)
    try:
        yield finished
    except Exception:
        ending = "error"
        raise
    finally:
        note(reason=ending)
        _replies.labels(_tracked(model), ending).inc()


def _count_finish(model: str, preparing_ns: int, finish: Finish) -> None:
    counts = finish.counts
    # This uses the engine's clock, as the front sees no first token of an unstreamed reply.
    first_token_ns = preparing_ns + finish.queue_ns + finish.prefill_ns
    _first_token.labels(model).observe(first_token_ns / 1e9)
    _queue_wait.labels(model).observe(finish.queue_ns / 1e9)
    if counts.generated > 1:
        _per_token.labels(model).observe(finish.decode_ns / (counts.generated - 1) / 1e9)
    count_token_use(model, counts)
    tally(cached_tokens=counts.cached, generated_tokens=counts.generated)
    if counts.drafted:
        tally(draft_tokens=counts.drafted, draft_accepted_tokens=counts.accepted)


def _tracked(model: str) -> str:
    """A new model's series all start at 0, as Prometheus sees no increase in a first sample."""
    if model in _models:
        _models.move_to_end(model)
        return model
    if len(_models) == MAX_MODELS:
        stalest, _ = _models.popitem(last=False)
        for metric, _ in _by_model:
            metric.remove_by_labels({"model": stalest})
    _models[model] = None
    for metric, values in _by_model:
        for labels in [[model, value] for value in values] or [[model]]:
            metric.labels(*labels)
    return model
