"""llama.cpp's log, which is the only place where it explains a failure or reports a size."""

import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache

from llama_cpp import llama_cpp as lib

from puna.llama.devices import load_cpu_backend

# ggml's levels; the bindings' own logger has outdated ones.
_DEBUG, _WARNING, _ERROR, _CONTINUED = 1, 3, 4, 5
_NO_CONCERN = (
    "possible training context overflow",  # the cache's size says nothing of one slot's length
    "using full-size SWA cache",  # which Puna asks for
    "dummy tokens",  # said of a dry load that skips the vocabulary
    "tensor overrides to CPU are used with mmap",  # which lets experts be paged, and move quickly
    "cannot use buft",  # said of each tensor of an adapter, beside repacked weights
    "sharing with layer",  # said of MTP heads that attend to the main cache
    # What it says when scoring gives up a batch for a request. ggml's status 1 is "aborted".
    "failed with error 1\n",
    "compute status: 1\n",
    "removing memory module entries",
)
_BUFFER = re.compile(r"(\S+) +(model|KV|RS|compute|LoRA) buffer size = +([\d.]+) MiB")


@dataclass(frozen=True, slots=True)
class Buffer:
    device: str
    purpose: str
    size: int

    @property
    def gpu(self) -> str | None:
        """The name of the GPU that it is on, if any."""
        is_in_ram = self.device.startswith(("CPU", "AMX")) or self.device.endswith("_Host")
        return None if is_in_ram else self.device.partition("_")[0]

    @property
    def is_mapped(self) -> bool:
        return self.device.endswith("_Mapped")


@dataclass(slots=True)
class CapturedLog:
    lines: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    is_quiet: bool = False  # its reader tells of the errors

    @property
    def cause(self) -> str:
        # The first errors are the specific ones; the rest only say that the caller failed too.
        return "; ".join(self.errors[:2]) or "llama.cpp gave no reason"

    def text_with(self, *phrases: str) -> str:
        """The lines that have any of them. A pattern would be slow on the thousands of others."""
        return "".join(line for line in self.lines if any(each in line for each in phrases))

    def buffers(self) -> list[Buffer]:
        return [
            Buffer(device, purpose, int(float(mib) * 2**20))
            for device, purpose, mib in _BUFFER.findall(self.text_with("buffer size"))
        ]


class _State(threading.local):
    captured_log: CapturedLog | None = None
    level = _DEBUG


_state = _State()
_callbacks: list[object] = []  # kept alive for llama.cpp


@cache
def start_backend(*, verbose: bool = False) -> str:
    """Start llama.cpp on the CPU, sending its warnings (or everything) to standard error.

    Gives the reason why a GPU backend that is linked in did not start, if one did not.
    """

    def on_log(level: int, data: bytes, _user_data: object) -> None:
        if level != _CONTINUED:
            _state.level = level
        text = data.decode(errors="replace")
        if captured_log := _state.captured_log:
            captured_log.lines.append(text)
            if _state.level == _ERROR:
                captured_log.errors.append(text.strip())
        is_concern = _state.level >= _WARNING and not any(each in text for each in _NO_CONCERN)
        if verbose or (is_concern and not (captured_log and captured_log.is_quiet)):
            sys.stderr.write(text)

    _callbacks.append(callback := lib.llama_log_callback(on_log))
    lib.llama_log_set(callback, None)
    with capture_log() as captured_log:
        load_cpu_backend()
        lib.llama_backend_init()
    return captured_log.cause if captured_log.errors else ""


def log_callback() -> object:
    """The one that `start_backend` gave llama.cpp, for libraries with a logger of their own."""
    return _callbacks[-1]


@contextmanager
def capture_log(*, quiet: bool = False) -> Iterator[CapturedLog]:
    """Collect what llama.cpp logs on this thread."""
    _state.captured_log = CapturedLog(is_quiet=quiet)
    try:
        yield _state.captured_log
    finally:
        _state.captured_log = None
