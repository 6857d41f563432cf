"""`puna --version`."""

import asyncio
import logging
from importlib import metadata

from puna.config import load_settings
from puna.errors import PunaError
from puna.pool.hardware import describe_hardware, find_devices


def show_version() -> None:
    """Scripts ask only to see that Puna is there, so no fault of a setting or a driver fails it."""
    print(f"puna version {metadata.version('puna')}", flush=True)
    logging.disable()  # Otherwise a worker's death would be reported twice.
    try:
        settings = load_settings()
        devices = asyncio.run(find_devices(settings))
    except PunaError as error:
        print(f"The devices could not be listed: {error}")
        return
    finally:
        logging.disable(logging.NOTSET)
    for _, line in describe_hardware(devices, settings):
        print(line)
