import os
import shutil
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path

import pytest

from scripts.bundle import local, parts, source, workshop
from scripts.portable_wheel import with_cuda

ROOT = Path(__file__).parent.parent


def test_a_missing_compiler_is_named_before_anything_is_installed(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    result = subprocess.run(
        [sys.executable, tmp_path / "scripts/install.py"],
        env={"PATH": str(tmp_path), "HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert "needs a C and a C++ compiler" in result.stderr
    assert not (tmp_path / ".venv").exists()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    for module in (workshop, source, parts):
        monkeypatch.setattr(module, "CACHE", tmp_path / "cache")
    monkeypatch.setattr(workshop, "LOG", tmp_path / "cache/build.log")
    return tmp_path / "cache"


def test_a_download_that_is_not_the_pinned_source_is_refused(cache, tmp_path, monkeypatch):
    name = f"llama_cpp_python-{source.pin().version}"
    with tarfile.open(tmp_path / f"{name}.tar.gz", "w:gz") as archive:
        archive.add(__file__, f"{name}/setup.py")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    with pytest.raises(workshop.BuildError, match="DO NOT MATCH THE HASHES"):
        source.fetch()
    assert not (cache / name).exists()


@pytest.mark.parametrize("switch", ["-DGGML_CUDA=on", "-DGGML_CUDA:BOOL=1"])
def test_a_gpu_in_cmake_args_is_built_apart_so_that_puna_starts_without_its_driver(switch):
    core, gpu = local.plan([switch, "-DGGML_CUDA_FA=OFF"])
    assert core.arguments == ["-DGGML_CUDA_FA=OFF"]
    assert gpu.targets == ["ggml-cuda"]
    assert {"-DGGML_CUDA=ON", "-DGGML_CUDA_FA=OFF", "-DGGML_BACKEND_DL=ON"} <= {*gpu.arguments}
    assert len(local.plan([switch, "-DGGML_CUDA=off"])) == 1


def test_the_cuda_wheel_has_a_version_of_its_own_and_asks_for_nvidias_libraries():
    text = (ROOT / "pyproject.toml").read_text()
    plain, cuda = (tomllib.loads(each)["project"] for each in (text, with_cuda(text)))
    assert cuda["version"] == plain["version"] + "+cuda"
    added = sorted({*cuda["dependencies"]} - {*plain["dependencies"]})
    assert [each.partition(">")[0] for each in added] == [
        "nvidia-cublas-cu12",
        "nvidia-cuda-runtime-cu12",
    ]


@pytest.mark.skipif(not all(map(shutil.which, ["cmake", "ninja"])), reason="needs both on the PATH")
def test_a_build_with_no_place_for_the_kernels_fails(cache, tmp_path):
    (tmp_path / source.LLAMA / "ggml/src").mkdir(parents=True)
    (tmp_path / source.LLAMA / "ggml/src/CMakeLists.txt").touch()
    (tmp_path / source.LLAMA / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.21)\nproject(llama.cpp NONE)\nset(GGML_CPU ON)\n"
        "add_subdirectory(ggml/src)\n"
    )
    part = parts.Part("tree", [], ["all"], has_kernels=True)
    with pytest.raises(workshop.BuildError, match="no CPU backend to take Puna's kernels"):
        parts.build(part, tmp_path, tmp_path / "bundle", {})


def test_another_copy_of_the_bindings_or_their_libraries_is_left_alone(tmp_path):
    (tmp_path / "llama_cpp.py").write_text("raise SystemExit('the other copy')")
    others = dict.fromkeys(["PYTHONPATH", "LLAMA_CPP_LIB_PATH", "MTMD_CPP_LIB"], str(tmp_path))
    code = "from puna.llama.projector import lib, mtmd; print(lib._lib._name, mtmd._libmtmd._name)"
    told = subprocess.check_output([sys.executable, "-c", code], env=os.environ | others, text=True)
    assert told.count("/puna/_bundled/llama_cpp/lib/") == 2
