"""The bundle for this machine alone: what a checkout, an sdist and a git URL are installed with."""

import os
import platform
import re
import shlex
import shutil
from pathlib import Path

from scripts.bundle import source
from scripts.bundle.parts import CORE_TARGETS, NATIVE, Part, build, gpu_part
from scripts.bundle.workshop import BuildError, fingerprint

# Metal and BLAS need no driver, and are linked like the CPU's backend.
_GPU_BACKENDS = ("CANN", "CUDA", "HIP", "MUSA", "OPENCL", "SYCL", "VULKAN")
_SWITCH = re.compile(r"-DGGML_(\w+)(?::BOOL)?=(.*)")


def make(bundle: Path, cmake_args: str) -> None:
    require_compilers()
    digest, folder = inputs(cmake_args), source.fetch()  # A file may be edited during the build.
    for part in plan(shlex.split(cmake_args)):
        build(part, folder, bundle, {})
    source.copy_bindings(folder, bundle)
    (bundle / "inputs").write_text(digest)


def inputs(cmake_args: str) -> str:
    """A digest of all that the bundle depends on."""
    files = sorted([*NATIVE.glob("[a-z]*"), *Path(__file__).parent.glob("*.py")])
    texts = [path.read_text() for path in files]
    return fingerprint(source.pin().sha256, cmake_args, _processor(), *texts)


def plan(arguments: list[str]) -> list[Part]:
    switches = {found[1]: found[2] for each in arguments if (found := _SWITCH.fullmatch(each))}
    gpus = [name for name in _GPU_BACKENDS if _is_on(switches.get(name, ""))]
    shared = [each for each in arguments if not _switches_one_of(each, gpus)]
    name = f"local-{fingerprint(_processor())}"
    core = Part(name, shared, CORE_TARGETS, has_kernels=True)
    return [core, *(gpu_part(f"{name}-{gpu}", gpu, shared) for gpu in map(str.lower, gpus))]


def require_compilers() -> None:
    for variable, names in (("CC", ["cc", "gcc", "clang"]), ("CXX", ["c++", "g++", "clang++"])):
        candidates = shlex.split(os.environ.get(variable, ""))[:1] or names
        if not any(map(shutil.which, candidates)):
            raise BuildError(
                f"llama.cpp needs a C and a C++ compiler, and {' or '.join(candidates)} was not "
                "found. Install them: `apt install build-essential`, `dnf install gcc-c++`, "
                "or on macOS `xcode-select --install`."
            )


def _is_on(value: str) -> bool:
    return value.upper() in ("1", "ON", "TRUE", "Y", "YES")


def _switches_one_of(argument: str, names: list[str]) -> bool:
    return bool((found := _SWITCH.fullmatch(argument)) and found[1] in names)


def _processor() -> str:
    """The build uses every instruction that this processor has, and would crash on a lesser one."""
    info = Path("/proc/cpuinfo")
    features = re.findall(r"(?m)^(?:flags|Features).*", info.read_text()) if info.exists() else []
    return " ".join([platform.system(), platform.machine(), *features[:1]])
