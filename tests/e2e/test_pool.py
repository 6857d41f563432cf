"""Who gets memory and a turn."""

import re
from concurrent.futures import ThreadPoolExecutor

from puna.messages.sizes import MIB
from tests.e2e.machines import GREEDY, create_deep, describe, loaded
from tests.support.harness import FOR_EVER, HELLO_TEXT, eventually

ONE_TOKEN = {"num_predict": 1}


def test_memory_evicts_the_idle_and_refuses_with_numbers_what_cannot_fit(new_server, tmp_path):
    server = new_server(PUNA_CACHE_RAM="1G", **describe(tmp_path, ram=530 * MIB))
    first, second, huge = (create_deep(server, blocks) for blocks in (128, 129, 400))
    assert "warnings" not in server.generate(first, options=ONE_TOKEN)
    assert "whatever PUNA_CACHE_RAM allows" in server.log

    error = server.error(500, "/api/generate", model=huge, prompt="Hi")
    sizes = re.search(r"system memory \((\S+) MiB\) than is available \((\S+) MiB\)", error)
    assert 400 * 1.17 + 256 < float(sizes[1]) < 400 * 1.17 + 256 + 20
    assert 430 < float(sizes[2]) < 530
    assert list(loaded(server)) == [first]

    server.generate(second, options=ONE_TOKEN)
    assert list(loaded(server)) == [second]
    assert f"unloading {first}: it made room for {second}" in server.log

    describe(tmp_path, ram=330 * MIB, swap=2**30)
    assert "relies on swap" in server.generate(first, options=ONE_TOKEN)["warnings"][0]


def test_a_model_in_constant_use_starves_no_other_and_is_cut_in_no_reply(new_server):
    server = new_server(OLLAMA_MAX_LOADED_MODELS="1")
    busy, other = server.create_endless(), server.create()
    with ThreadPoolExecutor(2) as clients:
        with server.silent_client(model=busy, stream=False, options=FOR_EVER):
            assert eventually(server.busy_slots)
            with server.silent_client(model=other):
                assert eventually(lambda: "will make room" in server.log)
            # Nobody is waiting any more, so the model is open again.
            assert server.generate(busy, options=ONE_TOKEN)["response"] == "tick"
            waiting = clients.submit(server.generate, other)
            assert eventually(lambda: server.log.count("will make room") == 2)
            later = clients.submit(server.generate, busy, options=ONE_TOKEN)
            assert not eventually(lambda: waiting.done() or later.done(), 0.3)
            assert server.busy_slots()
        assert (waiting.result()["response"], later.result()["response"]) == (HELLO_TEXT, "tick")
    assert re.findall(r"loaded (\S+) in", server.log) == [busy, other, busy]


def test_a_model_that_is_deleted_while_it_waits_for_room_is_not_found(new_server):
    server = new_server(OLLAMA_MAX_LOADED_MODELS="1")
    busy, other = server.create_endless(), server.create()
    with ThreadPoolExecutor(1) as clients:
        with server.silent_client(model=busy, stream=False, options=FOR_EVER):
            assert eventually(server.busy_slots)
            waiting = clients.submit(server.error, 404, "/api/generate", model=other, prompt="Hi")
            assert eventually(lambda: "will make room" in server.log)
            server.delete(other)
        assert "deleted or replaced" in waiting.result()


def test_a_spare_worker_takes_the_next_load_and_one_that_stalls_is_given_up(new_server):
    server = new_server(OLLAMA_LOAD_TIMEOUT="1s", OLLAMA_KV_CACHE_TYPE="Q8_0")
    model = create_deep(server, 16)
    assert eventually(lambda: "finds no GPU" in server.log)
    (spare,) = server.spares()
    assert (server.get("/health")["models"], loaded(server)) == ([], {})
    with server.silent_client(model=server.create_endless(), stream=False, options=FOR_EVER):
        assert eventually(server.busy_slots)
        assert (server.children(), server.spares()) == ([spare], [])

    (spare,) = eventually(server.spares)
    spare.suspend()
    assert "OLLAMA_LOAD_TIMEOUT" in server.error(500, "/api/generate", model=model, prompt="Hi")
    assert "warnings" not in server.generate(model, options=GREEDY)
    assert loaded(server)[model]["size"] < 20 * MIB  # 24 with an f16 cache
