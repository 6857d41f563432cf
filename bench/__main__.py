"""Runs the workloads on Puna and on each peer that can be found, taking turns."""

import argparse
import sys
import time
from dataclasses import replace
from pathlib import Path

from bench.contestants import PEER_SETTINGS, find_contestants
from bench.files import cache_folder
from bench.floor import measure_bandwidth
from bench.report import format_report
from bench.results import Results
from bench.rounds import Round
from bench.stages import STAGES, Stage


def parse_arguments(words: list[str]) -> argparse.Namespace:
    models = list(dict.fromkeys(stage.model for stage in STAGES))
    names = list(dict.fromkeys(each.name for stage in STAGES for each in stage.workloads))
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="workloads to run")
    parser.add_argument("--peers", nargs="*", choices=list(PEER_SETTINGS), help="all by default")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--long-rounds", type=int, default=1, help="for the longest workloads")
    parser.add_argument("--results", type=Path, help="a JSON file to write, or to add rounds to")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the ratios in")
    arguments = parser.parse_args(words)
    if not choose_stages(arguments, has_long=True):
        parser.error("none of those models has any of those workloads")
    return arguments


def choose_stages(arguments: argparse.Namespace, *, has_long: bool) -> list[Stage]:
    chosen = []
    for stage in STAGES:
        asked = (each for each in stage.workloads if each.name in arguments.only)
        workloads = tuple(each for each in asked if has_long or not each.is_long)
        if workloads and stage.model in arguments.models:
            found = find_contestants(stage.line_up, arguments.peers)
            line_up = tuple(each for each in found if each.only in (None, *arguments.only))
            chosen.append(replace(stage, line_up=line_up, workloads=workloads))
    return chosen


def main(words: list[str]) -> None:
    arguments = parse_arguments(words)
    path = arguments.results or cache_folder("results") / time.strftime("%Y%m%d-%H%M%S.json")
    try:
        results = Results.read(path) if path.exists() else Results()
        results.write(path)
    except (OSError, ValueError) as error:
        sys.exit(f"{path} cannot hold the results: {error}")
    print(f"The results go to {path}", flush=True)
    try:
        for index in range(arguments.rounds):
            results.rounds += 1
            for stage in choose_stages(arguments, has_long=index < arguments.long_rounds):
                if any(workload.name == "single" for workload in stage.workloads):
                    results.bandwidths.append(measure_bandwidth())
                Round(stage, results, path).run()
    finally:
        stages = choose_stages(arguments, has_long=True)
        print(f"\n{format_report(results, stages)}")
    if arguments.chart:
        from bench.chart import draw_chart  # matplotlib is slow to import.

        draw_chart(results, stages, arguments.chart)
    sys.exit(bool(results.failures))


if __name__ == "__main__":
    main(sys.argv[1:])
