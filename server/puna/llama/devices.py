"""The GPUs, backends and kernels that llama.cpp computes with. The bindings lack some of these
calls, but their library has them.
"""

import ctypes
from collections.abc import Sequence
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from dataclasses import replace
from functools import cache
from typing import Any

from llama_cpp import llama_cpp as lib

from puna.errors import PunaError
from puna.messages.sizes import Gpu

_DISCRETE, _INTEGRATED = 1, 2  # of ggml_backend_dev_type
_METAL = "MTL"  # calls itself discrete


def list_gpus() -> list[Gpu]:
    """Opens no context on them."""
    return [gpu for gpu, _ in _found().values()]


def measure_gpu(name: str) -> Gpu:
    """Opens a context on it, which takes some of its memory for as long as the process lives."""
    gpu, pointer = _named(name)
    free, total = c_size_t(), c_size_t()
    _call("dev_memory", None, pointer, ctypes.byref(free), ctypes.byref(total))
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
    count = _call("dev_count", c_size_t)
    devices = [c_void_p(_call("dev_get", c_void_p, c_size_t(index))) for index in range(count)]
    for kind in (_DISCRETE, _INTEGRATED):  # an integrated GPU would only slow a discrete one
        if of_kind := [each for each in devices if _call("dev_type", c_int, each) == kind]:
            # A build with two backends lists a card twice, so only the first backend's count.
            backends = [_call("dev_backend_reg", c_void_p, each) for each in of_kind]
            kept = [each for each, its in zip(of_kind, backends, strict=True) if its == backends[0]]
            gpus = [(_describe(each, kind), each) for each in kept]
            return {gpu.name: (gpu, pointer) for gpu, pointer in gpus}
    return {}


def _describe(device: c_void_p, kind: int) -> Gpu:
    name, description = (
        _call(text, c_char_p, device).decode(errors="replace")
        for text in ("dev_name", "dev_description")
    )
    return Gpu(name, description, shares_ram=kind == _INTEGRATED or name.startswith(_METAL))


def _call(name: str, result: Any, *arguments: object) -> Any:
    function = lib._lib[f"ggml_backend_{name}"]
    function.restype = result
    return function(*arguments)


def kernels_version() -> str | None:
    """A digest of the sources in `native/`, or None in a build without our kernels."""
    function = getattr(lib._lib, "puna_kernels_version", None)
    if function is None:
        return None
    function.restype = c_char_p
    return str(function().decode())


def describe_backends(gpus: Sequence[str]) -> list[str]:
    """The backends with the instructions that they were built for, and each of these GPUs."""
    cards = [f"{gpu.name} {gpu.description}" for gpu in list_gpus() if gpu.name in gpus]
    return [lib.llama_print_system_info().decode(errors="replace"), *cards]
