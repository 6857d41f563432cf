"""What a llama.cpp context has, whether it generates or embeds: adapters, a batch, a heartbeat, and
as many compute threads as the machine has room for.
"""

import ctypes
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from llama_cpp import llama_cpp as lib

from puna.errors import PunaError
from puna.llama.log import capture_log
from puna.llama.model import LlamaModel
from puna.messages.generate import Adapter

_still = (ctypes.c_uint8 * 128)()  # as large as any sigset_t
_CLEAR = ctypes.cast(ctypes.CDLL(None).sigemptyset, lib.ggml_abort_callback)

_WINDOW_SECONDS = 0.4  # of work, over which the load is averaged
_PAUSE_SECONDS = 0.2  # after which what was seen says nothing
_TOLERATED_CORES = 0.4  # the front and its clients take some of one
_QUIET_SECONDS = 600  # between two lines in the log

_FLASH_ATTENTION = {
    None: lib.LLAMA_FLASH_ATTN_TYPE_AUTO,
    True: lib.LLAMA_FLASH_ATTN_TYPE_ENABLED,
    False: lib.LLAMA_FLASH_ATTN_TYPE_DISABLED,
}


# Shows another thread that a batch is advancing, however long the whole of it takes. llama.cpp
# calls its abort callback after each operation on the CPU, hundreds of times a token, which is too
# often for Python. C's `sigemptyset` has the shape of one: it clears its argument and gives 0.
def install_heartbeat(params: lib.llama_context_params) -> None:
    params.abort_callback, params.abort_callback_data = _CLEAR, ctypes.cast(_still, ctypes.c_void_p)


def beat() -> None:
    """For a context that has an abort callback of its own."""
    _still[0] = 0


def has_beaten() -> bool:
    """Since the last call."""
    was_still, _still[0] = _still[0], 1
    return not was_still


# How many compute threads the machine has room for, beside other programs. The threads wait for
# each other hundreds of times a step, so one that shares its core holds up all.
def spare_seconds() -> float:
    """A clock that advances, each second, by the logical cores that no other process used."""
    import psutil  # not at the top: a worker's start is on the way to a first token

    cores = []
    with suppress(OSError, psutil.Error):
        cores = psutil.cpu_times(percpu=True)
    usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(cores))
    # Niced work is left out, as it gives way.
    used = sum(core.user + core.system for number, core in enumerate(cores) if number in usable)
    return len(usable) * time.monotonic() - used + time.process_time()


class ThreadBudget:
    def __init__(self, most: int, spare_seconds: Callable[[], float] = spare_seconds) -> None:
        self._most = self._threads = most
        self._spare_seconds = spare_seconds
        self._spare_at_look: float | None = None
        self._last_start = self._last_end = self._logged = -float("inf")
        self._worked = 0.0  # seconds, since the last look

    def threads_at(self, now: float) -> int:
        """For a batch that is about to start."""
        if now - self._last_end > _PAUSE_SECONDS:
            self._threads, self._worked, self._spare_at_look = self._most, 0, None
        elif self._most > 1 and self._worked >= _WINDOW_SECONDS:
            self._look(now)
        self._last_start = now
        return self._threads

    def note_work_until(self, now: float) -> None:
        self._worked += now - self._last_start
        self._last_end = now

    def _look(self, now: float) -> None:
        spare = self._spare_seconds()
        if self._spare_at_look is not None:
            # Over our own time alone: what a client does between two batches holds up no thread.
            cores = (spare - self._spare_at_look) / self._worked
            self._threads = min(max(int(cores + _TOLERATED_CORES), 1), self._most)
        self._worked, self._spare_at_look = 0, spare
        if self._threads < self._most and now - self._logged > _QUIET_SECONDS:
            self._logged = now
            print(
                f"using {self._threads} of {self._most} threads, while other processes are busy",
                file=sys.stderr,
                flush=True,
            )


class ComputeError(PunaError):
    pass


class BaseContext:
    """A subclass completes `_params`, and calls `_create`: at first, and again to grow."""

    capacity: int  # in tokens; `all_cells` has those that the subclass keeps for itself too
    adapters: tuple[Adapter, ...]

    def __init__(self, model: LlamaModel, threads: int, flash_attention: bool | None) -> None:
        self.model = model
        self._most_threads = threads
        self._asked_threads: int | None = None
        self._thread_budget = ThreadBudget(threads)
        params = self._params = lib.llama_context_default_params()
        params.n_threads = params.n_threads_batch = threads
        params.flash_attn_type = _FLASH_ATTENTION[flash_attention]
        params.kv_unified = True
        params.no_perf = True
        install_heartbeat(params)

    def use_threads(self, asked: Sequence[int | None]) -> None:
        """Takes each running request's `num_thread`, which must slow no request that has none."""
        counts = [count or 0 for count in asked]
        self._asked_threads = max(counts) if counts and all(counts) else None

    def use_adapters(self, adapters: tuple[Adapter, ...]) -> None:
        """For the batches that follow. The model must have loaded them."""
        if adapters != self.adapters:
            count = len(adapters)
            pointers = map(self.model.adapters.pointer, adapters)
            array = (lib.llama_adapter_lora_p_ctypes * count)(*pointers)  # type: ignore[misc]
            scales = (ctypes.c_float * count)(*[1] * count)
            lib.llama_set_adapters_lora(self.pointer, array, count, scales)
            self.adapters = adapters

    def wipe(self) -> None:
        """Empty the cache, and zero its cells too."""
        if self.memory:
            lib.llama_memory_clear(self.memory, True)

    def close(self) -> None:
        lib.llama_batch_ext_free(self._batch)
        lib.llama_free(self.pointer)

    def _has_logged(self, text: str) -> bool:
        return any(text in line for line in self.captured_log.lines)

    def _process(self) -> None:
        # Compute threads spin while they wait, so more of them than cores is ruinous.
        threads = self._asked_threads or self._thread_budget.threads_at(time.monotonic())
        threads = min(threads, self._most_threads)
        lib.llama_set_n_threads(self.pointer, threads, threads)
        with capture_log() as captured_log:
            result = lib.llama_process(self.pointer, lib.LLAMA_PROCESS_TYPE_DECODE, self._batch)
            lib.llama_synchronize(self.pointer)  # on a GPU, so that the caller's timing is true
        self._thread_budget.note_work_until(time.monotonic())
        if result != 0:
            raise ComputeError(f"llama.cpp failed to compute (code {result}): {captured_log.cause}")

    def _create(self, cells: int, spare_cells: int) -> None:
        self._params.n_ctx = cells + spare_cells
        with capture_log() as captured_log:
            pointer = lib.llama_init_from_model(self.model.pointer, self._params)
        batch = lib.llama_batch_ext_init(pointer) if pointer else None
        if not pointer or not batch:
            raise PunaError(
                f"llama.cpp could not make a cache of {cells} tokens: {captured_log.cause}"
            )
        self.pointer, self._batch = pointer, batch
        self.memory = lib.llama_get_memory(pointer)  # an encoder has none
        self.all_cells: int = lib.llama_n_ctx(pointer)
        self.adapters = ()
        self.captured_log = captured_log
        self.buffers = captured_log.buffers()
