"""/api/create from safetensors, with `quantize`, and from the parts of a split GGUF."""

import json
import signal
from contextlib import contextmanager

import numpy as np
import pytest
from gguf import GGUFReader, GGUFWriter

from puna.store.manifests import PROJECTOR, WEIGHTS
from tests.support.checkpoints import QWEN3, edit_json, write_checkpoint
from tests.support.harness import HELLO, HELLO_TEXT, eventually, has_ended
from tests.support.results import read_gguf
from tests.support.scripted_gguf import finish_gguf, write_model


def upload_folder(server, folder):
    return {path.name: server.upload(path.read_bytes()) for path in sorted(folder.iterdir())}


def level(server, name):
    return server.call("/api/show", model=name)["details"]["quantization_level"]


def layers_of(server, name):
    manifest = server.folder / f"models/manifests/registry.ollama.ai/library/{name}/latest"
    return json.loads(manifest.read_text())["layers"]


def weights_of(server, name):
    (layer,) = (layer for layer in layers_of(server, name) if layer["mediaType"] == WEIGHTS)
    path = server.folder / "models/blobs" / layer["digest"].replace(":", "-")
    assert path.stat().st_size == layer["size"]
    return path


def leftovers(server):
    return [*(server.folder / "models").glob(".puna-scratch*"), *server.children("convert.main")]


def rewritten(folder, *, alignment=None, **splitting):
    """The model that says hello, as llama.cpp's library writes it with these settings."""
    reader = GGUFReader(write_model(folder / "whole.gguf", HELLO))
    (folder / "parts").mkdir()
    writer = GGUFWriter(folder / "parts/hello.gguf", "llama", **splitting)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, np.array(tensor.data))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "parts"


@pytest.fixture(scope="module")
def checkpoint(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    write_checkpoint(folder, **QWEN3, shards=2, hidden_size=256, intermediate_size=256)
    return upload_folder(server, folder)


def test_a_checkpoint_becomes_a_sixteen_bit_model_that_runs(server, checkpoint):
    *work, written, last = server.stream("/api/create", model="whole", files=checkpoint)
    assert (written, last) == ({"status": "writing manifest"}, {"status": "success"})
    bar = [line for line in work if "digest" in line]
    assert bar[-1]["completed"] == bar[-1]["total"] > 0
    details = server.call("/api/show", model="whole")["details"]
    assert (details["family"], details["quantization_level"]) == ("qwen3", "F16")
    assert server.chat("whole", options={"num_predict": 3})["eval_count"] > 0
    assert leftovers(server) == []


def test_a_checkpoint_is_quantised_on_request(server, checkpoint):
    lines = server.stream("/api/create", model="small", files=checkpoint, quantize="q4_K_M")
    bars = {line["digest"]: line["status"] for line in lines if "digest" in line}
    assert list(bars.values()) == ["converting to GGUF", "quantizing to Q4_K_M"]
    assert level(server, "small") == "Q4_K_M"
    assert read_gguf(weights_of(server, "small")).types["blk.0.attn_q.weight"] == "Q4_K"


def test_a_checkpoint_without_a_template_says_how_to_add_one(server, tmp_path):
    write_checkpoint(tmp_path, tokenizer="sentencepiece")
    lines = server.stream("/api/create", model="bare", files=upload_folder(server, tmp_path))
    assert any("chat_template.jinja" in line["status"] for line in lines)


def test_another_architecture_is_a_400_that_names_it_and_the_way_out(server, tmp_path):
    write_checkpoint(tmp_path)
    edit_json(tmp_path / "config.json", architectures=["FalconForCausalLM"])
    files = upload_folder(server, tmp_path)
    error = server.error(400, "/api/create", model="falcon", files=files, stream=True)
    assert "FalconForCausalLM" in error
    assert "convert_hf_to_gguf.py" in error
    assert "falcon:latest" not in server.names()
    assert leftovers(server) == []


def test_a_stored_model_is_quantised_and_keeps_all_else(server):
    base = server.create(system="Be brief.", parameters={"top_k": 3})
    server.call("/api/create", model="eight", quantization="Q8_0", **{"from": base})
    shown = server.call("/api/show", model="eight")
    assert (shown["system"], shown["parameters"].split()) == ("Be brief.", ["top_k", "3"])
    assert (level(server, base), level(server, "eight")) == ("F32", "Q8_0")
    assert server.chat("eight")["message"]["content"] == HELLO_TEXT

    server.call("/api/create", model="same", quantize="q8_0", **{"from": "eight"})
    assert weights_of(server, "same") == weights_of(server, "eight")
    error = server.error(400, "/api/create", model="four", quantize="q4_0", **{"from": "eight"})
    assert "only supported for F16, BF16 and F32 models, and this one is Q8_0" in error


def test_a_projector_stays_as_it_is_beside_quantised_weights(server, tmp_path):
    write_model(tmp_path / "hello.gguf", HELLO)
    finish_gguf(GGUFWriter(tmp_path / "projector.gguf", "clip"))
    files = upload_folder(server, tmp_path)
    server.call("/api/create", model="seeing", files=files, quantize="q8_0")
    digests = {layer["mediaType"]: layer["digest"] for layer in layers_of(server, "seeing")}
    assert digests[PROJECTOR] == files["projector.gguf"]
    assert level(server, "seeing") == "Q8_0"


def test_an_unknown_quantisation_gets_the_list(server, hello):
    error = server.error(400, "/api/create", model="odd", quantize="latest", **{"from": hello})
    assert error.startswith("quantize: unsupported quantization type 'latest'")
    assert "Q4_K_M" in error


def test_an_uploaded_gguf_with_its_own_alignment_is_quantised(server, tmp_path):
    files = upload_folder(server, rewritten(tmp_path, alignment=4096))
    server.call("/api/create", model="aligned", files=files, quantize="q8_0")
    assert level(server, "aligned") == "Q8_0"
    assert server.chat("aligned")["message"]["content"] == HELLO_TEXT


@pytest.mark.parametrize(("quantize", "small_first_shard"), [("", False), ("q8_0", True)])
def test_the_parts_of_a_split_gguf_become_one_file(server, tmp_path, quantize, small_first_shard):
    parts = rewritten(tmp_path, split_max_tensors=5, small_first_shard=small_first_shard)
    files = dict(reversed(upload_folder(server, parts).items()))
    server.call("/api/create", model="joined", files=files, quantize=quantize)
    joined, whole = read_gguf(weights_of(server, "joined")), read_gguf(tmp_path / "whole.gguf")
    assert not any(key.startswith("split.") for key in joined.metadata)
    assert level(server, "joined") == (quantize.upper() or "F32")
    for name, values in whole.tensors.items():
        np.testing.assert_allclose(joined.tensors[name], values, rtol=0.01 if quantize else 0)
    assert server.chat("joined")["message"]["content"] == HELLO_TEXT


def test_a_missing_part_is_named(server, tmp_path):
    files = upload_folder(server, rewritten(tmp_path, split_max_tensors=5))
    del files["hello-00002-of-00003.gguf"]
    error = server.error(400, "/api/create", model="holed", files=files)
    assert "split into 3 parts" in error
    assert "numbered 1, 3" in error


def test_json_files_beside_a_gguf_are_named_and_left_out(server, tmp_path):
    write_model(tmp_path / "hello.gguf", HELLO)
    (tmp_path / "config.json").write_text("{}")
    lines = server.stream("/api/create", model="beside", files=upload_folder(server, tmp_path))
    assert lines[0]["status"].endswith("are not used: 'config.json'")
    assert server.chat("beside")["message"]["content"] == HELLO_TEXT


def test_files_beside_a_base_that_are_no_projector_are_named_and_left_out(server, hello):
    files = {"a.gguf": server.upload(b"other weights"), "mmproj.gguf": f"sha256:{'0' * 64}"}
    lines = server.stream("/api/create", model="based", files=files, **{"from": hello})
    assert lines[0]["status"].endswith("are not used: 'a.gguf', 'mmproj.gguf'")


def test_a_fault_in_a_create_names_the_creates_own_field(server, hello, tmp_path):
    digest = server.upload(write_model(tmp_path / "hello.gguf", HELLO).read_bytes())
    for fields, start in (
        ({"from": hello, "parameters": {"top_k": "many"}}, "parameters.top_k: must be"),
        ({"from": hello, "files": {"a.gguf": "none"}}, "files: invalid digest"),
        ({"files": {"../a.gguf": digest}}, "files: '../a.gguf' is not a path inside"),
        ({"files": {"/a.gguf": digest}}, "files: '/a.gguf' is not a path inside"),
    ):
        assert server.error(400, "/api/create", model="faulty", **fields).startswith(start)


def test_a_base_that_has_lost_its_weights_is_blamed(server):
    server.create(["Lost"], name="lost")
    weights_of(server, "lost").unlink()
    error = server.error(404, "/api/create", model="orphan", **{"from": "lost"})
    assert error.startswith("from: the files of 'lost' are gone")


def test_pytorch_pickles_are_refused_with_the_way_out(server):
    files = {"config.json": server.upload(b"{}"), "pytorch_model.bin": server.upload(b"PK\3\4")}
    assert "as safetensors" in server.error(400, "/api/create", model="pickled", files=files)


@contextmanager
def unfinished_creation(server, folder):
    """Gives the child, stopped early in its work, and the rest of the stream."""
    write_checkpoint(folder, hidden_size=512, intermediate_size=2048)
    body = {"model": "unfinished", "files": upload_folder(server, folder), "quantize": "iq4_xs"}
    with server.http.stream("POST", "/api/create", json=body) as response:
        lines = response.iter_lines()
        next(lines)
        (child,) = server.children("convert.main")
        child.suspend()
        assert list((server.folder / "models").glob(".puna-scratch*/*"))
        yield child, lines


def test_a_client_that_leaves_stops_the_work_and_leaves_nothing(server, tmp_path):
    with unfinished_creation(server, tmp_path) as (child, _):
        blobs = set((server.folder / "models/blobs").iterdir())
    assert eventually(lambda: has_ended(child) and not leftovers(server))
    assert set((server.folder / "models/blobs").iterdir()) == blobs
    assert "unfinished:latest" not in server.names()


def test_a_conversion_that_is_killed_says_so_and_leaves_nothing(server, tmp_path):
    with unfinished_creation(server, tmp_path) as (child, lines):
        child.kill()
        assert "the creation of unfinished:latest died" in json.loads(list(lines)[-1])["error"]
    assert leftovers(server) == []


def test_what_a_killed_server_left_goes_at_the_next_start(new_server, tmp_path):
    killed = new_server()
    with unfinished_creation(killed, tmp_path / "checkpoint") as (child, _):
        killed.process.send_signal(signal.SIGKILL)
        killed.process.wait()
        child.resume()
    assert eventually(lambda: has_ended(child))
    restarted = new_server()
    assert (leftovers(restarted), restarted.names()) == ([], [])
