"""Tiny models on a real GPU backend. Each reply must be the one that the CPU gives."""

import base64

import pytest

from puna.messages.sizes import MIB
from puna.pool.estimate import RESERVE_BYTES
from tests.e2e.machines import create_deep, describe, loaded
from tests.support.attachments import image_file, write_projector, write_seeing_model
from tests.support.harness import BRACKETS, running, user
from tests.support.random_gguf import write_random_model

pytestmark = pytest.mark.timeout(900)  # lavapipe compiles its shaders at their first use.

GREEDY = {"temperature": 0, "num_predict": 6}
TEXT = "Hello there! " * 9


def ask(server, model, text=TEXT, images=(), **options):
    message = user(text) | {"images": images}
    return server.chat(model, message, options=GREEDY | options, logprobs=True)


def assert_as_on_cpu(server, model, reply, *question):
    server.call("/api/generate", model=model, keep_alive=0)
    on_cpu = ask(server, model, *question, num_gpu=0, prompt_cache="off")
    assert loaded(server)[model]["size_vram"] == 0
    assert reply["message"] == on_cpu["message"]
    scores = [[entry["logprob"] for entry in each["logprobs"]] for each in (reply, on_cpu)]
    assert scores[0] == pytest.approx(scores[1], abs=0.05)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running(tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture
def small_gpu(new_server, tmp_path, gpu):
    """A server that may use only 7 MiB of the GPU."""
    overhead = str(gpu[1] - RESERVE_BYTES - 7 * MIB)
    return new_server(OLLAMA_GPU_OVERHEAD=overhead, **describe(tmp_path, gpu_margin=RESERVE_BYTES))


def test_a_model_that_fits_is_all_on_the_gpu(server):
    model = create_deep(server, 4)
    reply, entry = ask(server, model), loaded(server)[model]
    assert entry["size_vram"] == entry["size"] > 0
    assert_as_on_cpu(server, model, reply)


def test_some_layers_can_stay_on_the_cpu(server):
    model = create_deep(server, 5)
    reply = ask(server, model, num_gpu=3)
    assert loaded(server)[model]["placement"]["gpu_layers"] == 3
    assert_as_on_cpu(server, model, reply)


def test_experts_leave_a_small_gpu_before_attention_does(small_gpu):
    model = create_deep(small_gpu, 8, experts=16)
    reply, placement = ask(small_gpu, model, num_ctx=256), loaded(small_gpu)[model]["placement"]
    assert placement["gpu_layers"] == placement["layers"]
    assert placement["cpu_experts_size"] > 0
    assert_as_on_cpu(small_gpu, model, reply)


def test_the_kv_cache_grows_on_the_gpu(server):
    model, text = create_deep(server, 3), TEXT * 3
    ask(server, model, num_ctx=256)
    reply = ask(server, model, text, num_ctx=1024)
    assert f"{model}: the KV cache now holds" in server.log
    assert loaded(server)[model]["size_vram"] > 0
    assert_as_on_cpu(server, model, reply, text)


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_a_snapshot_comes_back_to_the_gpu(server, tmp_path, architecture):
    model = server.create_from(write_random_model(tmp_path / "model.gguf", architecture))
    ask(server, model, TEXT * 3)
    server.call("/api/generate", model=model, keep_alive=0)
    reply = ask(server, model, TEXT * 3)
    assert reply["prompt_eval_cached_count"] == reply["prompt_eval_count"] - 1
    assert loaded(server)[model]["size_vram"] > 0
    assert_as_on_cpu(server, model, reply, TEXT * 3)


def test_an_image_is_read_on_the_gpu(server, tmp_path):
    paths = tmp_path / "model.gguf", tmp_path / "projector.gguf"
    write_seeing_model(paths[0])
    write_projector(paths[1])
    files = {path.name: server.upload(path.read_bytes()) for path in paths}
    server.call("/api/create", model="seer:latest", files=files, template=BRACKETS)
    question = "What?", [base64.b64encode(image_file(1)).decode()]
    reply = ask(server, "seer:latest", *question)
    assert loaded(server)["seer:latest"]["size_vram"] > 0
    assert_as_on_cpu(server, "seer:latest", reply, *question)


def test_a_prompt_that_outgrows_the_gpu_moves_weights_to_ram(small_gpu):
    model, text = create_deep(small_gpu, 32), TEXT * 3
    ask(small_gpu, model, num_ctx=256)
    before = loaded(small_gpu)[model]["placement"]["gpu_layers"]
    reply = ask(small_gpu, model, text, num_ctx=8192)
    assert loaded(small_gpu)[model]["placement"]["gpu_layers"] < before
    assert_as_on_cpu(small_gpu, model, reply, text)


def test_a_device_that_refuses_its_memory_costs_only_a_warning(new_server, gpu):
    if not gpu[0].startswith("Vulkan"):
        pytest.skip("only Vulkan can be told to refuse allocations")
    server = new_server(GGML_VK_FORCE_MAX_BUFFER_SIZE="4096")
    model = create_deep(server, 6)
    reply = ask(server, model)
    assert any("CPU" in warning for warning in reply["warnings"])
    assert_as_on_cpu(server, model, reply)
