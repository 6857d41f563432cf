"""What Ray adds to a first token and to each token: scripts/loopback-only python -m bench.cluster

The same chat, with its prompt cached, goes by turns to a plain server and to one with --ray.
"""

import argparse
import statistics
import sys
from collections.abc import Callable

from bench.clients import Chat, Timing
from bench.ray_cluster import ADDRESS, ray_cluster
from bench.servers import PUNA, Contestant, Running, find_model, serving

_SERVE = (sys.executable, "-m", "puna", "serve")
_CHAT = Chat(("Write a long story about a llama.",), tokens=32)


class Series:
    def __init__(self, server: Running) -> None:
        self._server = server
        self._timings: list[Timing] = []
        self._front_seconds = 0.0
        for _ in range(2):  # loads the model, and caches the prompt
            server.chat(_CHAT)

    def add(self) -> None:
        before = self._server.own_cpu_seconds()
        self._timings.append(self._server.chat(_CHAT))
        self._front_seconds += self._server.own_cpu_seconds() - before

    def row(self, name: str) -> str:
        tokens = sum(timing.tokens for timing in self._timings)
        first = self._spread(lambda timing: timing.first_token)
        each = self._spread(lambda timing: timing.per_token)
        return f"| {name} | {first} | {each} | {1000 * self._front_seconds / tokens:.2f} |"

    def _spread(self, seconds: Callable[[Timing], float]) -> str:
        low, median, high = statistics.quantiles(1000 * seconds(each) for each in self._timings)
        return f"{median:.1f} ({low:.1f} to {high:.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds, model = parser.parse_args().rounds, find_model()
    with serving(Contestant(PUNA, _SERVE), model) as plain:
        alone = Series(plain)
        plain.settle(has_loaded=True)
        for _ in range(rounds):
            alone.add()
        with ray_cluster("a") as cluster:
            front = Contestant(PUNA, (*_SERVE, "--ray", ADDRESS), cluster.environment)
            with serving(front, model) as clustered:
                on_ray, beside = Series(clustered), Series(plain)
                for _ in range(rounds):
                    beside.add()
                    on_ray.add()
    print("Milliseconds: the median, and the quartiles.\n")
    print("| | First token | Each token | Front's CPU, each token |\n|---|---|---|---|")
    print(alone.row("One machine"))
    print(beside.row("One machine, beside an idle Ray"))
    print(on_ray.row("`--ray`"))


if __name__ == "__main__":
    main()
