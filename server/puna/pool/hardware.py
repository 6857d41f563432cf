"""What models will run on, in the words of the log's start and of `puna --version`."""

import asyncio
import logging
from collections.abc import Iterator

from puna.config import Settings
from puna.ipc.child import Child
from puna.messages.worker import Devices, ListDevices


def device_listing(settings: Settings) -> ListDevices:
    return ListDevices(settings.debug, settings.llm_library, settings.vulkan)


def is_cpu_only(settings: Settings) -> bool:
    return settings.llm_library.lower().startswith("cpu")


def describe_hardware(devices: Devices, settings: Settings) -> Iterator[tuple[int, str]]:
    """Lines, each with its level in the log."""
    kernels = f"Puna's kernels {devices.kernels}"
    if not devices.kernels:
        kernels = "only ggml's kernels, as Puna's need x86-64 with AVX2"
    yield logging.INFO, f"CPU: the {devices.cpu_variant} variant, with {kernels}"
    yield from ((logging.INFO, line) for line in devices.unused)
    if is_cpu_only(settings):
        yield logging.INFO, "models run on the CPU, as OLLAMA_LLM_LIBRARY says"
    elif devices.gpus:
        if devices.fault:
            yield logging.WARNING, f"a better backend failed to start: {devices.fault}"
        gpus = ", ".join(f"{gpu.name} ({gpu.description})" for gpu in devices.gpus)
        yield logging.INFO, f"GPUs: {gpus}"
    elif devices.fault:
        yield logging.WARNING, f"models run on the CPU, as a GPU failed to start: {devices.fault}"
    else:
        yield logging.INFO, "models run on the CPU, as this build of llama.cpp finds no GPU"


async def find_devices(settings: Settings) -> Devices:
    """As a worker finds them, in a process that ends with the answer."""
    child = Child("puna.worker.main", "the search for devices")
    try:
        devices: Devices = await child.call(device_listing(settings))
        return devices
    finally:
        child.stop("it has answered")
        await asyncio.shield(child.life)
