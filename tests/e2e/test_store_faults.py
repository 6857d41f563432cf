"""Kills, full disks, deletes and bad files: nothing is lost, and the retry works."""

import http.client
import json
import os
import shutil
import socket
import struct
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from tests.support.checkpoints import write_checkpoint, write_json
from tests.support.fake_hub import fake_hub
from tests.support.fake_registry import Reply, digest_of, fake_registry
from tests.support.harness import FOR_EVER, HELLO, HELLO_TEXT, eventually, running
from tests.support.odd_headers import INT32, UINT64, array, number, string, with_values
from tests.support.scripted_gguf import write_model

DISK_BYTES = 2**24


@pytest.fixture
def model_bytes(tmp_path):
    return write_model(tmp_path / "m.gguf", HELLO).read_bytes()


def leftovers(store):
    return [*store.rglob("*partial*"), *store.glob(".puna-scratch*")]


def test_a_kill_in_an_upload_and_in_a_pull_loses_nothing_and_leaves_nothing(tmp_path, model_bytes):
    """A kill in a create is in test_importing.py, and in a pull of a GGUF in tests/registry."""
    store, data = tmp_path / "models", model_bytes + bytes(2**20)
    write_checkpoint(tmp_path / "tiny")
    head = f"POST /api/blobs/{digest_of(data)} HTTP/1.1\r\nHost: localhost\r\n"
    with fake_hub({"me/tiny": tmp_path / "tiny"}) as hub:
        hub.cut_at["model.safetensors"] = 100_000
        with (
            running(tmp_path, HF_ENDPOINT=hub.url) as server,
            socket.create_connection(("127.0.0.1", server.port)) as upload,
            server.http.stream("POST", "/api/pull", json={"model": "hf.co/me/tiny"}) as pull,
        ):
            lines = map(json.loads, pull.iter_lines())
            upload.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data[:-1])
            kept, unused = server.create(), server.upload(b"never used")
            assert eventually(lambda: any(p.stat().st_size for p in store.glob("blobs/*partial")))
            next(line for line in lines if line.get("completed") == 100_000)
            server.process.kill()
        (record,) = store.glob(".puna-stray*")
        os.utime(record, (0, 0))  # its day has passed
        hub.cut_at.clear()
        hub.downloads.clear()
        with running(tmp_path, HF_ENDPOINT=hub.url) as server:
            assert eventually(lambda: not (leftovers(store) or record.exists()))
            for digest in (unused, digest_of(data)):
                assert server.http.head(f"/api/blobs/{digest}").status_code == 404
            assert server.names() == [kept]
            server.call("/api/create", model="again", files={"m.gguf": server.upload(data)})
            assert server.generate("again")["response"] == HELLO_TEXT
            server.call("/api/pull", model="hf.co/me/tiny")
            assert hub.downloads == [("model.safetensors", 100_000)]
            assert (leftovers(store), leftovers(tmp_path / "home")) == ([], [])


@pytest.fixture
def small_disk(tmp_path):
    """A tmpfs in the namespace of a process that only waits, which needs no root."""
    (place := tmp_path / "disk").mkdir()
    script = f'mount -t tmpfs -o size={DISK_BYTES} tmpfs "$0" && echo mounted && cat'
    if not shutil.which("unshare"):
        pytest.skip("a small disk needs Linux's unshare")
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, place]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        disk = Path(f"/proc/{holder.pid}/root{place}")
        is_usable = holder.stdout.readline() and os.access(disk, os.W_OK)
        if not (is_usable and shutil.disk_usage(disk).total == DISK_BYTES):
            pytest.skip("this user may not mount a small disk")
        yield disk


@contextmanager
def filled(disk, leaving=0):
    (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - leaving))
    yield
    (disk / "filler").unlink()


def upload_and_close(server, data, *, says_size):
    """As urllib does: it reads the answer only when all is sent."""
    with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        body = data if says_size else iter([data])
        connection.request("POST", f"/api/blobs/{digest_of(data)}", body, {"Connection": "close"})
        response = connection.getresponse()
        return response.status, response.read().decode()


def test_a_full_disk_is_named_and_costs_nothing(new_server, small_disk, model_bytes):
    store = small_disk / "models"
    server = new_server(OLLAMA_MODELS=str(store), PUNA_HOME=str(small_disk / "home"))
    model, spare = server.create(system="Old."), server.create(["Spare"])
    large = bytes(2**23)
    with fake_registry() as registry:
        remote = registry.publish("team/tiny:v1", model=model_bytes + bytes(2**16))
        requests = [
            ("/api/create", {"model": model, "from": model, "system": "New."}),
            ("/api/create", {"model": "small", "from": model, "quantize": "q8_0"}),
            ("/api/create", {"model": "child", "from": f"http://{remote}"}),
            ("/api/pull", {"model": remote, "insecure": True}),
            ("/api/copy", {"source": model, "destination": "copy"}),
        ]
        before = server.get("/api/tags")
        with filled(small_disk, leaving=2**16):
            for says_size, cause in ((True, "not enough disk space"), (False, "No space left")):
                status, error = upload_and_close(server, large, says_size=says_size)
                assert (status, cause in error, str(store) in error) == (500, True, True), error
        with filled(small_disk):
            for path, body in requests:
                error = server.error(500, path, **body)
                assert "not enough disk space" in error or "No space left" in error
                assert str(store) in error
            assert (server.get("/api/tags"), leftovers(store)) == (before, [])
            assert server.generate(model, "long " * 200)["response"] == HELLO_TEXT
            assert server.delete(spare).status_code == 200
        for path, body in requests:
            server.http.post(path, json=body | {"stream": False}).raise_for_status()
    assert upload_and_close(server, large, says_size=True)[0] == 201
    assert len(server.names()) == 5
    assert "Traceback" not in server.log


def test_a_model_that_is_deleted_in_a_reply_ends_it_and_can_be_made_again(server):
    name = server.create_endless()
    body = {"model": name, "prompt": "Hi", "options": FOR_EVER}
    with server.http.stream("POST", "/api/generate", json=body) as reply:
        lines = map(json.loads, reply.iter_lines())
        next(lines)
        assert server.delete(name).status_code == 200
        assert "not found" in server.error(404, "/api/generate", model=name, prompt="Hi")
        server.create(name=name)
        assert server.generate(name)["response"] == HELLO_TEXT
        assert all(next(lines)["response"] in ("tick", " tock ") for _ in range(50))
    assert eventually(lambda: server.names("/api/ps").count(name) == 1)


def test_a_base_that_cannot_be_pulled_has_the_status_of_the_cause(server):
    with fake_registry() as registry:
        base = {"model": "made", "from": "http://" + registry.publish("team/a:v1", license=b"MIT")}
        assert "no GGUF weights" in server.error(400, "/api/create", **base)
        for status, answer in ((404, 404), (404, 403), (502, Reply(503, {"Retry-After": 999}))):
            registry.faults["manifest"] = [answer]
            assert "could not be pulled" in server.error(status, "/api/create", **base)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"llama.context_length": number(2**63, UINT64)}, "context_length"),
        ({"llama.block_count": number(2**31)}, "died"),
        ({"tokenizer.ggml.model": string("unheard-of")}, "unheard-of"),
    ],
    ids=["refused", "aborts", "vocabulary"],
)
def test_a_header_that_only_llama_cpp_refuses_costs_one_clear_error(
    server, hello, tmp_path, values, cause
):
    path = write_model(tmp_path / "m.gguf", HELLO)
    path.write_bytes(with_values(path, values))
    model = server.create_from(path)
    assert server.call("/api/show", model=model)["tensors"]
    error = server.error(500, "/api/generate", model=model, prompt="Hi")
    assert f"{model} could not be loaded" in error
    assert cause in error
    assert model not in server.names("/api/ps")
    assert server.generate(hello)["response"] == HELLO_TEXT


def test_end_tokens_outside_the_vocabulary_are_harmless(server, tmp_path):
    path = write_model(tmp_path / "m.gguf", HELLO)
    listed = array(INT32, 2, struct.pack("<2i", -7, 2**31 - 1))
    path.write_bytes(with_values(path, {"tokenizer.ggml.eos_token_ids": listed}))
    model = server.create_from(path)
    assert server.generate(model)["response"] == HELLO_TEXT
    assert server.generate(model, format={"enum": [1]})["response"].strip() == "1"


def test_no_path_inside_a_file_or_a_manifest_is_followed(server, tmp_path):
    """Names, digests and keys of requests are in test_operations.py."""
    write_checkpoint(outside := tmp_path / "outside")
    files = {path.name: server.upload(path.read_bytes()) for path in outside.iterdir()}
    weights = files.pop("model.safetensors")
    for key in (f"{outside}/model.safetensors", "../../model.safetensors"):
        error = server.error(400, "/api/create", model="made", files=files | {key: weights})
        assert "not a path inside" in error
    index = {"weight_map": {"lm_head.weight": f"{outside}/model.safetensors"}}
    write_json(tmp_path / "index", index)
    files["model.safetensors.index.json"] = server.upload((tmp_path / "index").read_bytes())
    error = server.error(400, "/api/create", model="made", files=files | {"a.safetensors": weights})
    assert "not a safetensors file beside it" in error

    gguf = write_model(outside / "m.gguf", HELLO)
    with fake_registry() as registry:
        name = registry.publish("team/tiny:v1", model=gguf.read_bytes(), there=bytes(gguf))
        registry.manifests["team/tiny", "v1"] = registry.manifests["team/tiny", "v1"].replace(
            b"vnd.ollama.image.there", b"vnd.puna.weights.path.v1"
        )
        assert "no GGUF weights" in server.error(400, "/api/pull", model=name, insecure=True)
    assert not {"made:latest", name} & set(server.names())


def test_a_host_too_long_for_a_folder_is_a_400(server, hello):
    assert "host" in server.error(400, "/api/copy", source=hello, destination="h" * 300 + "/a/b")
