"""What generating and embedding contexts have in common: a batch, adapters and a heartbeat."""

import ctypes
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from llama_cpp import llama_cpp as lib

from puna.errors import PunaError
from puna.llama.log import capture_log
from puna.llama.model import LlamaModel
from puna.llama.thread_budget import ThreadBudget
from puna.messages.generate import Adapter

_still = (ctypes.c_uint8 * 128)()  # It is as large as any sigset_t.
_CLEAR = ctypes.cast(ctypes.CDLL(None).sigemptyset, lib.ggml_abort_callback)

_HAS_FLASH_ATTENTION = "Flash Attention enabled"
_FLASH_ATTENTION = {
    None: lib.LLAMA_FLASH_ATTN_TYPE_AUTO,
    True: lib.LLAMA_FLASH_ATTN_TYPE_ENABLED,
    False: lib.LLAMA_FLASH_ATTN_TYPE_DISABLED,
}


def install_heartbeat(params: lib.llama_context_params) -> None:
    """Let another thread see that a batch is advancing, however long the whole batch takes.

    llama.cpp calls its abort callback after each operation on the CPU, which is too often for
    Python. C's `sigemptyset` has the right signature: it clears its argument and returns 0.
    """
    params.abort_callback, params.abort_callback_data = _CLEAR, ctypes.cast(_still, ctypes.c_void_p)


def has_beaten() -> bool:
    """Whether a batch has advanced since the last call."""
    was_still, _still[0] = _still[0], 1
    return not was_still


class ComputeError(PunaError):
    pass


class BaseContext:
    """A subclass completes `_params`, and calls `_create` at the start and each time it grows."""

    capacity: int  # `all_cells` also counts the cells that the subclass keeps for itself.
    adapters: tuple[Adapter, ...]

    def __init__(self, model: LlamaModel, threads: int, flash_attention: bool | None) -> None:
        self.model = model
        self._max_threads = threads
        self._asked_threads: int | None = None
        self._thread_budget = ThreadBudget(threads)
        params = self._params = lib.llama_context_default_params()
        params.n_threads = params.n_threads_batch = threads
        params.flash_attn_type = _FLASH_ATTENTION[flash_attention]
        params.kv_unified = True
        params.no_perf = True
        install_heartbeat(params)

    @property
    def micro_batch_size(self) -> int:
        """llama.cpp computes this many of a batch's tokens at a time."""
        return int(self._params.n_ubatch)

    @property
    def window_cells(self) -> int:
        """The size at which llama.cpp stops enlarging a sliding window's cache."""
        params = self._params
        cells = self.model.window * params.n_seq_max + params.n_ubatch
        return 2**31 if params.swa_full else -(-cells // 256) * 256

    @property
    def has_flash_attention(self) -> bool:
        is_asked = self._params.flash_attn_type == lib.LLAMA_FLASH_ATTN_TYPE_ENABLED
        return is_asked or self._has_logged(_HAS_FLASH_ATTENTION)

    def use_threads(self, asked: Sequence[int | None]) -> None:
        """Takes each running request's `num_thread`, which must slow no request that has none."""
        counts = [count or 0 for count in asked]
        self._asked_threads = max(counts) if counts and all(counts) else None

    def use_adapters(self, adapters: tuple[Adapter, ...]) -> None:
        """Apply these to the batches that follow. The model must have loaded them."""
        if adapters != self.adapters:
            count = len(adapters)
            pointers = map(self.model.adapters.pointer, adapters)
            array = (lib.llama_adapter_lora_p_ctypes * count)(*pointers)  # type: ignore[misc]
            scales = (ctypes.c_float * count)(*[1] * count)
            lib.llama_set_adapters_lora(self.pointer, array, count, scales)
            self.adapters = adapters

    @contextmanager
    def aborting(self, should_abort: Callable[[], bool]) -> Iterator[None]:
        """Ask after each operation on the CPU. That is too slow for any but a long batch."""

        def ask(_: object) -> bool:
            _still[0] = 0
            return should_abort()

        callback = lib.ggml_abort_callback(ask)
        lib.llama_set_abort_callback(self.pointer, callback, None)
        try:
            yield
        finally:
            lib.llama_set_abort_callback(self.pointer, _CLEAR, ctypes.cast(_still, ctypes.c_void_p))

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
        threads = min(threads, self._max_threads)
        lib.llama_set_n_threads(self.pointer, threads, threads)
        with capture_log() as captured_log:
            result = lib.llama_process(self.pointer, lib.LLAMA_PROCESS_TYPE_DECODE, self._batch)
            # A GPU returns early, which would spoil the timing.
            lib.llama_synchronize(self.pointer)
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
        self.memory = lib.llama_get_memory(pointer)  # An encoder has none.
        self.all_cells: int = lib.llama_n_ctx(pointer)
        self.adapters = ()
        self.captured_log = captured_log
        self.buffers = captured_log.buffers()
