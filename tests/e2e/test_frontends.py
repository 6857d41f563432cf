"""What frontends really send, and what they need back."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from itertools import product

import pytest

from tests.support.harness import HELLO_TEXT, eventually, user

ASKS = {"/api/generate": {"prompt": "Hi"}, "/api/chat": {"messages": [user("Hi")]}}
routes = pytest.mark.parametrize("route", ASKS)
LINE_BREAKS = "\u2028\u2029\x85"


def text_of(reply):
    return reply["response"] if "response" in reply else reply["message"]["content"]


def http_chunks(server, model):
    """The writes of a streamed reply, as the chunks of its HTTP body."""
    with server.silent_client(model=model) as connection, connection.makefile("rb") as reply:
        while reply.readline().strip():
            pass
        while size := int(reply.readline(), 16):
            yield reply.read(size + 2)[:-2]


def test_the_version_is_a_plain_number_that_copilot_and_codex_accept(server):
    version = server.get("/api/version")["version"]
    assert re.fullmatch(r"\d+\.\d+\.\d+", version)
    assert tuple(map(int, version.split("."))) >= (0, 13, 4)


@routes
def test_null_means_not_given(server, hello, route):
    nulls = dict.fromkeys((
        "system", "template", "suffix", "context", "raw", "images", "tools", "format", "think",
        "keep_alive", "logprobs", "top_logprobs", "truncate", "shift", "options",
    ))  # fmt: skip
    assert text_of(server.call(route, model=hello, **ASKS[route], **nulls)) == HELLO_TEXT


def test_null_means_not_given_in_a_message_and_in_the_other_routes(server, hello):
    message = user("Hi") | dict.fromkeys(("images", "tool_calls", "thinking", "tool_name"))
    assert text_of(server.chat(hello, message)) == HELLO_TEXT
    nulls = dict.fromkeys(("files", "adapters", "license", "parameters", "messages", "quantize"))
    server.call("/api/create", model="nulls", **{"from": hello}, **nulls)
    assert server.call("/api/show", model="nulls", verbose=None, name=None)["details"]["format"]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": None, "stop": None, "num_ctx": None, "seed": None},
        {"stream_response": True, "function_calling": {"mode": "native"}},
        {"num_ctx": 2048.0, "top_k": 40.0, "seed": 7.0, "num_predict": 128.0},
        {"num_gpu": 50},
        {"tfs_z": 1, "mirostat": 0, "mirostat_tau": 5, "penalize_newline": True},
        {"repeat_penalty": 0},
    ],
    ids=["nulls", "unknown", "floats", "gpu layers", "retired", "no penalty"],
)
def test_odd_options_leave_the_reply_as_it_is(server, hello, options):
    assert server.generate(hello, options=options)["response"] == HELLO_TEXT


@pytest.mark.parametrize(
    "kind", [None, "text/plain", "application/x-www-form-urlencoded", "multipart/form-data"]
)
def test_a_body_is_json_whatever_its_content_type(server, hello, kind):
    body = json.dumps({"model": hello, "prompt": "Hi", "stream": False})
    headers = {"Content-Type": kind} if kind else {}
    reply = server.http.post("/api/generate", content=body, headers=headers).json()
    assert reply["response"] == HELLO_TEXT


def test_name_stands_for_model(server, hello):
    for route, ask in ASKS.items():
        reply = server.call(route, name=hello, **ask)
        assert (reply["model"], text_of(reply)) == (hello, HELLO_TEXT)
    server.call("/api/create", name="named", **{"from": hello})
    assert server.call("/api/show", name="named")["details"]["parent_model"] == hello
    assert server.http.request("DELETE", "/api/delete", json={"name": "named"}).status_code == 200


@pytest.mark.parametrize("keep_alive", ["-1s", "-1", -1, 1e12])
def test_every_spelling_of_for_ever_keeps_a_model_loaded(server, hello, keep_alive):
    def stays_for_years():
        (loaded,) = [each for each in server.get("/api/ps")["models"] if each["name"] == hello]
        left = datetime.fromisoformat(loaded["expires_at"]) - datetime.now(UTC)
        return left > timedelta(days=3650)

    server.generate(hello, keep_alive=60)
    assert not stays_for_years()
    server.generate(hello, keep_alive=keep_alive)
    assert eventually(stays_for_years)


@pytest.mark.parametrize("route", ["generate", "chat", "show", "create", "copy", "pull", "delete"])
@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"{}", b'{"model": 1, "source": 1}'])
def test_a_bad_body_gets_an_error_in_text_and_never_a_422(server, route, body):
    method = "DELETE" if route == "delete" else "POST"
    response = server.http.request(method, f"/api/{route}", content=body)
    assert (response.status_code, list(response.json())) == (400, ["error"])
    assert isinstance(response.json()["error"], str)


def test_each_write_is_one_whole_line_for_any_line_reader(server):
    model = server.create([f"a{mark}b" for mark in LINE_BREAKS])
    chunks = [chunk.decode() for chunk in http_chunks(server, model)]
    assert all(chunk.endswith("\n") and len(chunk.splitlines()) == 1 for chunk in chunks)
    texts = [json.loads(chunk)["response"] for chunk in chunks]
    assert "".join(texts) == "".join(f"a{mark}b" for mark in LINE_BREAKS)


@routes
def test_lines_have_integer_durations_and_no_empty_field_but_their_text(server, hello, route):
    *parts, last = lines = server.stream(route, model=hello, **ASKS[route])
    assert ("".join(map(text_of, parts)), text_of(last), last["done"]) == (HELLO_TEXT, "", True)
    assert [type(value) for key, value in last.items() if key.endswith("_duration")] == [int] * 4
    for line in lines:
        fields = line | line.get("message", {})
        empty = {key for key, value in fields.items() if value in (None, "", [], {})}
        assert empty <= {"response", "content"}
        assert "type" not in line


def test_a_model_with_a_bare_config_has_every_field_that_clients_read(server):
    name = server.create(["Bare"], name="bare:latest", gguf={"chat_template": None})
    path = server.folder / "models/manifests/registry.ollama.ai/library/bare/latest"
    config = b'{"model_family": null, "model_families": null, "model_type": 7}'
    manifest = json.loads(path.read_text())
    manifest["config"]["digest"] = server.upload(config)
    path.write_text(json.dumps(manifest))

    (listed,) = [each for each in server.get("/api/tags")["models"] if each["name"] == name]
    assert (listed["model"], listed["details"].pop("families")) == (name, [])
    lengths = [listed["details"].pop(key) for key in ("context_length", "embedding_length")]
    assert lengths == [2048, 64]
    assert set(listed["details"].values()) == {""}
    shown = server.call("/api/show", model=name)
    assert "completion" in shown["capabilities"]
    assert shown["model_info"]["general.architecture"] == "llama"


@routes
def test_the_prompts_count_includes_the_cached_tokens_and_says_how_many(server, hello, route):
    first, again = (server.call(route, model=hello, **ASKS[route]) for _ in range(2))
    assert again["prompt_eval_count"] == first["prompt_eval_count"]
    assert again["prompt_eval_cached_count"] == first["prompt_eval_count"] - 1


def test_the_ollama_command_sends_an_empty_model_beside_the_name(server, hello):
    assert server.call("/api/show", model="", name=hello) == server.call("/api/show", model=hello)


def test_a_sweep_as_ollama_grid_search_sends_it_reloads_nothing(server, hello):
    fixed = {"num_gqa": 1, "num_gpu": 50, "stop": ['"AI assistant:"'], "num_predict": None}
    fixed |= {"tfs_z": 1.0, "mirostat_tau": 5.0, "mirostat_eta": 0.1, "top_p": 0.9, "seed": 42}
    fixed |= {"top_k": 40, "repeat_penalty": 1.1}
    swept = {"temperature": (0.0, 0.7), "repeat_last_n": (-1, 64), "mirostat": (0, 1, 2)}
    # These are settings of the program, which change between two sweeps.
    swept |= {"num_ctx": (512, 4096), "num_thread": (1, 8)}

    def ask(values):
        options = fixed | dict(zip(swept, values, strict=True))
        unset = dict.fromkeys(("template", "context", "format", "keep_alive"))
        return server.generate(hello, system="Be brief.", images=[], options=options, **unset)

    server.generate(hello)
    workers = server.children()
    with ThreadPoolExecutor(5) as clients:
        replies = list(clients.map(ask, product(*swept.values())))
    assert {(each["response"], each["eval_count"]) for each in replies} == {(HELLO_TEXT, 5)}
    assert all(len(each["context"]) > each["prompt_eval_count"] for each in replies)
    assert server.children() == workers
