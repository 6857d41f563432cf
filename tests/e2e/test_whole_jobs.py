"""Jobs that cross the command line, registries, imports, the store and the pool."""

import json
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import pytest

from puna.gguf.header import read_header
from puna.gguf.splits import read_whole_header
from puna.pool.placement import _weight_bytes
from tests.support.fake_registry import fake_registry
from tests.support.harness import HELLO, HELLO_TEXT, eventually, has_ended, running
from tests.support.ollama_ggufs import FOLDER, REQUEST, write_header
from tests.support.scripted_gguf import finish_gguf, write_model
from tests.support.splitting import write_split


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    (folder / "ggufs").mkdir()
    write_split(write_model(folder / "whole.gguf", HELLO), folder / "ggufs/split.gguf")
    shutil.copyfile(FOLDER / "gemma3-4b.gguf", folder / "ggufs/gemma.gguf")
    with running(folder, PUNA_MODEL_DIRS=str(folder / "ggufs"), HOME=str(folder)) as server:
        yield server
        assert "Traceback" not in server.log, server.log


def test_the_command_quantises_an_absent_base_pushes_it_and_runs_it_when_missing(server):
    modelfile = server.folder / "Modelfile"
    with fake_registry() as registry:
        base = registry.publish("team/tiny:v1", model=(server.folder / "whole.gguf").read_bytes())
        mine = f"{registry.host}/me/small:v1"
        assert "http:// in a FROM" in server.error(404, "/api/create", model=mine, **{"from": base})
        modelfile.write_text(f"FROM http://{base}")
        assert server.puna("create", mine, "-f", modelfile, "-q", "q8_0").stdout == "success\n"
        assert server.puna("push", "--insecure", mine).returncode == 0
        server.delete(mine).raise_for_status()
        assert server.puna("run", "--insecure", mine, "Hi").stdout.strip() == HELLO_TEXT
    assert server.call("/api/show", model=mine)["details"]["quantization_level"] == "Q8_0"


def test_the_modelfile_shown_for_a_split_gguf_brings_it_into_the_store(server):
    modelfile = server.folder / "Modelfile"
    modelfile.write_text(server.call("/api/show", model="split")["modelfile"])
    assert server.puna("create", "joined", "-f", modelfile).stdout == "success\n"
    assert server.chat("joined")["message"]["content"] == HELLO_TEXT


def test_a_split_gguf_is_given_the_room_of_the_whole_and_no_more(server):
    split = read_whole_header(server.folder / "ggufs/split-00001-of-00003.gguf")
    assert _weight_bytes(split) == _weight_bytes(read_header(server.folder / "whole.gguf"))


def test_a_model_in_ollamas_dialect_is_quantised_and_answers_alike(server):
    def top_logprobs(model):
        reply = server.generate(model, "hello", **REQUEST)
        return [entry["logprob"] for entry in reply["logprobs"][0]["top_logprobs"]]

    lines = server.stream("/api/create", model="small", quantize="q8_0", **{"from": "gemma"})
    assert lines[-1] == {"status": "success"}
    assert any("were translated" in line["status"] for line in lines)
    assert "vision" in server.call("/api/show", model="small")["capabilities"]
    assert server.call("/api/show", model="small")["details"]["quantization_level"] == "Q8_0"
    assert top_logprobs("small") == pytest.approx(top_logprobs("gemma"), abs=0.2)
    assert list(server.folder.glob("models/.puna-scratch*")) == []


@pytest.mark.parametrize(
    ("architecture", "cause"), [("mllama", "llama3.2-vision"), ("gptoss", "no matrix")]
)
def test_a_dialect_that_cannot_be_translated_is_not_quantised(server, architecture, cause):
    base = server.create_from(write_header(server.folder / "m.gguf", architecture, tensors=["x"]))
    assert cause in server.error(400, "/api/create", model="no", quantize="q8_0", **{"from": base})
    assert list(server.folder.glob("models/.puna-scratch*")) == []


def test_the_worker_that_counted_a_models_tokens_goes_with_the_model(new_server):
    server = new_server()
    model = server.create()
    (spare,) = eventually(server.spares)
    assert len(server.call("/tokenize", model=model, content="abc")["tokens"]) == 3
    server.delete(model).raise_for_status()
    assert has_ended(spare)


def test_a_shutdown_ends_each_pull_with_an_error_that_says_so(new_server):
    server = new_server()
    with fake_registry() as registry, ThreadPoolExecutor(1) as client:
        request = {"model": registry.publish("a/b:c", model=bytes(9000)), "insecure": True}
        registry.faults["storage"] = [registry.stall(1000)]
        folded = client.submit(server.error, 503, "/api/pull", **request)
        assert eventually(lambda: registry.requests("storage"))
        with server.http.stream("POST", "/api/pull", json=request) as response:
            server.process.terminate()
            last = json.loads(list(response.iter_lines())[-1])
        assert last["error"] == folded.result() == "the server is shutting down"
    server.process.wait()
    assert "Traceback" not in server.log


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_showing_a_large_vocabulary_leaves_the_server_small(server):
    def peak_kib():
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1])

    tokens = [f"Ġ世界{number}" for number in range(100_000)]
    writer = gguf.GGUFWriter(server.folder / "vocabulary.gguf", "llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([0.5, float("nan")])
    model = server.create_from(finish_gguf(writer))
    plain, before = server.call("/api/show", model=model), peak_kib()
    arrays = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.scores": [0.5, None]}
    shown = server.call("/api/show", model=model, verbose=True)
    assert shown == plain | {"model_info": plain["model_info"] | arrays}
    assert peak_kib() - before < 5000
