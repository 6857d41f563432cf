"""Each wheel in dist/, installed as a user would, where no compiler can be found."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path
from zipfile import ZipFile

import pytest

from tests.support.harness import HELLO_TEXT, eventually, running

ROOT = Path(__file__).parents[2]
WHEELS = sorted((ROOT / "dist").glob("*.whl"))
QEMU = shutil.which("qemu-x86_64") if platform.machine() == "x86_64" else None
COMPILER = shutil.which("cc")
TRAP = "void _exit(int); __attribute__((constructor)) static void trap(void) { _exit(9); }"


@pytest.fixture(scope="module", params=WHEELS, ids=lambda path: path.name)
def wheel(request):
    return request.param


@pytest.fixture(scope="module")
def python(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(folder / "bin"))
        started = time.monotonic()
        subprocess.run(["pip", "install", "--quiet", wheel], check=True)
        print(f"{wheel.name} was installed in {time.monotonic() - started:.0f} s")
    return folder / "bin/python"


def answer_and_log(python, folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", str(python))
        patch.chdir(folder)
        with running(folder, PATH=str(python.parent)) as server:
            reply = server.generate(server.create())
            assert eventually(lambda: "CPU: " in server.log)
            assert not any("GPU" in each for each in reply.get("warnings", []))
            return reply["response"], server.log


def test_there_is_a_wheel():
    assert WHEELS, "run `make wheel` first"


def test_all_is_under_punas_package_with_its_licences(wheel):
    with ZipFile(wheel) as archive:
        names = archive.namelist()
    assert {re.split("[/-]", name)[0] for name in names} == {"puna"}
    licences = {Path(name).name for name in names if "/_bundled/licenses/" in name}
    assert {"llama.cpp", "llama-cpp-python"} <= licences
    assert "+cuda" in wheel.name or wheel.stat().st_size < 100e6


def test_it_answers_and_says_once_why_a_backend_is_not_used(python, tmp_path, monkeypatch):
    answer, log = answer_and_log(python, tmp_path, monkeypatch)
    assert answer == HELLO_TEXT
    unused = re.findall(r"(\w+) is not used", log)
    assert len(unused) == len(set(unused))
    assert ("Puna's kernels" in log) == (platform.machine() == "x86_64")


@pytest.mark.skipif(not COMPILER, reason="needs a compiler to make the library")
def test_no_library_is_loaded_from_the_current_folder(python, tmp_path, monkeypatch):
    trap = tmp_path / "trap.so"
    command = [COMPILER, "-shared", "-fPIC", "-xc", "-", "-o", trap]
    subprocess.run(command, input=TRAP.encode(), check=True)
    for name in ("ggml-cpu-x64", "ggml-cpu", "ggml-cuda", "ggml-vulkan", "ggml-blas", "ggml-base"):
        shutil.copy(trap, tmp_path / f"lib{name}.so")
    assert answer_and_log(python, tmp_path, monkeypatch)[0] == HELLO_TEXT


@pytest.mark.skipif(not QEMU, reason="needs qemu-user on x86-64")
@pytest.mark.parametrize(
    ("processor", "line"),
    [
        ("Haswell", "the haswell variant, with Puna's kernels"),
        ("SandyBridge", "the sandybridge variant, with only ggml's"),
        ("Nehalem", "the sse42 variant, with only ggml's"),
    ],
)
def test_it_answers_on_an_older_processor(python, tmp_path, monkeypatch, processor, line):
    # Python takes this script for itself, and starts its children with it. Only they load
    # llama.cpp. The front runs as it is, since qemu 7.2 crashes uvloop when a child ends.
    emulated, real = python.with_name(processor), shlex.quote(str(python))
    emulated.write_text(
        f'#!/bin/bash\n[ "$3" != serve ] || exec -a "$0" {real} "$@"\n'
        f'exec {QEMU} -cpu {processor},check=off -0 "$0" {real} "$@"\n'
    )
    emulated.chmod(0o755)
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)  # numpy would obey it, and crash
    answer, log = answer_and_log(emulated, tmp_path, monkeypatch)
    assert answer == HELLO_TEXT
    assert line in log


@pytest.mark.skipif(platform.machine() != "x86_64", reason="our kernels are for x86-64")
@pytest.mark.parametrize("variant", ["haswell", "alderlake", "cascadelake", "zen4"])
def test_each_variant_that_runs_here_passes_the_kernels_tests(wheel, tmp_path, variant):
    with ZipFile(wheel) as archive:
        names = archive.namelist()
        others = re.compile(rf"libggml-(cpu-(?!{variant}\.)|cuda|vulkan)")
        archive.extractall(tmp_path, [name for name in names if not others.search(name)])
    # This environment has pytest, and the path puts the wheel's Puna and bindings before its own.
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{tmp_path}/puna/_bundled"}

    def run(*arguments):
        command = [sys.executable, "-m", *arguments]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.run(command, env=environment, cwd=ROOT, check=False, **output)

    version = run("puna", "--version").stdout
    if "no code for this processor" in version:
        pytest.skip(f"this processor lacks some of {variant}'s instructions")
    assert f"the {variant} variant, with Puna's kernels" in version
    tests = run("pytest", "-q", "-rs", "tests/llama", "--ignore=tests/llama/test_backends.py")
    assert tests.returncode == 0, tests.stdout
    assert "our kernels need" not in tests.stdout
