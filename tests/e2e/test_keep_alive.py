"""A request without keep_alive leaves the loaded model's duration alone."""

import json
import shutil
from datetime import UTC, datetime

import pytest

from tests.store.new_ollama import NewOllama
from tests.support.harness import eventually, user

YEAR = 365 * 86400
TEXT = "Hello, world! " * 40
REQUESTS = {
    "/api/generate": {"prompt": "Hi"},
    "/api/chat": {"messages": [user("Hi")]},
    "/v1/chat/completions": {"messages": [user("Hi")]},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": [user("Hi")], "max_tokens": 9},
    "/v1/messages/count_tokens": {"messages": [user("Hi")]},
    "/tokenize": {"content": "Hi"},
    "/api/perplexity": {"text": TEXT, "ctx": 32, "chunks": 1},
    "/api/cache/warm": {"text": TEXT},
}


def seconds_left(server, model):
    entries = [each for each in server.get("/api/ps")["models"] if each["name"] == model]
    ends = max(datetime.fromisoformat(each["expires_at"]) for each in entries)
    return (ends - datetime.now(UTC)).total_seconds()


@pytest.mark.parametrize("path", REQUESTS)
def test_a_model_that_was_loaded_for_ever_stays_so(server, hello, path):
    server.generate(hello, "", keep_alive=-1)
    server.call(path, model=hello, **REQUESTS[path])
    assert seconds_left(server, hello) > 100 * YEAR


def test_a_delete_leaves_another_model_loaded_whose_name_has_moved_to_the_new_tree(server):
    model, other = server.create(["Moved"]), server.create(["Other"])
    server.generate(model, "", keep_alive=-1)
    ollama, name = NewOllama(server.folder / "models"), model.replace(":", "/")
    ollama.create(name, json.loads(ollama.old_path(name).read_bytes()))
    ollama.old_path(name).unlink()
    server.delete(other)
    assert seconds_left(server, model) > 100 * YEAR
    server.delete(model)
    eventually(lambda: model not in server.names("/api/ps"))
    shutil.rmtree(server.folder / "models/manifests-v2")


def test_a_duration_holds_until_a_request_gives_another(server, hello):
    server.generate(hello, keep_alive="1h")
    server.generate(hello)
    assert 3500 < seconds_left(server, hello) <= 3600
    server.generate(hello, keep_alive=60)
    assert seconds_left(server, hello) <= 60


def test_a_new_load_has_the_default_which_embedding_leaves_alone_too(server):
    model = server.create(["embeds"])
    server.call("/api/embed", model=model, input="Hi")
    assert 200 < seconds_left(server, model) <= 300
    server.call("/api/embed", model=model, input="Hi", keep_alive=-1)
    server.call("/v1/embeddings", model=model, input="Hi")
    assert seconds_left(server, model) > 100 * YEAR


def test_measuring_with_keep_alive_zero_loads_once_and_unloads(server):
    model = server.create(["measured"])
    server.call("/api/perplexity", model=model, keep_alive=0, **REQUESTS["/api/perplexity"])
    assert eventually(lambda: model not in server.names("/api/ps"), 5)
    assert server.log.count(f"loaded {model} in") == 1
