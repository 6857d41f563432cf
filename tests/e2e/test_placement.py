"""Experts in RAM, paging, and weights that move for a long prompt, on described machines."""

import base64
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from puna.messages.sizes import MIB
from puna.pool.estimate import RESERVE_BYTES
from tests.e2e.machines import GREEDY, create_deep, describe, loaded
from tests.support.attachments import image_file, write_projector, write_seeing_model
from tests.support.harness import eventually

LONG = {"prompt": "a" * 5000, "raw": True, "options": GREEDY}
MOVED = "A long context outgrew the GPU's memory"


def with_gpus(folder, *mibs, **more):
    """A growing cache may use the part of the margin above the reserve, so there is none here."""
    gpus = [{"size": RESERVE_BYTES + int(mib * MIB), **more} for mib in mibs]
    return describe(folder, gpus=gpus, gpu_margin=RESERVE_BYTES)


def placement(server, model):
    return loaded(server)[model]["placement"]


def test_a_prompt_that_outgrows_the_gpu_moves_weights_and_a_running_reply_goes_on(
    new_server, tmp_path
):
    server = new_server(**with_gpus(tmp_path, 11))
    model = create_deep(server, 4)
    endless = {"temperature": 0, "num_predict": 1500, "logit_bias": {"2": False}}
    assert "warnings" not in server.generate(model, options=GREEDY)
    assert loaded(server)[model]["context_length"] == 8192
    worker = server.worker_of(model).pid

    with ThreadPoolExecutor(1) as client:
        running = client.submit(server.generate, model, options=endless)
        assert eventually(server.busy_slots)
        long = server.generate(model, **LONG)
    assert (running.result()["eval_count"], long["prompt_eval_count"]) == (1500, 5001)
    assert MOVED in running.result()["warnings"][-1]
    assert MOVED in long["warnings"][0]
    assert server.worker_of(model).pid == worker
    assert placement(server, model)["gpu_layers"] < 5

    on_cpu = {"num_gpu": 0, "prompt_cache": "off"}
    expected = server.generate(model, options=endless | on_cpu)
    assert running.result()["context"] == expected["context"]
    expected = server.generate(model, **LONG | {"options": GREEDY | on_cpu})
    assert long["response"] == expected["response"]


def test_a_long_prompt_spreads_a_model_over_a_second_gpu_before_it_uses_ram(new_server, tmp_path):
    server = new_server(**with_gpus(tmp_path, 22, 21))
    model = create_deep(server, 14)
    server.generate(model, options=GREEDY)
    assert [gpu["name"] for gpu in placement(server, model)["gpus"]] == ["GPU0"]
    assert "warnings" not in server.generate(model, **LONG | {"prompt": "a" * 4400})
    assert [gpu["name"] for gpu in placement(server, model)["gpus"]] == ["GPU0", "GPU1"]
    assert loaded(server)[model]["size_vram"] == loaded(server)[model]["size"]


def test_two_gpus_compute_a_batch_in_parts_and_agree_with_the_cpu(new_server, tmp_path):
    server = new_server(OLLAMA_SCHED_SPREAD="1", **with_gpus(tmp_path, 99, 99))
    model = create_deep(server, 4, architecture="gemma2")  # The parts recycle its window's cells.
    question = {"prompt": "Hello there! " * 200, "raw": True, "logprobs": True}
    replies = [
        server.generate(model, options=GREEDY | {"prompt_cache": "off", **more}, **question)
        for more in ({}, {"num_gpu": 0})
    ]
    on_gpus, on_cpu = ([each["logprob"] for each in reply["logprobs"]] for reply in replies)
    assert re.search(r"loaded .* on GPU0, .* on GPU1", server.log)
    assert on_gpus == pytest.approx(on_cpu, abs=0.01)


def test_a_gpu_with_less_room_than_it_says_gives_up_weights_for_a_long_prompt(new_server, tmp_path):
    server = new_server(**with_gpus(tmp_path, 500, real_size=14 * MIB))
    model = create_deep(server, 4)
    assert "warnings" not in server.generate(model, options=GREEDY)
    reply = server.generate(model, **LONG)
    assert reply["prompt_eval_count"] == 5001
    assert MOVED in reply["warnings"][0]


def test_a_projector_stays_on_the_gpu_and_reads_images_after_the_weights_have_moved(
    new_server, tmp_path
):
    server = new_server(**with_gpus(tmp_path, 8.5))
    paths = write_seeing_model(tmp_path / "model.gguf"), write_projector(tmp_path / "mmproj.gguf")
    files = {path.name: server.upload(path.read_bytes()) for path in paths}
    server.call("/api/create", model="seer", files=files)
    image = base64.b64encode(image_file(1)).decode()
    question = {"images": [image], "options": GREEDY | {"prompt_cache": "off"}}
    before = server.generate("seer", **question)
    assert "warnings" not in before
    assert MOVED in server.generate("seer", **LONG)["warnings"][0]
    assert server.generate("seer", **question)["context"] == before["context"]
    assert placement(server, "seer:latest")["gpus"][0]["size"] >= paths[1].stat().st_size


def test_experts_leave_the_gpu_before_attention_does_and_ps_says_so(new_server, tmp_path):
    server = new_server(**with_gpus(tmp_path, 40))
    model = create_deep(server, 4, experts=256)  # Each of its 12 matrices of experts has 4 MiB.
    reply = server.generate(model, "Hello there! " * 9, options=GREEDY)
    assert re.match(r"\S+ MiB of experts do not fit in GPU memory", reply["warnings"][0])
    entry, placed = loaded(server)[model], placement(server, model)
    assert (placed["gpu_layers"], placed["layers"], placed["paged"]) == (5, 5, False)
    assert 32 * MIB < entry["size_vram"] == placed["gpus"][0]["size"] <= 40 * MIB
    assert 0 < placed["cpu_experts_size"] <= entry["size"] - entry["size_vram"]
    assert re.search(r"5/5 layers on GPU0, \d+ MB of experts in RAM", server.puna("ps").stdout)

    assert MOVED in server.generate(model, **LONG)["warnings"][-1]
    assert placement(server, model)["cpu_experts_size"] > placed["cpu_experts_size"]
    assert placement(server, model)["gpu_layers"] == 5

    on_cpu = GREEDY | {"num_gpu": 0, "prompt_cache": "off"}
    assert (
        server.generate(model, "Hello there! " * 9, options=on_cpu)["context"] == reply["context"]
    )


def test_a_sparse_model_larger_than_ram_runs_from_its_file(new_server, tmp_path):
    server = new_server(**describe(tmp_path, ram=RESERVE_BYTES + 160 * MIB))
    model = create_deep(server, 8, experts=512)  # Its experts take 192 MiB.
    refused = {"model": model, "prompt": "Hi", "options": {"use_mmap": False}}
    assert "requires more system memory" in server.error(500, "/api/generate", **refused)
    reply = server.generate(model, options=GREEDY)
    assert (reply["eval_count"], placement(server, model)["paged"]) == (6, True)
    assert loaded(server)[model]["context_length"] == 8192  # The experts leave the cache its room.
    assert "are paged from its file" in reply["warnings"][0]
    assert "201 MB of experts paged from disk" in server.puna("ps").stdout


def test_a_mac_loads_what_its_budget_holds_however_little_it_calls_available(new_server, tmp_path):
    server = new_server(**describe(tmp_path, ram=MIB, mac_ram=RESERVE_BYTES + 40 * MIB))
    first, second, small = (create_deep(server, blocks) for blocks in (16, 17, 2))
    for model in (first, small, second):
        assert "warnings" not in server.generate(model, options=GREEDY)
    assert set(loaded(server)) == {small, second}
