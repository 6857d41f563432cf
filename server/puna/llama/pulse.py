"""Shows another thread that a batch is advancing, however long the whole of it takes.

llama.cpp calls its abort callback after each operation on the CPU, hundreds of times a token, which
is too often for Python. C's `sigemptyset` has the shape of one: it clears its argument and gives 0.
"""

import ctypes

from llama_cpp import llama_cpp as lib

_still = (ctypes.c_uint8 * 128)()  # as large as any sigset_t
_CLEAR = ctypes.cast(ctypes.CDLL(None).sigemptyset, lib.ggml_abort_callback)


def install_heartbeat(params: lib.llama_context_params) -> None:
    params.abort_callback, params.abort_callback_data = _CLEAR, ctypes.cast(_still, ctypes.c_void_p)


def beat() -> None:
    """For a context that has an abort callback of its own."""
    _still[0] = 0


def has_beaten() -> bool:
    """Since the last call."""
    was_still, _still[0] = _still[0], 1
    return not was_still
