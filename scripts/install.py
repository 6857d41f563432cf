"""Makes .venv and installs Puna in it. Quick when nothing has changed.

Runs before anything is installed, on whatever `python3` is: standard library and old syntax only.
"""

from __future__ import annotations

import os
import platform
import subprocess
import sys
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit(
        f"Puna needs Python 3.11 or later, and this is {platform.python_version()}. "
        "Name another, as in: make serve PYTHON=python3.12"
    )
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from scripts.bundle import local
from scripts.bundle.progress import reporting
from scripts.bundle.workshop import ROOT, BuildError, fingerprint

VENV = ROOT / ".venv"
PYTHON = str(VENV / "bin/python")


def main(extras: list[str]) -> None:
    # Unset means "as last time", so that a plain `make test` does not undo a CUDA build.
    arguments = os.environ.get("CMAKE_ARGS", recalled("cmake-args"))
    stamp = "-".join(["project", *extras])
    project = fingerprint((ROOT / "pyproject.toml").read_text())
    if recalled(stamp) != project or bundled_inputs() != local.inputs(arguments):
        local.require_compilers()
        make_venv()
        install(f"{ROOT}[{','.join(extras)}]" if extras else str(ROOT), arguments)
        remember("cmake-args", arguments)
        remember(stamp, project)
    # Under PYTHONDONTWRITEBYTECODE, every worker would otherwise compile its source as it starts.
    subprocess.call([PYTHON, "-m", "compileall", "-q", str(ROOT / "server")])


def recalled(name: str) -> str:
    path = VENV / f".puna-{name}"
    return path.read_text() if path.exists() else ""


def remember(name: str, value: str) -> None:
    (VENV / f".puna-{name}").write_text(value)


def bundled_inputs() -> str:
    """Asked of the bundle itself, which any `pip install` of this folder replaces."""
    return "".join(path.read_text() for path in VENV.glob("lib/*/*/puna/_bundled/inputs"))


def make_venv() -> None:
    is_missing = not (VENV / "bin/pip").exists()
    if is_missing and subprocess.call([sys.executable, "-m", "venv", str(VENV)]):
        sys.exit("Could not make .venv. On Debian and Ubuntu: apt install python3-venv")


def install(requirement: str, arguments: str) -> None:
    print(
        f"Installing Puna, with llama.cpp {f'and {arguments}' if arguments else 'for this machine'}"
        ". To compile it the first time takes from two to ten minutes (longer for a GPU).",
        flush=True,
    )
    # Puna 0.1 installed the bindings beside itself, where mypy and the tests would find them first.
    if any(VENV.glob("lib/*/*/llama_cpp_python-*")):
        pip("uninstall", "--yes", "llama-cpp-python")
    with reporting():
        pip("install", "--editable", requirement, CMAKE_ARGS=arguments)


def pip(*arguments: str, **variables: str) -> None:
    command = [PYTHON, "-m", "pip", "--disable-pip-version-check", "--quiet", *arguments]
    if subprocess.call(command, env={**os.environ, **variables}):
        sys.exit("pip failed; its reason is above.")


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except BuildError as error:
        sys.exit(str(error))
