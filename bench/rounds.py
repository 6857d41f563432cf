"""Runs one round of a stage, and prints and saves each result as it comes."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from http.client import HTTPException
from pathlib import Path

import psutil

from bench.clients import NUM_CTX, Chat
from bench.contestants import Contestant
from bench.files import read_ahead
from bench.floor import bytes_per_token
from bench.models import find_model
from bench.report import milliseconds
from bench.results import LOAD, Results
from bench.servers import Running, serving
from bench.stages import Stage
from bench.workloads import EMBED, Workload


class Round:
    """All servers start afresh and stay up, so that their turns at a workload are seconds apart.

    A shared machine's speed drifts by more within a minute than the servers differ.
    """

    def __init__(self, stage: Stage, results: Results, path: Path) -> None:
        self._stage, self._results, self._path = stage, results, path
        self._number = results.rounds
        self._prompt_tokens: dict[str, int] = {}

    def run(self) -> None:
        stage = self._stage
        model = find_model(stage.model)
        draft = find_model("draft") if any(each.has_draft for each in stage.line_up) else None
        self._results.bytes_per_token[stage.model] = bytes_per_token(model)
        first = self._number % len(stage.line_up)  # so that none always goes first
        with ExitStack() as stack:
            servers = []
            for contestant in stage.line_up[first:] + stage.line_up[:first]:
                with self._attempt(LOAD, str(self._number), contestant), ExitStack() as loading:
                    read_ahead(model)
                    server = loading.enter_context(serving(contestant, model, draft))
                    self._load(server)
                    servers.append(server)
                    stack.push(loading.pop_all())
            if len(set(self._prompt_tokens.values())) > 1:
                self._fail(f"{stage.model}: the prompts differ in length: {self._prompt_tokens}")
            for workload in stage.workloads:
                for turn in range(workload.turns):
                    label = f"{self._number}.{turn + 1}" if turn else str(self._number)
                    self._take_turns(workload, label, servers)

    def _load(self, server: Running) -> None:
        stage, name = self._stage, server.contestant.name
        server.settle()
        if EMBED in stage.workloads:
            seconds = server.embed(["One text loads the model."])
        else:
            num_ctx = NUM_CTX if stage.model == "small" else None
            timing = server.chat(Chat(("Count to ten.",), 4, num_ctx=num_ctx))
            seconds, self._prompt_tokens[name] = timing.first_token, timing.prompt_tokens
        server.settle()
        if stage.shows_footprint:
            self._record(LOAD, str(self._number), server, server.loading_seconds + seconds)

    def _take_turns(self, workload: Workload, label: str, servers: list[Running]) -> None:
        for server in servers:
            if server.contestant.only in (None, workload.name):
                with self._attempt(workload.name, label, server.contestant):
                    seconds = workload.run(server, random.Random(f"{workload.name} {label}"))
                    server.settle()
                    self._record(workload.name, label, server, seconds)

    def _record(self, workload: str, label: str, server: Running, seconds: float) -> None:
        model, name = self._stage.model, server.contestant.name
        self._results.record(model, workload, name, label, seconds)
        if self._stage.shows_footprint:
            self._results.record_memory(model, name, server.resident_bytes())
        self._results.write(self._path)
        print(f"round {label}, {model} {workload}, {name}: {milliseconds(seconds)} ms", flush=True)

    @contextmanager
    def _attempt(self, workload: str, label: str, contestant: Contestant) -> Iterator[None]:
        """One server's failure is reported, and does not cost the others their results."""
        try:
            yield
        except (RuntimeError, OSError, ValueError, HTTPException, psutil.Error) as error:
            self._fail(f"round {label}, {self._stage.model} {workload}, {contestant.name}: {error}")

    def _fail(self, message: str) -> None:
        self._results.failures.append(message)
        self._results.write(self._path)
        print(f"FAILED: {message}", flush=True)
