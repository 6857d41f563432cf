"""A server as an operator runs it: with a key in a file, a JSON log, and a model to pull."""

import json
import re
import socket
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection

import anthropic
import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from puna.cli.client import connect
from puna.errors import PunaError
from tests.support.checkpoints import write_checkpoint
from tests.support.fake_hub import fake_hub
from tests.support.fake_registry import digest_of, fake_registry
from tests.support.harness import (
    FOR_EVER,
    HELLO_TEXT,
    environment,
    eventually,
    running,
    system,
    user,
)

KEY = "open sesame-4711"
PRIVATE = "my-diagnosis"
PAGE = {"Origin": "http://localhost:3000"}
PULLED = "hf.co/me/Tiny:latest"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("operated")
    (folder / "key").write_bytes(f"{KEY}\r\n".encode("utf-16"))
    write_checkpoint(folder / "checkpoint")
    with (
        fake_hub({"me/Tiny": folder / "checkpoint"}) as hub,
        running(
            folder,
            PUNA_API_KEY_FILE=str(folder / "key"),
            PUNA_API_KEY=KEY,
            PUNA_LOG_FORMAT="json",
            PUNA_PULL=f"not//a-name, {PULLED}",
            HF_ENDPOINT=hub.url,
            OLLAMA_DEBUG="1",
            OLLAMA_NUM_PARALLEL="1",
        ) as server,
    ):
        server.http.headers["Authorization"] = f"Bearer {KEY}"
        yield server
    assert all({"time", "level", "logger", "message"} <= line.keys() for line in logged(server))
    assert not re.search(f"sesame|{PRIVATE}|Traceback", server.log)


@pytest.fixture(scope="module")
def stranger(server):
    with httpx.Client(base_url=server.http.base_url, trust_env=False) as http:
        yield http


@pytest.fixture(scope="module")
def endless(server):
    return server.create_endless()


def logged(server, **fields):
    lines = map(json.loads, server.log.split("\n")[:-1])
    return [line for line in lines if fields.items() <= line.items()]


def own_line(server, request_id):
    (line,) = eventually(lambda: [x for x in logged(server, request_id=request_id) if "path" in x])
    return line


def measured(server, **labels):
    """Each series that has these labels, by its name and the values of its other labels."""
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {
        " ".join([sample.name, *(v for k, v in sample.labels.items() if k not in labels)]): (
            sample.value
        )
        for family in families
        for sample in family.samples
        if labels.items() <= sample.labels.items()
    }


def test_puna_pull_gets_what_it_can_before_the_first_answer_and_names_the_rest(server):
    assert PULLED in server.names()
    assert "not//a-name (PUNA_PULL) was not pulled" in logged(server, level="error")[0]["message"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": f"bearer  {KEY}"}, 200),
        ({"X-Api-Key": KEY}, 200),
        ({"Authorization": "Bearer unused", "x-api-key": KEY}, 200),
        ({"Authorization": f"Bearer {KEY}", "x-api-key": "unused"}, 200),
        ({"Authorization": f"Bearer {KEY[:-1]}"}, 401),
        ({"Authorization": f"Bearer {KEY}1"}, 401),
        ({"Authorization": f"Basic {KEY}"}, 401),
        ({"Authorization": "Bearer", "x-api-key": ""}, 401),
        ({"x-api-key": "clé".encode()}, 401),
    ],
)
def test_the_key_comes_as_a_bearer_token_or_in_its_own_header(stranger, headers, status):
    assert stranger.get("/api/tags", headers=headers).status_code == status


def test_only_three_routes_are_open(stranger):
    for path in ("/", "/health", "/api/version"):
        assert stranger.get(path).status_code == stranger.head(path).status_code == 200
    for path in ("/api/tags", "/metrics", "/slots", "/nowhere", "/health/%2e%2e/api/ps"):
        for method in ("GET", "HEAD", "POST", "DELETE", "OPTIONS"):
            response = stranger.request(method, path, params={"key": KEY})
            assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")


def test_a_page_that_a_proxy_serves_under_the_apis_own_name_is_let_in(server):
    def status(origin, host):
        return server.http.get("/api/ps", headers={"Origin": origin, "Host": host}).status_code

    assert status("https://box.local", "box.local") == 200
    assert status("https://other.local", "box.local") == 403
    assert status("https://site.example", "site.example") == 403


def test_each_client_understands_its_refusal(stranger):
    assert "needs an API key" in stranger.post("/api/chat").json()["error"]
    url = str(stranger.base_url)
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="wrong")
    with client, pytest.raises(openai.AuthenticationError) as refusal:
        client.models.list()
    assert (refusal.value.code, len(refusal.value.request_id)) == ("invalid_api_key", 16)
    client = anthropic.Anthropic(base_url=url, api_key="wrong")
    with client, pytest.raises(anthropic.AuthenticationError) as refusal:
        client.messages.count_tokens(model="m", messages=[])
    assert refusal.value.body["error"]["type"] == "authentication_error"
    assert len(refusal.value.request_id) == 16


def test_a_page_may_ask_first_without_the_key_and_can_read_a_refusal(server, stranger):
    asking = PAGE | {"Access-Control-Request-Headers": "authorization"}
    preflight = stranger.options("/api/chat", headers=asking)
    assert preflight.status_code == 204
    assert preflight.headers["access-control-allow-headers"] == "authorization"
    refusal = stranger.post("/api/chat", headers=PAGE)
    assert refusal.status_code == 401
    assert refusal.headers["access-control-allow-origin"] == PAGE["Origin"]
    assert server.http.get("/api/ps", headers={"Origin": "http://site.example"}).status_code == 403


def test_the_command_line_sends_the_key_or_says_where_it_goes(server, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{server.port}")
    with connect() as client, pytest.raises(PunaError, match="needs an API key; set PUNA_API_KEY"):
        client.has_blob(digest_of(b""))
    monkeypatch.setenv("PUNA_API_KEY_FILE", str(server.folder / "key"))
    with connect() as client:
        assert client.get("/api/tags")["models"]


def test_no_child_inherits_the_key(server):
    (sandbox,) = server.children("sandbox.main")
    assert "PUNA_API_KEY" not in sandbox.environ()


def test_a_request_has_one_line_and_its_id_is_on_those_that_it_causes(server, hello):
    body = {"model": hello, "messages": [user(PRIVATE)], "options": {"colour": 1}}
    response = server.http.post("/api/chat", json=body)
    request_id, last = response.headers["x-request-id"], json.loads(response.text.splitlines()[-1])
    expected = {"method": "POST", "path": "/api/chat", "status": 200, "model": hello}
    expected |= {"prompt_tokens": last["prompt_eval_count"], "generated_tokens": last["eval_count"]}
    assert expected.items() <= own_line(server, request_id).items()
    caused = "\n".join(line["message"] for line in logged(server, request_id=request_id))
    for part in (f"loaded {hello}", "llama_model_loader", "colour"):
        assert part in caused


def test_health_names_no_model_to_a_stranger(server, stranger, hello):
    server.generate(hello)
    assert stranger.get("/health").json().keys() == {"status", "slots_idle", "slots_processing"}
    assert hello in [each["model"] for each in server.get("/health")["models"]]


def test_what_happens_after_a_request_is_not_put_down_to_it(server):
    server.generate(PULLED, "", keep_alive="200ms")
    (line,) = eventually(lambda: [x for x in logged(server) if "ran out" in x["message"]])
    assert "request_id" not in line


def test_a_clients_own_id_is_kept_if_it_is_plain(server):
    def answered(name):
        return server.http.get("/", headers={"X-Request-Id": name}).headers["x-request-id"]

    assert answered("job-7") == "job-7"
    assert own_line(server, "job-7")["path"] == "/"
    assert re.fullmatch("[0-9a-f]{16}", answered('a "b" c'))


def test_uvicorns_lines_are_json_too(server):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(f"{PRIVATE}\r\n\r\n".encode())
        assert b" 400 " in connection.recv(100)
    assert eventually(lambda: logged(server, logger="uvicorn.error", level="warning"))


def test_prompts_stay_out_of_the_log_when_requests_fail(server, hello):
    refusing = "{{ raise_exception(messages[0].content) }}"
    server.error(400, "/api/generate", model=hello, prompt=PRIVATE, template=refusing)
    server.error(400, "/api/chat", model=hello, messages=PRIVATE)
    server.error(404, "/api/generate", model="absent", prompt=PRIVATE)
    server.http.post("/api/chat", content=f'{{"messages": "{PRIVATE}')
    server.chat(hello, user(f"{PRIVATE} " * 50), options={"num_ctx": 64, "stop": [PRIVATE]})
    last = server.http.post("/api/tokenize", json={"model": hello, "content": PRIVATE})
    assert own_line(server, last.headers["x-request-id"])["status"] == 200
    assert PRIVATE not in server.log


def test_the_metrics_add_up_to_what_the_replies_said(server, hello):
    before = measured(server, model=hello)
    replies = [server.chat(hello, system("Count well."), user(word)) for word in ("One", "Two")]
    after = measured(server, model=hello)
    added = {name: value - before.get(name, 0) for name, value in after.items()}

    def total(field):
        return sum(reply[field] for reply in replies)

    cached = total("prompt_eval_cached_count")
    assert added["puna_tokens_cached_total slot"] == cached > 0
    assert added["puna_tokens_read_total"] == total("prompt_eval_count") - cached
    assert added["puna_tokens_generated_total"] == total("eval_count")
    assert added["puna_replies_total stop"] == 2
    for name in ("time_to_first_token", "time_per_token", "queue_wait"):
        assert added[f"puna_{name}_seconds_count"] == 2
    first_token_ns = added["puna_time_to_first_token_seconds_sum"] * 1e9
    assert total("prompt_eval_duration") < first_token_ns < total("total_duration")
    held = sum(slot["kv_tokens"] for slot in server.get("/slots") if slot["model"] == hello)
    assert (after["puna_kv_used_tokens"], after["puna_kv_capacity_tokens"]) == (held, 2048)


def test_embedded_tokens_count_as_read(server):
    response = server.http.post("/api/embed", json={"model": PULLED, "input": ["One", "Two"]})
    count = response.json()["prompt_eval_count"]
    assert measured(server, model=PULLED)["puna_tokens_read_total"] == count > 0
    assert own_line(server, response.headers["x-request-id"])["prompt_tokens"] == count
    server.call("/api/embed", model=PULLED, keep_alive=0)


def test_drafts_the_queue_and_clients_who_leave_are_counted(server, endless):
    server.generate(endless, options={"num_predict": 60, "draft_num_predict": 4})
    found = measured(server, model=endless)
    assert 0 < found["puna_draft_tokens_accepted_total"] <= found["puna_draft_tokens_total"]

    body = {"model": endless, "prompt": "Hi", "options": FOR_EVER}
    with server.http.stream("POST", "/api/generate", json=body) as first:
        with closing(HTTPConnection("127.0.0.1", server.port)) as second:
            headers = {"x-api-key": KEY, "x-request-id": "second"}
            second.request("POST", "/api/generate", json.dumps(body), headers)
            assert eventually(lambda: measured(server, model=endless)["puna_requests_queued"] == 1)
        assert own_line(server, "second")["status"] == 499
        found = measured(server, model=endless)
        assert (found["puna_requests_running"], found["puna_requests_queued"]) == (1, 0)
    assert own_line(server, first.headers["x-request-id"])["reason"] == "cancelled"
    assert measured(server, model=endless)["puna_replies_total cancelled"] == 2
    generated = "puna_tokens_generated_total"
    assert eventually(lambda: measured(server, model=endless)[generated] > found[generated])


def test_a_worker_that_dies_is_counted_and_one_that_is_unloaded_is_not(server, hello, endless):
    assert server.generate(hello)["response"] == HELLO_TEXT
    server.generate(hello, "", keep_alive=0)
    body = {"model": endless, "prompt": "Hi", "options": FOR_EVER}
    with server.http.stream("POST", "/api/generate", json=body) as response:
        (worker,) = server.children()
        worker.kill()
        assert "died" in response.read().decode().splitlines()[-1]
    found = measured(server, model=endless)
    assert found["puna_worker_restarts_total"] == found["puna_replies_total error"] == 1
    assert measured(server, model=hello)["puna_worker_restarts_total"] == 0
    assert logged(server, request_id=response.headers["x-request-id"], logger="puna.ipc.child")


def test_no_request_can_add_a_label_of_its_own(server):
    server.http.request("BREW", "/invented")
    server.http.get("/invented")
    server.http.head("/api/blobs/invented")
    server.error(404, "/api/generate", model="invented")
    found = measured(server)
    assert all(name.startswith("puna_") and "invented" not in name for name in found)
    assert found["puna_http_requests_total /api/blobs/{digest} 400"] == 1


def files_of(folder):
    """All but the server's own, which change as it runs."""
    return {
        path: path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and path.relative_to(folder).parts[0] not in ("log", "home")
    }


def test_no_name_digest_or_file_key_reaches_outside_the_store(server, hello):
    folder, weights = server.folder, server.upload(b"not weights")
    outside = folder / "new.gguf"  # a real model, so reading it would succeed
    before = files_of(folder)
    ways = [str(outside), f"file://{outside}", "../../new.gguf", "..\\..\\new.gguf", "~/new.gguf"]
    for way in [*ways, "../../..:new.gguf", "a/../..:b", "a/b/..", "a:..", "a\0b", "%2e%2e/a"]:
        for route in ("show", "check", "generate", "chat", "pull", "push", "cache/clear"):
            assert "invalid model name" in server.error(400, f"/api/{route}", model=way)
        assert server.delete(way).status_code == 400
        server.error(400, "/api/copy", source=hello, destination=way)
        server.error(400, "/api/copy", source=way, destination="copy")
        server.error(400, "/api/create", model=way, **{"from": hello})
        server.error(400, "/api/create", model="made", **{"from": way})
        for digest in (way, f"sha256:{way}", f"{weights}/{way}"):
            assert "digest" in server.error(400, "/api/create", model="made", files={"a": digest})
        assert "GGUF" in server.error(400, "/api/create", model="made", files={way: weights})
    server.error(400, "/api/create", model="made", path=str(outside), modelfile=f"FROM {outside}")
    for path in ("%2e%2e", "..%2f..%2fnew.gguf", f"{weights}%2f..%2f..%2f..%2fnew.gguf"):
        for method in ("HEAD", "POST"):
            assert server.http.request(method, f"/api/blobs/{path}").status_code in (400, 404)
    assert files_of(folder) == before


def test_a_registrys_digest_cannot_reach_outside_the_store(server):
    before = files_of(server.folder)
    with fake_registry() as registry:
        name = registry.publish("team/tiny:v1", model=b"weights")
        manifest = registry.manifests["team/tiny", "v1"]
        escaping = manifest.replace(digest_of(b"weights").encode(), b"../../new.gguf")
        registry.manifests["team/tiny", "v1"] = escaping
        assert "manifest" in server.error(502, "/api/pull", model=name, insecure=True)
    assert files_of(server.folder) == before


def test_a_server_that_cannot_read_its_key_says_so_in_json_and_does_not_start(tmp_path):
    settings = environment(tmp_path, PUNA_LOG_FORMAT="JSON", PUNA_API_KEY_FILE=str(tmp_path / "k"))
    result = subprocess.run(
        [sys.executable, "-m", "puna", "serve"], env=settings, capture_output=True, timeout=60
    )
    assert (result.returncode, result.stdout) == (1, b"")
    assert "cannot be read: No such file" in json.loads(result.stderr)["message"]


def test_sigterm_during_the_first_pull_ends_the_server_in_order(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        endpoint = f"http://127.0.0.1:{silent_hub.getsockname()[1]}"
        settings = environment(tmp_path, PUNA_PULL=PULLED, HF_ENDPOINT=endpoint)
        command = [sys.executable, "-m", "puna", "serve"]
        with subprocess.Popen(command, env=settings, stderr=subprocess.PIPE, text=True) as process:
            with silent_hub.accept()[0]:
                process.terminate()
                log = process.communicate()[1]
            assert (process.returncode, "Traceback" in log, "ready" in log) == (0, False, False)
