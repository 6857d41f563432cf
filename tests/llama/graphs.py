"""Runs single operations of ggml's on numpy arrays."""

import ctypes
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from llama_cpp import llama_cpp

from puna.llama.devices import load_cpu_backend
from puna.llama.log import start_backend

TYPES = {kind.name.lower(): int(kind) for kind in GGMLQuantizationType}
TYPES |= {"float32": TYPES["f32"], "float16": TYPES["f16"], "int32": TYPES["i32"]}

LIBRARY = load_cpu_backend().library  # A wheel lists no instructions until this is loaded.

# Elsewhere ggml's kernels compute, and round differently at each width.
needs_our_kernels = pytest.mark.skipif(
    b"AVX2 = 1" not in llama_cpp.llama_print_system_info(), reason="our kernels need x86 with AVX2"
)


class InitParams(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


def ggml(name, *arguments):
    function = LIBRARY[f"ggml_{name}"]
    function.restype = c_void_p
    return c_void_p(function(*arguments))


class Graph:
    """It lasts until `compute`."""

    def __init__(self):
        start_backend()
        self._context = ggml("init", InitParams(2**25, None, False))
        self._graph = self.apply("new_graph")

    def apply(self, name, *arguments):
        return ggml(name, self._context, *arguments)

    def tensor(self, array, kind=None, shape=None):
        sizes = (*reversed(shape or array.shape), 1, 1, 1)[:4]
        made = self.apply("new_tensor_4d", TYPES[kind or array.dtype.name], *map(c_int64, sizes))
        self.fill(made, array)
        return made

    def fill(self, tensor, array):
        ctypes.memmove(ggml("get_data", tensor), array.tobytes(), array.nbytes)

    def view(self, tensor, sizes, strides, offset=0):
        """In ggml's order, with the strides after the first, and all counted in floats."""
        distances = (c_size_t(4 * floats) for floats in (*strides, offset))
        return self.apply(f"view_{len(sizes)}d", tensor, *map(c_int64, sizes), *distances)

    def add(self, node):
        """Have a node computed, after those that were added before it."""
        ggml("build_forward_expand", self._graph, node)
        return node

    def compute(self, result, shape, threads):
        return self.compute_all([(self.add(result), shape)], threads)[0]

    def compute_all(self, tensors_and_shapes, threads):
        """Compute what was added, and give the floats that these tensors then hold."""
        backend = ggml("backend_cpu_init")
        ggml("backend_cpu_set_n_threads", backend, c_int(threads))
        ggml("backend_graph_compute", backend, self._graph)
        ggml("backend_free", backend)
        outputs = [np.empty(shape, np.float32) for _, shape in tensors_and_shapes]
        for output, (tensor, _) in zip(outputs, tensors_and_shapes, strict=True):
            ctypes.memmove(output.ctypes.data, ggml("get_data", tensor), output.nbytes)
        ggml("free", self._context)
        return outputs


def quantised(values, kind):
    """By ggml's own quantiser, which has more types than the gguf package's."""
    values = np.ascontiguousarray(values, np.float32)
    block, size = GGML_QUANT_SIZES[kind]
    *rows, columns = values.shape
    result = np.empty((*rows, columns // block * size), np.uint8)
    data = c_void_p(values.ctypes.data), c_void_p(result.ctypes.data)
    counts = map(c_int64, (0, values.size // columns, columns))
    ggml("quantize_chunk", int(kind), *data, *counts, None)
    return result
