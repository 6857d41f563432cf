import os

import pytest

from tests.store.new_ollama import NewOllama
from tests.support.harness import BRACKETS, HELLO, HELLO_TEXT, running
from tests.support.scripted_gguf import write_model
from tests.support.splitting import write_split


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    (folder / "ggufs").mkdir()
    write_split(write_model(folder / "whole.gguf", HELLO), folder / "ggufs/Split-F32.gguf")
    with running(folder, PUNA_MODEL_DIRS=str(folder / "ggufs")) as server:
        yield server
        assert "Traceback" not in server.log, server.log


def test_a_split_gguf_is_listed_shown_and_run_where_it_lies(server):
    (listed,) = [each for each in server.get("/api/tags")["models"] if "Split" in each["name"]]
    assert (listed["name"], listed["details"]["family"]) == ("Split-F32:latest", "llama")
    shown = server.call("/api/show", model="split-f32")
    assert len(shown["tensors"]) == 12
    assert f"FROM {server.folder}/ggufs/Split-F32-00001-of-00003.gguf" in shown["modelfile"]
    assert server.chat("split-f32")["message"]["content"] == HELLO_TEXT
    assert "Split-F32:latest" in server.names("/api/ps")
    assert server.delete("split-f32").status_code == 400


def test_a_copy_and_a_child_of_a_file_share_its_worker_and_copy_no_weights(server):
    server.http.post("/api/copy", json={"source": "split-f32", "destination": "copy"})
    server.call("/api/create", model="child", template=BRACKETS, **{"from": "split-f32"})
    assert server.rendered("child") == "[user]Hi[assistant]"
    assert [server.generate(name)["response"] for name in ("copy", "child")] == [HELLO_TEXT] * 2
    assert len(server.children()) == 1
    assert sum(blob.stat().st_size for blob in server.folder.glob("models/blobs/*")) < 2000
    assert [server.delete(name).status_code for name in ("copy", "child")] == [200, 200]
    assert len(list(server.folder.glob("ggufs/Split*"))) == 3


def test_files_that_come_change_and_go_need_no_restart(server):
    path = server.folder / "ggufs/new.gguf"
    for reply in ("First", "Second"):
        write_model(server.folder / "draft", [reply]).replace(path)
        assert server.generate("new")["response"] == reply
    path.unlink()
    assert "not found" in server.error(404, "/api/generate", model="new", prompt="Hi")


def test_a_file_replaced_by_one_of_its_size_and_time_answers_with_the_new_weights(server):
    path, draft = server.folder / "ggufs/twin.gguf", server.folder / "draft"
    for reply, is_renamed in (("Apple", True), ("Lemon", False), ("Mango", True)):
        write_model(draft, [reply])
        assert not path.exists() or path.stat().st_size == draft.stat().st_size
        draft.replace(path) if is_renamed else path.write_bytes(draft.read_bytes())
        os.utime(path, (1000, 1000))
        if reply == "Apple":
            server.http.post("/api/copy", json={"source": "twin", "destination": "twin-copy"})
        assert [server.generate(name)["response"] for name in ("twin", "twin-copy")] == [reply] * 2


def test_a_split_gguf_in_ollamas_new_tree_runs_and_is_a_base_for_others(server):
    parts = [path.read_bytes() for path in sorted(server.folder.glob("ggufs/Split*"))]
    ollama = NewOllama(server.folder / "models")
    ollama.create("parts/latest", ollama.listing(ollama.manifest(*reversed(parts))))
    assert len(server.call("/api/show", model="parts")["tensors"]) == 12
    server.call("/api/create", model="heir", **{"from": "parts"})
    server.call("/api/create", model="joined", quantize="F32", **{"from": "parts"})
    assert server.delete("parts").status_code == 200
    assert [server.generate(name)["response"] for name in ("heir", "joined")] == [HELLO_TEXT] * 2
    assert server.delete("heir").status_code == 200
    assert not any(map(ollama.has, parts))
    assert list(server.folder.rglob("model-0*.gguf")) == []
