"""llama.cpp and its bindings, which every install of Puna has a copy of to itself."""

from functools import cache
from importlib import metadata
from pathlib import Path

from puna.errors import PunaError


@cache
def bundle_folder() -> Path:
    # In an editable install it is in the environment, and not beside this file.
    folder = Path(str(metadata.distribution("puna").locate_file("puna/_bundled")))
    if not folder.is_dir():
        raise PunaError("this install of Puna has no llama.cpp: run `make install` in its checkout")
    return folder


def library_folder() -> Path:
    return bundle_folder() / "llama_cpp/lib"


def bindings_version() -> str:
    return (bundle_folder() / "version").read_text()
