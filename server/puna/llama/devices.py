"""The GPUs, backends and kernels that llama.cpp computes with. The bindings lack some of these
calls, but their library has them.
"""

import ctypes
from collections.abc import Sequence
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from llama_cpp import llama_cpp as lib

from puna.errors import PunaError
from puna.messages.sizes import Gpu
from puna.util.bundle import library_folder

_DISCRETE, INTEGRATED = 1, 2  # of ggml_backend_dev_type
_METAL = "MTL"  # calls itself discrete
_CPU_VARIANT = "libggml-cpu-"


@dataclass(frozen=True, slots=True)
class CpuBackend:
    variant: str
    library: ctypes.CDLL


@cache
def load_cpu_backend() -> CpuBackend:
    """A build for one machine has it linked in, and a wheel has several variants.

    Call it before all else: with no backend, llama.cpp would seek one in the current folder.
    """
    if ggml_backend("reg_by_name", c_void_p, b"CPU"):
        return CpuBackend("native", lib._lib)
    paths = library_folder().glob(f"{_CPU_VARIANT}*.so")
    variants = {path: ctypes.CDLL(str(path)) for path in paths}
    scores = {path: library.ggml_backend_score() for path, library in variants.items()}
    if not any(scores.values()):
        raise PunaError("this build of Puna has no code for this processor: install from source")
    best = max(scores, key=scores.__getitem__)
    start = variants[best].ggml_backend_init
    start.restype = c_void_p
    ggml_backend("register", None, c_void_p(start()))
    return CpuBackend(best.stem.removeprefix(_CPU_VARIANT), variants[best])


def list_gpus() -> list[Gpu]:
    """Opens no context on them."""
    return [gpu for gpu, _ in _found().values()]


def measure_gpu(name: str) -> Gpu:
    """Opens a context on it, which takes some of its memory for as long as the process lives."""
    gpu, pointer = _named(name)
    free, total = c_size_t(), c_size_t()
    ggml_backend("dev_memory", None, pointer, ctypes.byref(free), ctypes.byref(total))
    return replace(gpu, free=free.value, total=total.value)


def device_array(names: list[str]) -> Any:
    """For a model's parameters. Empty, it keeps llama.cpp off every GPU."""
    return (c_void_p * (len(names) + 1))(*(_named(name)[1] for name in names))


def _named(name: str) -> tuple[Gpu, c_void_p]:
    if name not in _found():
        raise PunaError(f"llama.cpp no longer finds the GPU {name}")
    return _found()[name]


@cache
def _found() -> dict[str, tuple[Gpu, c_void_p]]:
    count = ggml_backend("dev_count", c_size_t)
    devices = [c_void_p(ggml_backend("dev_get", c_void_p, c_size_t(at))) for at in range(count)]
    for kind in (_DISCRETE, INTEGRATED):  # an integrated GPU would only slow a discrete one
        if of_kind := [each for each in devices if ggml_backend("dev_type", c_int, each) == kind]:
            # A build with two backends lists a card twice, so only the first backend's count.
            backends = [ggml_backend("dev_backend_reg", c_void_p, each) for each in of_kind]
            kept = [each for each, its in zip(of_kind, backends, strict=True) if its == backends[0]]
            gpus = [(_describe(each, kind), each) for each in kept]
            return {gpu.name: (gpu, pointer) for gpu, pointer in gpus}
    return {}


def _describe(device: c_void_p, kind: int) -> Gpu:
    name, description = (
        ggml_backend(text, c_char_p, device).decode(errors="replace")
        for text in ("dev_name", "dev_description")
    )
    return Gpu(name, description, shares_ram=kind == INTEGRATED or name.startswith(_METAL))


def ggml_backend(name: str, result: Any, *arguments: object) -> Any:
    function = lib._lib[f"ggml_backend_{name}"]
    function.restype = result
    return function(*arguments)


def kernels_version() -> str | None:
    """A digest of the sources in `native/`, or None in a build without our kernels."""
    function = getattr(load_cpu_backend().library, "puna_kernels_version", None)
    if function is None:
        return None
    function.restype = c_char_p
    return str(function().decode())


def describe_backends(gpus: Sequence[str]) -> list[str]:
    """The backends with the instructions that they were built for, and each of these GPUs."""
    cards = [f"{gpu.name} {gpu.description}" for gpu in list_gpus() if gpu.name in gpus]
    return [lib.llama_print_system_info().decode(errors="replace"), *cards]
