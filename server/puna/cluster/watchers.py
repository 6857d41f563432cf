"""Who is told of each application's replicas.

Serve makes a copy of the router's module, with its globals, so these have to live in another.
"""

from collections.abc import Callable

WATCHERS: dict[str, Callable[[set[str]], object]] = {}


def announce(application: str, replicas: set[str]) -> None:
    if watcher := WATCHERS.get(application):
        watcher(replicas)
