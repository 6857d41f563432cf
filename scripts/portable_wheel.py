"""Builds a wheel that needs no compiler, and runs on any processor of this kind, into dist/.

python3 -m scripts.portable_wheel [cpu | vulkan | cuda ...]
"""

import os
import platform
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from scripts.bundle import source, toolchain
from scripts.bundle.parts import CORE_TARGETS, LIBRARIES, Part, build, gpu_part
from scripts.bundle.progress import reporting
from scripts.bundle.workshop import CACHE, ROOT, BuildError, run

# Of ggml's variants, those that differ in an instruction that matters.
_CPU_VARIANTS = {
    "x86_64": ("sse42", "sandybridge", "haswell", "alderlake", "cascadelake", "zen4"),
    "aarch64": ("armv8.0_1", "armv8.2_2", "armv8.6_1"),
}
# The C++ library of a system with the oldest glibc is too old, and a newer copy under the same
# name would take its place for the GPU's driver.
_LINKING = "-static-libstdc++ -Wl,--exclude-libs,ALL"
_LINUX = (
    "-DGGML_NATIVE=OFF",
    *(f"-DCMAKE_{kind}_LINKER_FLAGS={_LINKING}" for kind in ("SHARED", "MODULE")),
)
_MACOS = ("-DGGML_NATIVE=OFF", "-DGGML_OPENMP=OFF", "-DGGML_METAL_EMBED_LIBRARY=ON")
_OLDEST_MACOS = "14.0"
_GPUS = {
    "vulkan": (),
    "cuda": (
        # Machine code for each, as a driver cannot compile what a newer toolkit left to it.
        "-DCMAKE_CUDA_ARCHITECTURES=61-real;70-real;75-real;80-real;86-real;89-real;90;120a-real",
        "-DGGML_CUDA_NCCL=OFF",
    ),
}
_CUDA_PACKAGES = ("nvidia-cuda-runtime-cu12>=12.8,<13", "nvidia-cublas-cu12>=12.8,<13")
_CUDA_FOLDERS = [f"$ORIGIN/../../../../nvidia/{name}/lib" for name in ("cuda_runtime", "cublas")]
_NOT_BUNDLED = ("libvulkan.so.*", "libcuda*", "libcublas*")
_TOOLS = CACHE / "wheel-tools/bin"


def main(names: Sequence[str]) -> None:
    is_mac = sys.platform == "darwin"
    if unknown := set(names) - {"cpu", *(() if is_mac else _GPUS)}:
        raise BuildError(f"{unknown.pop()} is no GPU backend: Linux has {' and '.join(_GPUS)}.")
    if not is_mac and platform.machine() not in _CPU_VARIANTS:
        raise BuildError(f"There is no wheel for {platform.machine()}. Use `make install`.")
    gpus = [] if is_mac else [gpu for gpu in _GPUS if gpu in (names or ["vulkan"])]
    arguments = shlex.split(os.environ.get("CMAKE_ARGS", ""))
    print("Building the wheel. The first time, that takes long: most of all for CUDA.", flush=True)
    with tempfile.TemporaryDirectory() as name, reporting():
        scratch = Path(name)
        if is_mac:
            env = {"MACOSX_DEPLOYMENT_TARGET": _OLDEST_MACOS}
            parts = [Part("macos", [*_MACOS, *arguments], CORE_TARGETS, has_kernels=True)]
        else:
            _install_compilers(gpus, scratch / "bundle")
            env, parts = toolchain.environment(), linux_parts(gpus, arguments)
        _install_tools(["cmake", "ninja"] if is_mac else ["auditwheel>=6.3"])
        env["PATH"] = f"{env.get('PATH', os.environ['PATH'])}{os.pathsep}{_TOOLS}"
        _make_bundle(parts, scratch / "bundle", env)
        if is_mac:
            wheel = _pack(scratch, env, has_cuda=False)
        else:
            _prepare_libraries(scratch / "bundle", env)
            wheel = _repair(_pack(scratch, env, has_cuda="cuda" in gpus), env)
        (ROOT / "dist").mkdir(exist_ok=True)
        shutil.copy(wheel, ROOT / "dist")
        print(f"dist/{wheel.name}: {wheel.stat().st_size / 1e6:.0f} MB")


def linux_parts(gpus: Sequence[str], arguments: Sequence[str]) -> list[Part]:
    """llama.cpp's own tree would build every variant, so they have one apart."""
    shared = [*_LINUX, *arguments, "-DGGML_BACKEND_DL=ON"]
    cpus = [*shared, "-DGGML_CPU_ALL_VARIANTS=ON", "-DGGML_CPU_ARM_ARCH="]
    variants = [f"ggml-cpu-{name}" for name in _CPU_VARIANTS[platform.machine()]]
    return [
        Part("core", [*shared, "-DGGML_CPU=OFF"], CORE_TARGETS, has_kernels=True),
        Part("cpu", cpus, variants, has_kernels=True),
        *(gpu_part(gpu, gpu, [*_LINUX, *_GPUS[gpu], *arguments]) for gpu in gpus),
    ]


def _install_compilers(gpus: Sequence[str], bundle: Path) -> None:
    for tools in [toolchain.COMPILERS, *([toolchain.CUDA] if "cuda" in gpus else [])]:
        tools.install()
        shutil.copytree(tools.prefix / "licenses", bundle / "licenses", dirs_exist_ok=True)


def _install_tools(requirements: Sequence[str]) -> None:
    if not (_TOOLS / "pip").exists():
        run("Making an environment", [sys.executable, "-m", "venv", "--clear", _TOOLS.parent])
    run("Installing the tools", [_TOOLS / "python", "-m", "pip", "install", *requirements])


def _make_bundle(parts: Sequence[Part], bundle: Path, env: Mapping[str, str]) -> None:
    folder = source.fetch(_TOOLS / "python")
    for part in parts:
        build(part, folder, bundle, env)
    source.copy_bindings(folder, bundle)


def _prepare_libraries(bundle: Path, env: Mapping[str, str]) -> None:
    for library in (bundle / LIBRARIES).iterdir():
        run("Stripping", [env["STRIP"], "--strip-debug", library])
        # The compilers added their own folder. An RPATH outranks LD_LIBRARY_PATH.
        folders = ["$ORIGIN", *(_CUDA_FOLDERS if "cuda" in library.name else [])]
        command = ["patchelf", "--force-rpath", "--set-rpath", ":".join(folders), str(library)]
        run("Setting the search paths", command, env)


def _pack(scratch: Path, env: Mapping[str, str], *, has_cuda: bool) -> Path:
    project = scratch / "project"
    for folder in ("scripts", "server"):
        shutil.copytree(ROOT / folder, project / folder)
    for name in ("LICENSE", "README.md"):
        shutil.copy(ROOT / name, project)
    text = (ROOT / "pyproject.toml").read_text()
    (project / "pyproject.toml").write_text(with_cuda(text) if has_cuda else text)
    command = [str(_TOOLS / "python"), "-m", "pip", "wheel", "--no-deps", "--wheel-dir"]
    run("Packing", [*command, scratch, project], {**env, "PUNA_BUNDLE": str(scratch / "bundle")})
    (wheel,) = scratch.glob("*.whl")
    return wheel


def with_cuda(project: str) -> str:
    """The CUDA wheel is all of Puna under a version of its own, so its parts cannot drift apart."""
    project = re.sub(r'(?m)^(version = "[^"]+)', r"\1+cuda", project, count=1)
    packages = "".join(f'"{each}", ' for each in _CUDA_PACKAGES)
    return project.replace("\ndependencies = [", f"\ndependencies = [{packages}", 1)


def _repair(wheel: Path, env: Mapping[str, str]) -> Path:
    """auditwheel adds libgomp, and fails if anything needs more than the oldest glibc has."""
    tag = f"manylinux_{toolchain.GLIBC.replace('.', '_')}_{platform.machine()}"
    folder = wheel.parent / "repaired"
    command = [str(_TOOLS / "auditwheel"), "repair", "--plat", tag, "--only-plat"]
    command += ["--lib-sdir", "/_bundled/system", *(f"--exclude={each}" for each in _NOT_BUNDLED)]
    libraries = {"AUDITWHEEL_LD_LIBRARY_PATH": str(toolchain.COMPILERS.prefix / "lib")}
    run("Checking the wheel", [*command, "--wheel-dir", folder, wheel], {**env, **libraries})
    (repaired,) = folder.iterdir()
    return repaired


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except BuildError as error:
        sys.exit(str(error))
