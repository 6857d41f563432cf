"""The pinned source of llama-cpp-python, which has llama.cpp's in it."""

import re
import shutil
import sys
import tarfile
import tempfile
import tomllib
from dataclasses import dataclass
from pathlib import Path

from scripts.bundle.workshop import CACHE, ROOT, locked, run

LLAMA = "vendor/llama.cpp"
_UNUSED = re.compile(r"/\.git(/|$)|/llama\.cpp/(benches|docs|examples|media|models|tests|ui)/")
_LICENCES = {
    "llama-cpp-python": "LICENSE.md",
    "llama.cpp": f"{LLAMA}/LICENSE",
    "nlohmann-json": f"{LLAMA}/licenses/LICENSE-jsonhpp",
    "rotate-bits": f"{LLAMA}/vendor/hash/rotate-bits/LICENSE.md",
    "sha256": f"{LLAMA}/vendor/hash/sha256/LICENSE",
    "xxhash": f"{LLAMA}/vendor/hash/xxhash/LICENSE",
}


@dataclass(frozen=True)
class Pin:
    requirement: str
    sha256: str

    @property
    def version(self) -> str:
        return self.requirement.partition("==")[2]


def pin() -> Pin:
    return Pin(**tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["puna"]["bindings"])


def fetch(python: str | Path = sys.executable) -> Path:
    """Its folder. The first time, this Python's pip gets it from the index that it is set to."""
    pinned = pin()
    folder = CACHE / f"llama_cpp_python-{pinned.version}"
    with locked(folder):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                with tarfile.open(_download(pinned, python, Path(scratch))) as archive:
                    used = (member for member in archive if not _UNUSED.search(member.name))
                    archive.extraction_filter = getattr(tarfile, "data_filter", None)  # 3.11.4
                    archive.extractall(scratch, used)
                Path(scratch, folder.name).rename(folder)
    return folder


def copy_bindings(source: Path, bundle: Path) -> None:
    """Unchanged, with the licence of each part of this source that is compiled and has one."""
    unused = shutil.ignore_patterns("server", "__pycache__")
    shutil.copytree(source / "llama_cpp", bundle / "llama_cpp", ignore=unused, dirs_exist_ok=True)
    (bundle / "version").write_text(pin().version)
    (licences := bundle / "licenses").mkdir(exist_ok=True)
    for name, path in _LICENCES.items():
        shutil.copyfile(source / path, licences / name)
    # Its licence is the comment at its start.
    sgemm = (source / LLAMA / "ggml/src/ggml-cpu/llamafile/sgemm.cpp").read_text()
    (licences / "llamafile").write_text(sgemm.partition("\n\n")[0] + "\n")


def _download(pinned: Pin, python: str | Path, folder: Path) -> Path:
    wanted = folder / "requirements.txt"
    wanted.write_text(f"{pinned.requirement} --hash=sha256:{pinned.sha256}\n")
    command = [python, "-m", "pip", "download", "--no-deps", "--no-binary", "llama-cpp-python"]
    run("Downloading llama.cpp", [*command, "--require-hashes", "-r", wanted, "--dest", folder])
    (archive,) = folder.glob("*.tar.gz")
    return archive
