"""Quantises a GGUF with llama.cpp, which picks a type for each tensor."""

import ctypes
import os
import re
from collections import deque
from collections.abc import Callable
from pathlib import Path

from puna.errors import PunaError

# The call has no progress callback, but logs "[  3/ 272] name ..." as it starts each tensor.
_TENSOR_LINE = re.compile(r"\[\s*(\d+)/\s*(\d+)\]")
_FALLBACK_LINE = re.compile(r"(\d+) of \d+ tensor\(s\) required fallback")
_WRITTEN_ALIGNMENT = 32
_BYTES_AT_ONCE = 128 * 2**20  # the default is 8 GiB, beside whatever models are loaded


def quantize(
    source: Path,
    destination: Path,
    file_type: int | None,
    on_progress: Callable[[int, int], None],
    *,
    realign: bool = False,
) -> int:
    """Gives the number of tensors that did not fit their type, and got a larger one.

    Without a `file_type` it only copies, which joins a split GGUF. A source with an unusual
    alignment needs `realign`: llama.cpp would copy that key, but not keep to it.
    Calls `on_progress(tensors_done, tensor_count)`, and takes over llama.cpp's log meanwhile.
    """
    # Loading the library is slow, and most conversions do without it.
    from llama_cpp import llama_cpp

    from puna.llama.devices import load_cpu_backend
    from puna.llama.model import override_array

    load_cpu_backend()
    log = _Log(on_progress)
    on_log = llama_cpp.llama_log_callback(lambda _level, text, _context: log.read(text))
    parameters = llama_cpp.llama_model_quantize_default_params()
    parameters.max_buf_size = _BYTES_AT_ONCE
    if file_type is None:
        parameters.only_copy = True
    else:
        parameters.ftype = int(file_type)
    if realign:
        parameters.kv_overrides = override_array({"general.alignment": _WRITTEN_ALIGNMENT})

    earlier_callback, earlier_context = llama_cpp.llama_log_callback(), ctypes.c_void_p()
    llama_cpp.llama_log_get(ctypes.pointer(earlier_callback), ctypes.pointer(earlier_context))
    llama_cpp.llama_log_set(on_log, ctypes.c_void_p())
    try:
        failed = llama_cpp.llama_model_quantize(
            os.fsencode(source), os.fsencode(destination), ctypes.pointer(parameters)
        )
    finally:
        llama_cpp.llama_log_set(earlier_callback, earlier_context)

    if log.interruption:
        raise log.interruption
    if failed:
        job = "join" if file_type is None else "quantise"
        raise PunaError(f"llama.cpp could not {job} the model: {''.join(log.tail).strip()}")
    on_progress(log.tensor_count, log.tensor_count)
    return log.fallback_count


class _Log:
    def __init__(self, on_progress: Callable[[int, int], None]) -> None:
        self._on_progress = on_progress
        self.tail: deque[str] = deque(maxlen=2)
        self.tensor_count = 0
        self.fallback_count = 0
        self.interruption: BaseException | None = None

    def read(self, content: bytes) -> None:
        text = content.decode(errors="replace")
        self.tail.append(text)
        if fallbacks := _FALLBACK_LINE.search(text):
            self.fallback_count = int(fallbacks[1])
        if (line := _TENSOR_LINE.match(text)) and not self.interruption:
            self.tensor_count = int(line[2])
            try:
                self._on_progress(int(line[1]) - 1, self.tensor_count)
            except BaseException as error:  # nothing can be raised through llama.cpp's frames
                self.interruption = error
