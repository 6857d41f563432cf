"""Runs the workloads on Puna and on each peer that can be found, taking turns."""

import argparse
import random
from contextlib import ExitStack
from pathlib import Path

from bench.chart import draw_chart
from bench.report import Results, format_report
from bench.servers import (
    PUNA,
    Contestant,
    Running,
    find_contestants,
    find_embedder,
    find_model,
    serving,
)
from bench.workloads import WORKLOADS, Workload


def run_round(
    number: int,
    contestants: list[Contestant],
    workloads: list[Workload],
    model: Path,
    results: Results,
) -> None:
    """All servers start afresh and stay up, so that their turns at a workload are seconds apart.

    A shared machine's speed drifts by more within a minute than the servers differ.
    The workloads are all for the one model.
    """
    embeds = workloads[0].embeds
    if embeds:
        contestants = [each.for_embedding() for each in contestants if not each.only]
    with ExitStack() as stack:
        servers = [stack.enter_context(serving(contestant, model)) for contestant in contestants]
        if embeds:
            for server in servers:
                server.embed(["One text loads the model."])
        elif len({server.ask("Count to ten.", 8).prompt_tokens for server in servers}) > 1:
            raise RuntimeError("the servers make different prompts of the same messages")
        for server in servers:
            server.settle()
        for workload in workloads:
            for turn in range(workload.turns):
                take_turns(
                    f"{number}.{turn + 1}" if turn else str(number), workload, servers, results
                )


def take_turns(label: str, workload: Workload, servers: list[Running], results: Results) -> None:
    print(f"round {label}, {workload.name}, ms:", end="")
    for server in servers:
        if server.contestant.only in (None, workload.name):
            name = server.contestant.name
            seconds = workload.run(server, random.Random(f"{workload.name} {label}"))
            server.settle()
            results.record(workload.name, name, seconds, server.resident_bytes())
            print(f"  {name} {seconds * 1000:.1f}", end="", flush=True)
    print()


def main() -> None:
    names = [workload.name for workload in WORKLOADS]
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--long-rounds", type=int, help="fewer, for the four longest workloads")
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="workloads to run")
    parser.add_argument("--peers", nargs="*", help="peers to run, by name; all by default")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the ratios in")
    arguments = parser.parse_args()
    workloads = [workload for workload in WORKLOADS if workload.name in arguments.only]
    contestants = [
        contestant
        for contestant in find_contestants()
        if contestant.only in (None, *arguments.only)
        and (arguments.peers is None or contestant.name in (PUNA, *arguments.peers))
    ]
    kinds = sorted({workload.embeds for workload in workloads})
    models = {embeds: find_embedder() if embeds else find_model() for embeds in kinds}
    results = Results()
    for number in range(1, arguments.rounds + 1):
        first = number % len(contestants)  # so that none always goes first
        has_long = number <= (arguments.long_rounds or number)
        due = [workload for workload in workloads if has_long or not workload.is_long]
        for embeds, model in models.items():
            if own := [workload for workload in due if workload.embeds == embeds]:
                run_round(number, contestants[first:] + contestants[:first], own, model, results)
    print(f"\n{format_report(results, workloads)}")
    if arguments.chart:
        draw_chart(results, workloads, arguments.chart)


if __name__ == "__main__":
    main()
