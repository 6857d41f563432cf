"""Runs the workloads on Puna and on each peer that can be found, taking turns."""

import argparse
import random

from bench.report import Results, format_report
from bench.servers import PUNA, find_contestants, find_model, serving
from bench.workloads import WORKLOADS


def main() -> None:
    names = [workload.name for workload in WORKLOADS]
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="workloads to run")
    parser.add_argument("--peers", nargs="*", help="peers to run, by name; all by default")
    arguments = parser.parse_args()
    workloads = [workload for workload in WORKLOADS if workload.name in arguments.only]
    contestants = [
        contestant
        for contestant in find_contestants()
        if contestant.only in (None, *arguments.only)
        and (arguments.peers is None or contestant.name in (PUNA, *arguments.peers))
    ]
    model = find_model()
    results = Results()
    for round_number in range(arguments.rounds):
        first = round_number % len(contestants)  # so that none always follows the same one
        for contestant in contestants[first:] + contestants[:first]:
            with serving(contestant, model) as server:
                warm_up = server.chat("Count to ten.", 8)
                print(
                    f"round {round_number + 1}, {contestant.name} "
                    f"(reads the warm-up as {warm_up.prompt_tokens} tokens):",
                    end="",
                )
                for workload in workloads:
                    if contestant.only in (None, workload.name):
                        dice = random.Random(f"{workload.name} {round_number}")
                        seconds = workload.run(server, dice)
                        sizes = server.resident_bytes()
                        results.record(workload.name, contestant.name, seconds, sizes)
                        print(f" {workload.name} {seconds * 1000:.2f}", end="", flush=True)
                print()
    print(f"\n{format_report(results, workloads)}")


if __name__ == "__main__":
    main()
