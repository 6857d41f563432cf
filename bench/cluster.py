"""What Ray adds to a first token and to each token: scripts/loopback-only python -m bench.cluster

The same chat, with its prompt cached, goes by turns to a plain server and to one with --ray.
The model has one thread, as on a real cluster it would not share its cores with the front.
"""

import argparse
import statistics
from collections.abc import Callable
from dataclasses import replace

from bench.clients import MODEL_NAME, Chat, Timing, send
from bench.contestants import PUNA, PUNA_ITSELF, Contestant
from bench.models import find_model
from bench.ray_cluster import ADDRESS, ray_cluster
from bench.servers import Running, serving

_CHAT = Chat(("Write a long story about a llama.",), tokens=32)
_BRIEF, _BRIEF_REPEATS = replace(_CHAT, tokens=1), 5  # which tell a request's cost from a token's


class Series:
    def __init__(self, server: Running) -> None:
        self._server = server
        self._timings: list[Timing] = []
        self._front_seconds = self._brief_seconds = 0.0  # of CPU
        body = {"model": MODEL_NAME, "from": MODEL_NAME, "parameters": {"num_thread": 1}}
        send(server.port, "/api/create", {**body, "stream": False})
        for _ in range(2):  # loads the model, and caches the prompt
            server.chat(_CHAT)

    def add(self) -> None:
        before = self._server.own_cpu_seconds()
        self._timings.append(self._server.chat(_CHAT))
        between = self._server.own_cpu_seconds()
        for _ in range(_BRIEF_REPEATS):
            self._server.chat(_BRIEF)
        self._front_seconds += between - before
        self._brief_seconds += (self._server.own_cpu_seconds() - between) / _BRIEF_REPEATS

    def row(self, name: str) -> str:
        later_tokens = sum(timing.tokens - 1 for timing in self._timings)
        request = 1000 * self._brief_seconds / len(self._timings)
        token = 1000 * (self._front_seconds - self._brief_seconds) / later_tokens
        first = self._spread(lambda timing: timing.first_token)
        each = self._spread(lambda timing: timing.per_token)
        return f"| {name} | {first} | {each} | {request:.1f} | {token:.2f} |"

    def _spread(self, seconds: Callable[[Timing], float]) -> str:
        low, median, high = statistics.quantiles(1000 * seconds(each) for each in self._timings)
        return f"{median:.1f} ({low:.1f} to {high:.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds, model = parser.parse_args().rounds, find_model()
    with serving(PUNA_ITSELF, model) as plain:
        alone = Series(plain)
        plain.settle(has_loaded=True)
        for _ in range(rounds):
            alone.add()
        with ray_cluster("a") as cluster:
            front = Contestant(PUNA, (*PUNA_ITSELF.command, "--ray", ADDRESS), cluster.environment)
            with serving(front, model) as clustered:
                on_ray, beside = Series(clustered), Series(plain)
                for _ in range(rounds):
                    beside.add()
                    on_ray.add()
    print("Milliseconds: the median, and the quartiles.\n")
    print("| | First token | Each token | Front's CPU for a request | For each token |")
    print("|---|---|---|---|---|")
    print(alone.row("One machine"))
    print(beside.row("One machine, beside an idle Ray"))
    print(on_ray.row("`--ray`"))


if __name__ == "__main__":
    main()
