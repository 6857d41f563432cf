"""The tools for a Linux wheel. conda-forge's compilers build for an older glibc than the host's."""

import json
import os
import platform
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from scripts.bundle.workshop import CACHE, BuildError, fingerprint, locked, run

GLIBC = "2.28"
_SUBDIR = "linux-64" if platform.machine() == "x86_64" else f"linux-{platform.machine()}"


@dataclass(frozen=True)
class Tools:
    name: str
    packages: Sequence[str]
    licences: Mapping[str, tuple[str, str]]  # of code in the wheel: a package, and files in it

    @property
    def prefix(self) -> Path:
        return CACHE / self.name

    def install(self) -> None:
        stamp, wanted = self.prefix / "packages", fingerprint(*self.packages)
        with locked(self.prefix):
            if stamp.exists() and stamp.read_text() == wanted:
                return
            shutil.rmtree(self.prefix, ignore_errors=True)
            command = [_installer(), "create", "--yes", "--prefix", str(self.prefix)]
            command += ["--override-channels", "--channel", "conda-forge", *self.packages]
            run("Installing the compilers", command)
            self._keep_licences()
            stamp.write_text(wanted)

    def _keep_licences(self) -> None:
        """They are in the installer's own cache, which may be cleared later."""
        records = [json.loads(path.read_text()) for path in self.prefix.glob("conda-meta/*.json")]
        folders = {record["name"]: Path(record["extracted_package_dir"]) for record in records}
        (self.prefix / "licenses").mkdir()
        for name, (package, pattern) in self.licences.items():
            if not (paths := sorted(folders[package].glob(pattern))):
                raise BuildError(f"conda-forge's {package} no longer has a licence at {pattern}.")
            (self.prefix / "licenses" / name).write_bytes(b"\n".join(map(Path.read_bytes, paths)))


COMPILERS = Tools(
    "toolchain",
    (
        *(f"gcc_{_SUBDIR}=14", f"gxx_{_SUBDIR}=14", f"sysroot_{_SUBDIR}={GLIBC}"),
        *("cmake", "ninja", "patchelf"),
        *("libvulkan-headers", "libvulkan-loader", "spirv-headers"),
        # Of one release: a newer glslang writes what an older optimiser refuses.
        *("shaderc=2026.2", "glslang=16.3", "spirv-tools=2026.2"),
    ),
    {
        "gcc-libraries": (f"ld_impl_{_SUBDIR}", "info/licenses/COPYING3"),
        "gcc-libraries-exception": ("libgomp", "share/licenses/*/RUNTIME*"),
        "vulkan-headers": ("libvulkan-headers", "info/licenses/LICENSES/*"),
        "spirv-headers": ("spirv-headers", "info/licenses/LICENSE"),
    },
)
CUDA = Tools(
    "toolchain-cuda",
    (
        *("cuda-version=12.8", "cuda-nvcc-impl", "libcublas-dev"),
        *("cuda-cudart-dev", "cuda-driver-dev", "cuda-nvml-dev"),
    ),
    {
        "cuda": (f"cuda-cudart-dev_{_SUBDIR}", "info/licenses/LICENSE"),
        "cuda-cccl": (f"cuda-cccl_{_SUBDIR}", "info/licenses/LICENSE"),
    },
)


def environment() -> dict[str, str]:
    programs = COMPILERS.prefix / "bin"
    compiler = programs / f"{platform.machine()}-conda-linux-gnu"
    return {
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
        "CC": f"{compiler}-gcc",
        "CXX": f"{compiler}-g++",
        "STRIP": f"{compiler}-strip",
        "CUDAHOSTCXX": f"{compiler}-g++",
        "CUDACXX": str(CUDA.prefix / "bin/nvcc"),
        "CUDAToolkit_ROOT": str(CUDA.prefix / f"targets/{platform.machine()}-linux"),
        "VULKAN_SDK": str(COMPILERS.prefix),
    }


def _installer() -> str:
    for name in ("micromamba", "mamba", "conda"):
        if path := shutil.which(name):
            return path
    raise BuildError(
        "A wheel for other machines needs conda-forge's compilers, and so micromamba, mamba or "
        "conda. For this machine alone, `make install` needs none of them."
    )
