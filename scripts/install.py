"""Makes .venv and installs Puna in it. Quick when nothing has changed.

pip would compile llama.cpp in silence, and then reuse that build whatever CMAKE_ARGS or the
processor had become. So it is built here, and kept under a name that covers both.

Runs before anything is installed, on whatever `python3` is: standard library and old syntax only.
"""

from __future__ import annotations

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PIP = [str(VENV / "bin/python"), "-m", "pip", "--disable-pip-version-check"]
NATIVE = ROOT / "native"
UNUSED_PARTS = "-DMTMD_VIDEO=OFF"  # It would hand uploads to ffmpeg.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "puna/llama"
REPORT_SECONDS = 10


def main(extras: list[str]) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(
            f"Puna needs Python 3.11 or later, and this is {platform.python_version()}. "
            "Name another, as in: make serve PYTHON=python3.12"
        )
    project = (ROOT / "pyproject.toml").read_text()
    requirement = pinned_llama()
    # Unset means "as last time", so that a plain `make test` does not undo a CUDA build.
    arguments = os.environ.get("CMAKE_ARGS", recalled("cmake-args"))
    sources = [path.read_text() for path in sorted(NATIVE.glob("[a-z]*"))]
    build = fingerprint(requirement, arguments, UNUSED_PARTS, processor(), *sources)
    wheels = CACHE / build
    if recalled("llama") != build:
        if not wheels.exists():
            require_compilers()
        make_venv()
        if not wheels.exists():
            compile_llama(requirement, arguments, wheels)
        pip("install", "--no-deps", "--force-reinstall", *map(str, wheels.glob("*.whl")))
        remember("llama", build)
        remember("cmake-args", arguments)
    stamp = "-".join(["project", *extras])
    if recalled(stamp) != fingerprint(project):
        print("Installing Puna and its Python packages.", flush=True)
        pip("install", "--editable", f"{ROOT}[{','.join(extras)}]" if extras else str(ROOT))
        remember(stamp, fingerprint(project))
    # Under PYTHONDONTWRITEBYTECODE, every worker would otherwise compile its source as it starts.
    subprocess.call([PIP[0], "-m", "compileall", "-q", str(ROOT / "server")])


def pinned_llama() -> str:
    (requirement,) = re.findall(r"llama-cpp-python==[\w.]+", (ROOT / "pyproject.toml").read_text())
    return str(requirement)


def fingerprint(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16]


def recalled(name: str) -> str:
    path = VENV / f".puna-{name}"
    return path.read_text() if path.exists() else ""


def remember(name: str, value: str) -> None:
    (VENV / f".puna-{name}").write_text(value)


def processor() -> str:
    """The build uses every instruction that this processor has, and would crash on a lesser one."""
    info = Path("/proc/cpuinfo")
    features = re.findall(r"(?m)^(?:flags|Features).*", info.read_text()) if info.exists() else []
    return " ".join([platform.system(), platform.machine(), *features[:1]])


def require_compilers() -> None:
    for variable, names in (("CC", ["cc", "gcc", "clang"]), ("CXX", ["c++", "g++", "clang++"])):
        candidates = shlex.split(os.environ.get(variable, ""))[:1] or names
        if not any(map(shutil.which, candidates)):
            sys.exit(
                f"llama.cpp needs a C and a C++ compiler, and {' or '.join(candidates)} was not "
                "found. Install them: `apt install build-essential`, `dnf install gcc-c++`, "
                "or on macOS `xcode-select --install`."
            )


def make_venv() -> None:
    is_missing = not (VENV / "bin/pip").exists()
    if is_missing and subprocess.call([sys.executable, "-m", "venv", str(VENV)]):
        sys.exit("Could not make .venv. On Debian and Ubuntu: apt install python3-venv")


def pip(*arguments: str) -> None:
    if subprocess.call([*PIP, "--quiet", *arguments]):
        sys.exit("pip failed; its reason is above.")


def compile_llama(requirement: str, arguments: str, destination: Path) -> None:
    print(
        f"Compiling llama.cpp {f'with {arguments}' if arguments else 'for this machine'}. "
        "This happens once, and takes from two to ten minutes (longer for a GPU).",
        flush=True,
    )
    CACHE.mkdir(parents=True, exist_ok=True)
    log = CACHE / "build.log"
    with tempfile.TemporaryDirectory() as scratch, log.open("w") as output:
        # Copied, as CMAKE_ARGS is split at spaces and the checkout's path may have some.
        include = shutil.copytree(NATIVE, Path(scratch, "native")) / "llama.cmake"
        flags = f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={include} {UNUSED_PARTS} {arguments}"
        command = [*PIP, "wheel", "--verbose", "--no-deps", "--no-cache-dir"]
        command += ["--no-binary", "llama-cpp-python", "--wheel-dir", f"{scratch}/wheels"]
        process = subprocess.Popen(
            [*command, requirement],
            env={**os.environ, "CMAKE_ARGS": flags},
            stdout=output,
            stderr=subprocess.STDOUT,
        )
        if report_until_done(process, log):
            tail = "\n".join(
                line[:200] for line in log.read_text(errors="replace").split("\n")[-30:]
            )
            sys.exit(f"{tail}\nCompiling llama.cpp failed. The whole log is {log}")
        staged = destination.with_suffix(f".{os.getpid()}")
        shutil.move(f"{scratch}/wheels", staged)
        staged.rename(destination)


def report_until_done(process: subprocess.Popen[bytes], log: Path) -> int:
    started = time.monotonic()
    while True:
        try:
            return process.wait(REPORT_SECONDS)
        except subprocess.TimeoutExpired:
            steps = re.findall(r"(?m)^\s*\[ *(\d+/\d+|\d+%)\]", log.read_text(errors="replace"))
            doing = f"compiled {steps[-1]}" if steps else "downloading and configuring"
            print(f"  {time.monotonic() - started:4.0f} s: {doing}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
