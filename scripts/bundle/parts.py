"""Compiles llama.cpp in parts, each in a CMake tree that is kept, so that little is done twice.

A GPU backend is always a part of its own. Nothing links to it, so Puna starts without its driver,
and a change in `native/` does not touch it.
"""

import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from scripts.bundle.source import LLAMA
from scripts.bundle.workshop import CACHE, ROOT, fingerprint, locked, run

NATIVE = ROOT / "native"
LIBRARIES = "llama_cpp/lib"  # where the bindings look
CORE_TARGETS = ("llama", "mtmd")

_COMPILER_VARIABLES = ("CC", "CXX", "CFLAGS", "CXXFLAGS", "LDFLAGS")
_UNUSED = ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP")
_ALWAYS = (
    "-GNinja",
    "-DCMAKE_BUILD_TYPE=Release",
    "-DBUILD_SHARED_LIBS=ON",
    *(f"-DLLAMA_BUILD_{name}=OFF" for name in _UNUSED),
    "-DLLAMA_BUILD_MTMD=ON",
    "-DMTMD_VIDEO=OFF",  # It would hand uploads to ffmpeg.
    "-DCMAKE_PLATFORM_NO_VERSIONED_SONAME=ON",  # A wheel has no symbolic links.
    "-DCMAKE_BUILD_WITH_INSTALL_RPATH=ON",
    "-DCMAKE_INSTALL_RPATH_USE_LINK_PATH=ON",
    f"-DCMAKE_INSTALL_RPATH={'@loader_path' if sys.platform == 'darwin' else '$ORIGIN'}",
)


@dataclass(frozen=True)
class Part:
    name: str  # of its tree
    arguments: Sequence[str]
    targets: Sequence[str]
    has_kernels: bool = False


def gpu_part(tree: str, backend: str, arguments: Sequence[str]) -> Part:
    own = ["-DGGML_BACKEND_DL=ON", "-DGGML_CPU=OFF", f"-DGGML_{backend.upper()}=ON"]
    return Part(tree, [*arguments, *own], [f"ggml-{backend}"])


def build(part: Part, source: Path, bundle: Path, env: Mapping[str, str]) -> None:
    """Brings its tree up to date, and puts its libraries in the bundle."""
    tree = CACHE / "trees" / part.name
    with locked(tree):
        tree.mkdir(exist_ok=True)
        _configure(part, source, tree, env)
        run("Compiling llama.cpp", ["cmake", "--build", tree, "--target", *part.targets], env)
        (libraries := bundle / LIBRARIES).mkdir(parents=True, exist_ok=True)
        for library in (tree / "bin").glob("lib*"):
            if not (libraries / library.name).exists():  # Every part makes ggml-base.
                shutil.copy(library, libraries)


def _configure(part: Part, source: Path, tree: Path, env: Mapping[str, str]) -> None:
    variables = {**os.environ, **env}
    arguments = [f"-S{source / LLAMA}", f"-B{tree}", *_ALWAYS, *part.arguments]
    if part.has_kernels:
        _mirror(NATIVE, tree / "native")
        arguments.append(f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={tree / 'native/llama.cmake'}")
    # CMake would remember an argument that is no longer given.
    compilers = [variables.get(name, "") for name in _COMPILER_VARIABLES]
    settings = fingerprint(*arguments, *compilers, *part.targets)
    stamp = tree / "settings"
    if not stamp.exists() or stamp.read_text() != settings:
        (tree / "CMakeCache.txt").unlink(missing_ok=True)
        shutil.rmtree(tree / "bin", ignore_errors=True)
    stamp.write_text(settings)
    # pip's own copy of ninja is in another folder each time.
    ninja = shutil.which("ninja", path=variables["PATH"])
    run("Compiling llama.cpp", ["cmake", *arguments, f"-DCMAKE_MAKE_PROGRAM={ninja}"], env)


def _mirror(original: Path, copy: Path) -> None:
    """ninja goes by a file's path and time, and each checkout has its own of both."""
    copy.mkdir(exist_ok=True)
    contents = {path.name: path.read_bytes() for path in original.glob("[a-z]*")}
    for path in copy.iterdir():
        if contents.get(path.name) != path.read_bytes():
            path.unlink()
    for name, content in contents.items():
        if not (copy / name).exists():
            (copy / name).write_bytes(content)
