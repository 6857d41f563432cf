"""Puna and its peers: where their programs are, and the flags that each line-up gives them."""

import os
import shutil
import sys
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from bench.clients import NUM_CTX
from puna.util.machine import usable_cores

PUNA, OLLAMA, LLAMA_SERVER, IK = "puna", "ollama", "llama-server", "ik_llama.cpp"
SERVE_PUNA = (sys.executable, "-m", "puna", "serve")
# ik_llama.cpp's program is called llama-server too, so it is not looked for by that name.
PEER_SETTINGS = {OLLAMA: "BENCH_OLLAMA", LLAMA_SERVER: "BENCH_LLAMA_SERVER", IK: "BENCH_IK_LLAMA"}


@dataclass(frozen=True, slots=True)
class Contestant:
    name: str  # a program's name, and after a comma how it differs from the usual
    command: tuple[str, ...]  # A peer's lacks the program until `find_contestants` adds it.
    environment: dict[str, str] = field(default_factory=dict)
    only: str | None = None  # the one workload that it runs
    options: dict[str, int] = field(default_factory=dict)  # for each request in Ollama's API
    has_draft: bool = False

    @property
    def program(self) -> str:
        return self.name.partition(",")[0]

    @property
    def is_llama_server(self) -> bool:
        return self.program in (LLAMA_SERVER, IK)

    def for_embedding(self) -> "Contestant":
        flags = ("--embeddings",) if self.is_llama_server else ()
        return replace(self, command=self.command + flags)


PUNA_ITSELF = Contestant(PUNA, SERVE_PUNA)
_THREADS = ("-t", str(usable_cores()))
_OLLAMA = Contestant(OLLAMA, ("serve",))
_LLAMA_SERVER = Contestant(LLAMA_SERVER, ("-np", "8", "-kvu", "-c", "8192", *_THREADS))
_IK = Contestant(IK, ("-np", "8", "-c", "16384", "-rtr", *_THREADS))

SMALL_LINE_UP = (
    PUNA_ITSELF,
    _OLLAMA,
    Contestant(
        f"{OLLAMA}, tuned",
        ("serve",),
        {"OLLAMA_NUM_PARALLEL": "8", "OLLAMA_FLASH_ATTENTION": "1"},
        only="crowd",
    ),
    Contestant(LLAMA_SERVER, ("-c", str(NUM_CTX))),
    Contestant(
        f"{LLAMA_SERVER}, tuned", ("-np", "8", "-kvu", "-c", "16384", "--spec-type", "ngram-simple")
    ),
    _IK,
)
EMBED_LINE_UP = tuple(
    each.for_embedding() for each in SMALL_LINE_UP if not each.only and each is not _IK
)
# Ollama is the slowest peer, and a fourth copy of the largest model would not fit in most machines.
SHAPED_LINE_UP = (PUNA_ITSELF, _LLAMA_SERVER, _IK)
TRAINED_LINE_UP = (*SHAPED_LINE_UP, _OLLAMA)
# ik_llama.cpp divides its context among its slots, and an eighth would not hold the prompt.
DEEP_LINE_UP = (PUNA_ITSELF, _LLAMA_SERVER, Contestant(IK, ("-c", "8192", "-rtr", *_THREADS)))
DRAFT_LINE_UP = (
    replace(PUNA_ITSELF, has_draft=True),
    Contestant(f"{PUNA}, no draft", SERVE_PUNA),
    _LLAMA_SERVER,
    Contestant(
        f"{LLAMA_SERVER}, draft",
        (*_LLAMA_SERVER.command, "--spec-type", "draft-simple"),
        has_draft=True,
    ),
)
REPEAT_LINE_UP = (
    PUNA_ITSELF,
    Contestant(f"{PUNA}, no draft", SERVE_PUNA, options={"draft_num_predict": 0}),
)


def find_contestants(
    line_up: tuple[Contestant, ...] = SMALL_LINE_UP, peers: list[str] | None = None
) -> list[Contestant]:
    """Puna, and those of the `peers` (or of all) whose programs can be found."""
    found = []
    for each in line_up:
        is_wanted = peers is None or each.program in peers
        if each.program == PUNA:
            found.append(each)
        elif is_wanted and (path := find_program(PEER_SETTINGS[each.program], each.program)):
            found.append(replace(each, command=(path, *each.command)))
    return found


@cache
def find_program(setting: str, program: str) -> str | None:
    path = shutil.which(os.environ.get(setting) or program)
    if not path:
        print(f"{program} was not found, so it is left out; set {setting} to its path.")
    return path and str(Path(path).absolute())
