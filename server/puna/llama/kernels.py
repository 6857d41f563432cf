"""Which code computes: it decides how sums are rounded, and so what a KV cache holds."""

from collections.abc import Sequence
from ctypes import c_char_p

from llama_cpp import llama_cpp as lib

from puna.llama.devices import list_gpus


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
