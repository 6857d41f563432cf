import hashlib
import json

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.fake_hub import fake_hub
from tests.support.harness import BRACKETS, HELLO_TEXT, user
from tests.support.ollama_ggufs import write_header
from tests.support.scripted_gguf import CHATML, write_model


def test_the_root_and_the_version_are_what_clients_probe_for(server):
    assert server.http.get("/").text == "Ollama is running"
    assert server.get("/api/version") == {"version": "0.33.0"}
    assert server.http.head("/api/tags").status_code == 200
    assert (server.http.get("/nope").status_code, server.http.get("/api/chat").status_code) == (
        404,
        405,
    )


def test_a_model_is_stored_in_ollamas_layout_and_deleted_with_its_blobs(new_server):
    server = new_server()
    server.create(name="Team/Tiny:v1", system="Be brief.")
    store = server.folder / "models"
    manifest = (store / "manifests/registry.ollama.ai/Team/Tiny/v1").read_bytes()
    kinds = [layer["mediaType"] for layer in json.loads(manifest)["layers"]]
    assert kinds == ["application/vnd.ollama.image.model", "application/vnd.ollama.image.system"]
    (listed,) = server.get("/api/tags")["models"]
    assert (listed["name"], listed["digest"]) == (
        "Team/Tiny:v1",
        hashlib.sha256(manifest).hexdigest(),
    )
    assert listed["size"] == sum(blob.stat().st_size for blob in (store / "blobs").iterdir())
    assert server.generate("team/tiny:V1")["response"] == HELLO_TEXT
    assert server.delete("team/tiny:v1").status_code == 200
    assert (list((store / "blobs").iterdir()), server.names("/api/ps")) == ([], [])
    assert "not found" in server.error(404, "/api/generate", model="team/tiny:V1", prompt="Hi")


def test_show_describes_the_weights_and_the_template_in_use(server, hello):
    shown = server.call("/api/show", model=hello)
    assert (shown["template"], shown["template_source"]) == (CHATML, "gguf")
    assert shown["model_info"]["llama.context_length"] == 2048
    assert shown["model_info"]["tokenizer.ggml.tokens"] is None
    assert (shown["details"]["family"], shown["details"]["quantization_level"]) == ("llama", "F32")
    assert "warnings" not in shown
    verbose = server.call("/api/show", model=hello, verbose=True)
    assert "Hello" in verbose["model_info"]["tokenizer.ggml.tokens"]


def test_a_child_inherits_what_it_does_not_override_and_a_request_overrides_both(server):
    parent = server.create(
        template=BRACKETS, system="Old.", parameters={"num_predict": 1, "stop": ["!"]}
    )
    server.call("/api/create", model="child", parameters={"num_predict": 2}, **{"from": parent})
    assert server.rendered("child") == "[system]Old.[user]Hi[assistant]"
    assert server.generate("child")["response"] == "Hello,"
    assert server.generate("child", options={"num_predict": 9})["response"] == "Hello, world"
    assert server.call("/api/show", model="child")["details"]["parent_model"] == parent
    assert {each["details"]["parent_model"] for each in server.get("/api/tags")["models"]} == {""}


def test_creating_a_name_again_replaces_a_loaded_model_and_a_copy_outlives_it(server):
    model = server.create(["First"])
    server.generate(model)
    server.http.post("/api/copy", json={"source": model, "destination": "kept"}).raise_for_status()
    server.create(["Second"], name=model)
    assert [server.generate(name)["response"] for name in (model, "kept")] == ["Second", "First"]


def test_a_blob_under_the_wrong_digest_is_refused_and_leaves_nothing(new_server):
    server = new_server()
    response = server.http.post(f"/api/blobs/sha256:{'0' * 64}", content=b"other")
    assert (response.status_code, "digest mismatch" in response.text) == (400, True)
    assert list((server.folder / "models/blobs").iterdir()) == []


def test_a_create_from_a_bad_file_names_it_and_leaves_no_model(server, tmp_path):
    whole = write_model(tmp_path / "m.gguf", ["Hi"]).read_bytes()
    for data, fault in ((b"text " * 9, "is not a GGUF"), (whole[:-100], "is truncated")):
        files = {"my.gguf": server.upload(data)}
        assert f"'my.gguf' {fault}" in server.error(400, "/api/create", model="bad", files=files)
    assert "bad:latest" not in server.names()


def test_a_delete_between_an_upload_and_its_create_loses_nothing(server, tmp_path):
    path = write_model(tmp_path / "m.gguf", ["Shared"])
    old = server.create_from(path)
    digest = server.upload(path.read_bytes())
    server.delete(old)
    server.call("/api/create", model="new", files={"m.gguf": digest})
    assert server.generate("new")["response"] == "Shared"
    server.delete("new")
    assert server.http.head(f"/api/blobs/{digest}").status_code == 404


def test_weights_that_were_damaged_in_the_store_are_named_with_the_way_out(server, tmp_path):
    path = write_model(tmp_path / "m.gguf", ["Damaged"])
    model, data = server.create_from(path), path.read_bytes()
    blob = server.folder / f"models/blobs/sha256-{hashlib.sha256(data).hexdigest()}"
    blob.write_bytes(data[:-100])
    error = server.error(500, "/api/generate", model=model, prompt="Hi")
    assert all(part in error for part in (model, "is truncated", "remove the model"))
    server.delete(model)
    assert server.call("/api/show", model=server.create_from(path))["tensors"]


def test_show_describes_a_projector_too(server, tmp_path):
    model, projector = tmp_path / "m.gguf", tmp_path / "p.gguf"
    write_model(model, ["Seeing"])
    write_header(projector, "clip", ["vision.block_count"], ["v.x"])
    files = {path.name: server.upload(path.read_bytes()) for path in (model, projector)}
    server.call("/api/create", model="seeing", files=files)
    shown = server.call("/api/show", model="seeing")
    assert shown["projector_info"]["clip.vision.block_count"] == 1
    assert shown["modelfile"].count("\nFROM ") == 2


@pytest.fixture
def hub(tmp_path):
    write_checkpoint(tmp_path / "checkpoint")
    with fake_hub({"me/Tiny": tmp_path / "checkpoint"}) as hub:
        yield hub


def test_a_pull_shows_progress_and_gives_a_model_that_runs(new_server, hub):
    server = new_server(HF_ENDPOINT=hub.url)
    lines = server.stream("/api/pull", model="hf.co/me/Tiny")
    assert (lines[0], lines[-1]) == ({"status": "pulling manifest"}, {"status": "success"})
    assert any(line["completed"] == line["total"] for line in lines if "digest" in line)
    server.call("/api/pull", model="hf.co/me/Tiny:f16")
    levels = {
        m["name"]: m["details"]["quantization_level"] for m in server.get("/api/tags")["models"]
    }
    assert levels == {"hf.co/me/Tiny:latest": "Q8_0", "hf.co/me/Tiny:f16": "F16"}
    assert server.chat("hf.co/me/tiny", user("Hi"), options={"num_predict": 3})["eval_count"] > 0
    assert not any(path.is_dir() for path in (server.folder / "home/pulls").iterdir())


def test_a_second_pull_downloads_nothing_and_a_restart_needs_no_hub(new_server, hub):
    first = new_server("--pull", "hf.co/me/Tiny", HF_ENDPOINT=hub.url)
    hub.downloads.clear()
    assert first.call("/api/pull", model="hf.co/me/Tiny") == {"status": "success"}
    assert hub.downloads == []
    hub.repos.clear()
    assert new_server("--pull", "hf.co/me/Tiny", HF_ENDPOINT=hub.url).names() == [
        "hf.co/me/Tiny:latest"
    ]


def test_a_pull_that_cannot_work_says_why(new_server, hub):
    server = new_server(HF_ENDPOINT=hub.url)
    assert "not found" in server.stream("/api/pull", model="hf.co/me/other")[-1]["error"]
    assert "Q8_0" in server.error(400, "/api/pull", model="hf.co/me/Tiny:Q9")
    assert server.names() == []
