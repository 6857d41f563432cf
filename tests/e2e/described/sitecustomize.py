"""On PYTHONPATH, this gives a server the machine that the file at DESCRIBED_MACHINE describes.

`ram` is the bytes for its workers. Each of `gpus` is a device that llama.cpp takes for a GPU: it
places layers there and allocates from it, but the memory and the arithmetic are the CPU's.
`gpu_margin` replaces the planner's, and `mac_ram` is counted as a Mac's budget.
"""

import ctypes
import json
import os
import sys
from contextlib import suppress
from ctypes import CFUNCTYPE, POINTER, c_bool, c_int, c_size_t, c_void_p
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import psutil

DESCRIPTION = Path(os.environ["DESCRIBED_MACHINE"])
GPU_TYPE, ERROR_LEVEL = 1, 4
# Places in the structs of ggml-backend-impl.h, in pointers.
DEVICE = SimpleNamespace(
    size=17, name=0, description=1, memory=2, type=3, props=4, start=5, buffer_type=6,
    from_host=8, supports_buffer_type=10, offloads=11,
)  # fmt: skip
BUFFER_TYPE = SimpleNamespace(size=10, name=0, allocate=1, is_host=7, device=8)
BUFFER = SimpleNamespace(size=15, free=0, type=14)
BACKEND = SimpleNamespace(size=18, device=17)

MIN_OFFLOADED_BATCH = 32

kept_alive = []


class Tensor(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("buffer", c_void_p),
        ("shape", ctypes.c_int64 * 4),
        ("strides", c_size_t * 4),
        ("operation", c_int),
    )


def described(key, default=None):
    return json.loads(DESCRIPTION.read_text()).get(key, default)


def limit_ram():
    real = psutil.virtual_memory

    def virtual_memory():
        left = described("ram")
        if left is None:
            return real()
        for child in psutil.Process().children():
            with suppress(psutil.Error):
                if "puna.worker.main" in child.cmdline():
                    memory = child.memory_info()
                    left -= memory.rss - getattr(memory, "shared", 0)
        return real()._replace(available=left)

    psutil.virtual_memory = virtual_memory
    psutil.swap_memory = lambda: SimpleNamespace(free=described("swap", 0))


def describe_front():
    if margin := described("gpu_margin"):
        from puna.pool import planner

        planner.GPU_MARGIN_BYTES = margin
    if total := described("mac_ram"):
        from puna.util import machine

        machine.memory_budget = lambda: total


def fields(address, layout):
    return (c_void_p * layout.size).from_address(address)


def callback(function, result, *arguments):
    kept_alive.append(CFUNCTYPE(result, *arguments)(function))
    return ctypes.cast(kept_alive[-1], c_void_p)


def offloads(name_of, _device, operation):
    """Like a real GPU, it computes wide batches even with weights in RAM, which are copied."""
    tensor = Tensor.from_address(operation)
    name = ctypes.string_at(name_of(tensor.operation))
    batch = tensor.shape[2 if name in (b"MUL_MAT_ID", b"ADD_ID", b"ROPE") else 1]
    return name != b"GET_ROWS" and batch >= MIN_OFFLOADED_BATCH


class Gpu:
    """`size` is what it claims to have, and `real_size` where allocations fail."""

    def __init__(self, call, name, size, real_size=None):
        self.call, self.name, self.size, self.real_size = call, name, size, real_size or size
        self.text = ctypes.create_string_buffer(name.encode())
        self.buffers = {}
        cpu = call("ggml_backend_dev_by_type", 0)
        self.cpu_type = call("ggml_backend_cpu_buffer_type")
        self.device = device = (c_void_p * DEVICE.size)(*fields(cpu, DEVICE))
        self.type = kind = (c_void_p * BUFFER_TYPE.size)(*fields(self.cpu_type, BUFFER_TYPE))
        own_type, sizes = ctypes.addressof(kind), [POINTER(c_size_t)] * 2
        named = callback(lambda _: ctypes.addressof(self.text), c_void_p, c_void_p)
        device[DEVICE.name] = device[DEVICE.description] = kind[BUFFER_TYPE.name] = named
        device[DEVICE.memory] = callback(self.measure, None, c_void_p, *sizes)
        device[DEVICE.type] = callback(lambda _: GPU_TYPE, c_int, c_void_p)
        device[DEVICE.props] = callback(self.describe, None, c_void_p, c_void_p)
        device[DEVICE.start] = callback(self.start, c_void_p, c_void_p, c_void_p)
        device[DEVICE.buffer_type] = callback(lambda _: own_type, c_void_p, c_void_p)
        supports = callback(lambda _, other: other == own_type, c_bool, c_void_p, c_void_p)
        device[DEVICE.supports_buffer_type] = supports
        is_offloaded = partial(offloads, cache(partial(call, "ggml_op_name")))
        device[DEVICE.offloads] = callback(is_offloaded, c_bool, c_void_p, c_void_p)
        device[DEVICE.from_host] = kind[BUFFER_TYPE.is_host] = None
        kind[BUFFER_TYPE.allocate] = callback(self.allocate, c_void_p, c_void_p, c_size_t)
        kind[BUFFER_TYPE.device] = ctypes.addressof(device)
        self.on_free = callback(self.free, None, c_void_p)
        call("ggml_backend_device_register", device)

    def used(self):
        """Also leaves the file that stands for this process's context."""
        own = DESCRIPTION.with_name(f"{self.name}.{os.getpid()}")
        draft = own.with_name(f"draft.{os.getpid()}")
        draft.write_text(str(sum(size for size, _ in self.buffers.values())))
        draft.replace(own)
        files = DESCRIPTION.parent.glob(f"{self.name}.*")
        return sum(int(f.read_text()) for f in files if psutil.pid_exists(int(f.suffix[1:])))

    def measure(self, _device, free, total):
        free[0], total[0] = max(0, self.size - self.used()), self.size

    def describe(self, _device, props):
        words = (c_void_p * 7).from_address(props)
        words[:] = [ctypes.addressof(self.text)] * 2 + [self.size, self.size, GPU_TYPE, None, None]
        ctypes.c_bool.from_address(props + 52).value = True  # it supports mmap

    def start(self, _device, _parameters):
        if described("fault") == "context":
            return None
        backend = self.call("ggml_backend_cpu_init")
        fields(backend, BACKEND)[BACKEND.device] = ctypes.addressof(self.device)
        return backend

    def allocate(self, own_type, size):
        if self.used() + size > self.real_size:
            self.call("ggml_log_internal", ERROR_LEVEL, f"{self.name}: out of memory\n".encode())
            if described("fault") == "fatal allocation":
                os._exit(134)
            return None
        buffer = self.call(
            "ggml_backend_buft_alloc_buffer", c_void_p(self.cpu_type), c_size_t(size)
        )
        words = fields(buffer, BUFFER)
        self.buffers[buffer] = size, CFUNCTYPE(None, c_void_p)(words[BUFFER.free])
        words[BUFFER.free], words[BUFFER.type] = self.on_free, own_type
        self.used()
        return buffer

    def free(self, buffer):
        self.buffers.pop(buffer)[1](buffer)
        self.used()


def add_gpus():
    import puna.llama  # noqa: F401, I001
    from llama_cpp import llama_cpp as lib

    real = lib.llama_backend_init

    def call(name, *arguments):
        function = lib._lib[name]
        function.restype = c_void_p
        return function(*arguments)

    def backend_init():
        real()
        if described("fault") == "abort":
            os._exit(134)
        if described("fault") == "driver":
            call("ggml_log_internal", ERROR_LEVEL, b"failed to initialize CUDA: old driver\n")
            return
        for index, gpu in enumerate(described("gpus")):
            kept_alive.append(Gpu(call, f"GPU{index}", **gpu))

    lib.llama_backend_init = backend_init


if "serve" in sys.orig_argv:
    limit_ram()
    describe_front()
elif "puna.worker.main" in sys.orig_argv and described("gpus"):  # noqa: SIM102
    if os.environ.get("CUDA_VISIBLE_DEVICES") != "-1":
        add_gpus()
