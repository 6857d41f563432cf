"""The choice of a GPU backend, among libraries that list devices and can do nothing else."""

import subprocess
import sys
from ctypes import c_void_p

import pytest

from puna.llama.backends import start_gpu_backend
from puna.llama.devices import ggml_backend, kernels_version
from puna.llama.log import start_backend

# The structs are those of ggml-backend-impl.h, as far as they are read here.
BACKEND = """
static const char * name(void) { return NAME; }
static int type(void) { return TYPE; }
static void * device[32] = {name, name, 0, type};
static unsigned long count(void) { return TYPE != 0; }
static void * get(void) { return device; }
static void * backend[8] = {0, name, count, get};
void * ggml_backend_init(void) { return TYPE < 0 ? 0 : backend; }
"""
NO_DRIVER, NO_GPU, DISCRETE, INTEGRATED, NO_LIBRARY = -1, 0, 1, 2, None


@pytest.fixture
def choose(tmp_path, monkeypatch):
    """Gives the backends that llama.cpp was given, and the lines about the others."""
    start_backend()
    for name in ("CUDA", "HIP", "ROCR", "GGML_VK"):
        monkeypatch.delenv(f"{name}_VISIBLE_DEVICES", raising=False)

    def choose(kinds, wanted="", vulkan=None):
        for name, kind in kinds.items():
            path = tmp_path / f"libggml-{name.lower()}.so"
            path.write_text("not a library")
            if kind is not NO_LIBRARY:
                command = ["cc", "-shared", "-fPIC", f'-DNAME="{name}"', f"-DTYPE={kind}", "-xc"]
                subprocess.run([*command, "-", "-o", path], input=BACKEND.encode(), check=True)
        passed = start_gpu_backend(tmp_path, wanted=wanted, vulkan=vulkan)
        found = {name: ggml_backend("reg_by_name", c_void_p, name.encode()) for name in kinds}
        for backend in filter(None, found.values()):
            ggml_backend("unload", None, c_void_p(backend))
        assert not passed.faults
        return [name for name in found if found[name]], passed.unused

    return choose


def test_cuda_is_preferred_to_vulkan(choose):
    assert choose({"Vulkan": DISCRETE, "CUDA": DISCRETE}) == (["CUDA"], [])


@pytest.mark.parametrize(
    ("wanted", "chosen"), [("vulkan", ["Vulkan"]), ("cuda_v12", ["CUDA"]), ("cpu_avx2", [])]
)
def test_ollama_llm_library_names_the_backend(choose, wanted, chosen):
    assert choose({"Vulkan": DISCRETE, "CUDA": DISCRETE}, wanted) == (chosen, [])


@pytest.mark.parametrize(
    ("kind", "reason"),
    [(NO_LIBRARY, "libggml-cuda.so"), (NO_DRIVER, "no driver"), (NO_GPU, "no GPU")],
)
def test_a_backend_that_cannot_start_costs_one_line_and_the_next_is_used(
    choose, capfd, kind, reason
):
    chosen, (line,) = choose({"CUDA": kind, "Vulkan": DISCRETE})
    assert chosen == ["Vulkan"]
    assert line.startswith("CUDA is not used: ")
    assert reason in line
    assert not capfd.readouterr().err


@pytest.mark.parametrize(
    ("kind", "vulkan", "is_used"),
    [(INTEGRATED, None, False), (INTEGRATED, True, True), (DISCRETE, False, False)],
)
def test_ollama_vulkan_decides_on_an_integrated_gpu(choose, kind, vulkan, is_used):
    chosen, lines = choose({"Vulkan": kind}, vulkan=vulkan)
    assert chosen == ["Vulkan"] * is_used
    assert ["OLLAMA_VULKAN" in line for line in lines] == [True] * (not is_used)


def test_a_card_that_is_hidden_from_cuda_is_not_taken_through_vulkan(choose, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert choose({"CUDA": NO_GPU, "Vulkan": DISCRETE})[0] == []


def test_the_version_names_the_cpus_variant_and_the_kernels():
    told = subprocess.check_output([sys.executable, "-m", "puna", "--version"], text=True)
    version, cpu, *_, gpus = told.splitlines()
    assert version.startswith("puna version ")
    assert cpu.startswith("CPU: the native variant, with ")
    assert (kernels_version() or "only ggml's kernels") in cpu
    assert "GPU" in gpus
