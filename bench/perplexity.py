"""Puna's perplexity and time beside llama-perplexity's, on the same GGUF and text."""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

from bench.clients import MODEL_NAME
from bench.contestants import PUNA_ITSELF, find_program
from bench.models import find_model
from bench.servers import Running, serving
from puna.util.machine import usable_cores

_FINAL = re.compile(r"Final estimate: PPL = ([\d.]+) \+/- ([\d.]+)")
_TOLERANCE = 0.005


def timed(*command: object, **settings: str) -> tuple[float, subprocess.CompletedProcess[str]]:
    started = time.perf_counter()
    result = subprocess.run(
        list(map(str, command)), env=os.environ | settings, capture_output=True, text=True
    )
    if result.returncode:
        sys.exit(f"{command[0]} failed:\n{result.stderr[-2000:]}")
    return time.perf_counter() - started, result


def run_puna(server: Running, *flags: object) -> tuple[float, float, float]:
    """From a model that is not loaded, as the peer's is not. Gives seconds, figure and error."""
    puna, host = (sys.executable, "-m", "puna"), f"127.0.0.1:{server.port}"
    seconds, result = timed(*puna, "perplexity", MODEL_NAME, "--json", *flags, OLLAMA_HOST=host)
    timed(*puna, "stop", MODEL_NAME, OLLAMA_HOST=host)
    server.settle(has_loaded=True)
    figures = json.loads(result.stdout)
    return seconds, figures["perplexity"], figures["error"]


def run_peer(program: str, model: Path, *flags: object) -> tuple[float, float, float]:
    seconds, result = timed(program, "-m", model, "-t", usable_cores(), *flags)
    if not (final := _FINAL.search(result.stdout + result.stderr)):
        sys.exit(f"{program} gave no estimate:\n{result.stderr[-2000:]}")
    return seconds, float(final[1]), float(final[2])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.perplexity", description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--ctx", type=int, default=512)
    parser.add_argument("--chunks", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if not (program := find_program("BENCH_LLAMA_PERPLEXITY", "llama-perplexity")):
        sys.exit(1)
    flags = ("-f", arguments.text, "-c", arguments.ctx, "--chunks", arguments.chunks)
    model = find_model()
    with serving(PUNA_ITSELF, model) as server:
        server.settle()
        rounds = [
            (run_puna(server, *flags), run_peer(program, model, *flags))
            for _ in range(arguments.rounds)
        ]
    for name, runs in zip(("puna", "llama-perplexity"), zip(*rounds, strict=True), strict=True):
        times = ", ".join(f"{seconds:.2f}" for seconds, _, _ in runs)
        print(f"{name:<18}{runs[0][1]:.4f} ± {runs[0][2]:.4f} in {times} s")
    difference = max(abs(own[1] / peer[1] - 1) for own, peer in rounds)
    ratio = statistics.median(peer[0] / own[0] for own, peer in rounds)
    print(f"The figures differ by {difference:.3%}. The peer's time over Puna's is {ratio:.2f}.")
    sys.exit(difference > _TOLERANCE)


if __name__ == "__main__":
    main()
