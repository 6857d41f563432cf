"""Starts the best GPU backend that this machine can use. Each is a library, loaded by its path."""

import ctypes
import os
from ctypes import c_int, c_size_t, c_void_p
from dataclasses import dataclass, field
from pathlib import Path

from puna.llama.devices import INTEGRATED, ggml_backend
from puna.llama.log import capture_log

# The best first. Metal needs no driver, and is linked in.
_NAMES = ("CUDA", "HIP", "MUSA", "SYCL", "CANN", "Vulkan", "OpenCL")
_HIDING = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


@dataclass(slots=True)
class PassedOver:
    unused: list[str] = field(default_factory=list)  # as on any machine without such a GPU
    faults: list[str] = field(default_factory=list)  # of those that have a driver


def start_gpu_backend(folder: Path, *, wanted: str, vulkan: bool | None) -> PassedOver:
    """`wanted` is OLLAMA_LLM_LIBRARY, and `vulkan` is OLLAMA_VULKAN."""
    passed, wanted = PassedOver(), wanted.lower()
    paths = {name: folder / f"libggml-{name.lower()}.so" for name in _NAMES}
    present = [] if wanted.startswith("cpu") else [name for name in _NAMES if paths[name].exists()]
    named = [name for name in present if wanted.startswith(name.lower())]
    for name in named or present:
        is_unasked = name == "Vulkan" and not (vulkan or named)
        with capture_log(quiet=True) as captured_log:
            reason = _against_vulkan(vulkan) if is_unasked else ""
            reason = reason or _start(paths[name], needs_discrete=is_unasked)
        if not reason:
            break
        if captured_log.errors:
            passed.faults.append(captured_log.cause)
        else:
            passed.unused.append(f"{name} is not used: {reason}")
    return passed


def _against_vulkan(setting: bool | None) -> str:
    if setting is False:
        return "OLLAMA_VULKAN is off"
    # Vulkan does not read these, and would take the very card that was hidden.
    hiding = [name for name in _HIDING if os.environ.get(name) in ("", "-1")]
    if hiding and not os.environ.get("GGML_VK_VISIBLE_DEVICES"):
        return f"{hiding[0]} hides the GPUs, and OLLAMA_VULKAN is not set"
    return ""


def _start(path: Path, *, needs_discrete: bool) -> str:
    """Gives the reason if it is of no use. llama.cpp then never hears of it."""
    try:
        start = ctypes.CDLL(str(path)).ggml_backend_init
    except OSError as error:
        return str(error)
    start.restype = c_void_p
    if not (backend := c_void_p(start())):
        return "it finds no driver"
    devices = [
        c_void_p(ggml_backend("reg_dev_get", c_void_p, backend, c_size_t(index)))
        for index in range(ggml_backend("reg_dev_count", c_size_t, backend))
    ]
    if not devices:
        return "it finds no GPU"
    if needs_discrete and {ggml_backend("dev_type", c_int, it) for it in devices} == {INTEGRATED}:
        return "its GPU is integrated, and often slower than the CPU; OLLAMA_VULKAN=1 uses it"
    ggml_backend("register", None, backend)
    return ""
