"""Real llama.cpp on described GPUs. No test here has run a GPU's own backend."""

import re

import pytest

from puna.messages.sizes import MIB
from puna.pool.estimate import RESERVE_BYTES
from puna.pool.planner import GPU_MARGIN_BYTES
from tests.e2e.machines import GREEDY, create_deep, describe, loaded
from tests.support.harness import HELLO_TEXT

LONG = {"prompt": "a" * 5000, "raw": True, "options": GREEDY | {"num_ctx": 8192}}


def gpu(mib, **more):
    """A model of 16 blocks takes 24 MiB of one."""
    return {"size": GPU_MARGIN_BYTES + mib * MIB, **more}


def latest_gpus(server):
    return re.findall(r"on (GPU\d)", re.findall(r"as process \d+: (.*)", server.log)[-1])


def test_a_model_takes_one_gpu_if_it_can_and_else_more(new_server, tmp_path):
    server = new_server(**describe(tmp_path, gpus=[gpu(30), gpu(34)]))
    small, large = create_deep(server, 16), create_deep(server, 36)
    on_gpu = server.generate(small, options=GREEDY)
    assert latest_gpus(server) == ["GPU1"]
    assert not (tmp_path / f"GPU0.{server.children()[0].pid}").exists()  # no context there
    assert loaded(server)[small]["size"] == loaded(server)[small]["size_vram"] > 20 * MIB

    assert "warnings" not in server.generate(large, options=GREEDY)
    assert (latest_gpus(server), list(loaded(server))) == (["GPU0", "GPU1"], [large])

    server.generate(large, options=GREEDY | {"num_gpu": 0})
    assert loaded(server)[large]["size_vram"] == 0
    on_cpu = server.generate(small, options=GREEDY | {"num_gpu": 0})
    assert on_cpu["context"] == on_gpu["context"]


def test_the_overhead_is_kept_free_and_a_prompt_fails_only_if_ram_is_short(new_server, tmp_path):
    machine = describe(tmp_path, gpus=[gpu(116)])
    server = new_server(OLLAMA_GPU_OVERHEAD=str(100 * MIB), **machine)
    model = create_deep(server, 16)
    (warning,) = server.generate(model, options=GREEDY)["warnings"]
    assert re.match(r"Only (9|10) of 17 layers fit", warning)
    entry = loaded(server)[model]
    assert 14 * MIB < entry["size_vram"] <= 16 * MIB < entry["size"]

    (tmp_path / f"GPU0.{server.process.pid}").write_text(str(256 * MIB))  # another program's
    describe(tmp_path, gpus=[gpu(116)], ram=RESERVE_BYTES)
    error = server.error(500, "/api/generate", model=model, **LONG)
    assert "there is memory for only 4096" in error

    describe(tmp_path, gpus=[gpu(116)])
    assert server.generate(model, **LONG)["prompt_eval_count"] == 5001
    assert loaded(server)[model]["size_vram"] == 0


def test_models_spread_if_asked_and_an_idle_one_gives_way_to_a_cache(new_server, tmp_path):
    server = new_server(OLLAMA_SCHED_SPREAD="1", **describe(tmp_path, gpus=[gpu(100), gpu(100)]))
    idle, active = create_deep(server, 16), create_deep(server, 2)
    for model in (idle, active):
        server.generate(model, options=GREEDY)
        assert latest_gpus(server) == ["GPU0", "GPU1"]
    for name in ("GPU0", "GPU1"):  # another program takes all but the reserve
        free = gpu(100)["size"] - sum(int(f.read_text()) for f in tmp_path.glob(f"{name}.*"))
        (tmp_path / f"{name}.{server.process.pid}").write_text(str(free - RESERVE_BYTES))
    assert server.generate(active, **LONG)["prompt_eval_count"] == 5001
    assert list(loaded(server)) == [active]


def test_a_gpu_that_runs_out_gets_fewer_layers_and_the_reply_says_so(new_server, tmp_path):
    gpus = [gpu(500, real_size=20 * MIB)]
    server = new_server(**describe(tmp_path, gpus=gpus, fault="fatal allocation"))
    model = create_deep(server, 16)
    (warning,) = server.generate(model, options=GREEDY)["warnings"]
    assert "has 12 of 17 layers" in warning
    assert "out of memory" in warning
    assert warning in server.log
    assert 0 < loaded(server)[model]["size_vram"] <= 20 * MIB

    assert "out of memory" in server.error(500, "/api/generate", model=model, **LONG)
    assert "has 9 of 17 layers" in server.generate(model, options=GREEDY)["warnings"][0]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("driver", "old driver"), ("abort", "exit code 134"), ("context", "failed to initialize")],
)
def test_a_gpu_that_cannot_start_leaves_the_cpu_and_ps_says_so(new_server, tmp_path, fault, cause):
    server = new_server(**describe(tmp_path, gpus=[gpu(500)], fault=fault))
    model = server.create()
    reply = server.generate(model, options={"num_gpu": 33})
    (warning,) = reply["warnings"]
    assert (reply["response"], loaded(server)[model]["size_vram"]) == (HELLO_TEXT, 0)
    assert "runs on the CPU" in warning
    assert cause in warning
