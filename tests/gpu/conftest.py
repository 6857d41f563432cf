"""The GPU that the tests run on: whichever Puna finds, or else Vulkan's software device."""

import os
import subprocess
import sys

import pytest

from tests.e2e.conftest import new_server  # noqa: F401

MEASURE = """
from puna.llama.devices import measure_gpu
from puna.messages.worker import ListDevices
from puna.worker.startup import _list_devices

for gpu in _list_devices(ListDevices(verbose=False)).gpus[:1]:
    print(gpu.name, measure_gpu(gpu.name).free)
"""


@pytest.fixture(scope="session", autouse=True)
def gpu():
    """Its name and its free memory. The servers inherit the setting that shows it."""
    for setting in ({}, {"GGML_VK_VISIBLE_DEVICES": "0"}):
        os.environ.update(setting)
        if found := subprocess.check_output([sys.executable, "-c", MEASURE], text=True).split():
            return found[0], int(found[1])
    pytest.exit("no GPU was found: install with a GPU backend, as docs/install.md describes")
