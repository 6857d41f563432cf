"""The ollama package of npm."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.frontends.common import BEARER, BOOK, INSTALLS, THINKING
from tests.support.harness import HELLO_TEXT, eventually, user


@pytest.fixture
def ollama(url):
    def call(method, *, headers=BEARER, limit=None, **request):
        settings = {"host": url, "headers": headers}
        job = {"installs": str(INSTALLS), "settings": settings, "limit": limit}
        argument = json.dumps({**job, "method": method, "request": request})
        script = Path(__file__).with_name("call.mjs")
        return json.loads(subprocess.check_output(["node", script, argument]))

    return call


def test_replies_whole_and_streamed(ollama, hello):
    assert ollama("generate", model=hello, prompt="Hi")["response"] == HELLO_TEXT
    parts = ollama("chat", model=hello, messages=[user("Hi")], stream=True)
    assert "".join(part["message"]["content"] for part in parts) == HELLO_TEXT
    assert parts[-1]["done_reason"] == "stop"


def test_thinking_and_a_call(ollama, caller):
    message = ollama("chat", model=caller, messages=[user("Hi")], tools=[BOOK])["message"]
    assert message["thinking"] == THINKING
    assert [call["function"]["arguments"] for call in message["tool_calls"]] == [{"nights": 3}]


def test_an_abort_frees_the_slot(server, ollama, endless):
    parts = ollama("generate", model=endless, prompt="Hi", stream=True, limit=3)
    assert parts[0]["response"].startswith("tick")
    assert eventually(lambda: not server.busy_slots(), 5)


def test_embeddings(ollama, embedder, vectors):
    reply = ollama("embed", model=embedder, input=list(vectors))
    assert reply["embeddings"] == list(vectors.values())


def test_a_model_is_made_copied_shown_run_and_deleted(ollama, hello):
    def names(method):
        return {each["name"] for each in ollama(method)["models"]}

    progress = ollama("create", model="terse", system="Be terse.", stream=True, **{"from": hello})
    assert progress[-1] == ollama("copy", source="terse", destination="twin")
    assert ollama("show", model="twin")["system"] == "Be terse."
    ollama("generate", model="twin", prompt="Hi")
    assert "twin:latest" in names("list") & names("ps")
    for name in ("terse", "twin"):
        assert ollama("delete", model=name) == {"status": "success"}
    assert not {"terse:latest", "twin:latest"} & names("list")


def test_errors_have_their_status_and_cause(ollama):
    missing = ollama("chat", model="absent", messages=[user("Hi")])
    assert (missing["status"], "not found" in missing["error"]) == (404, True)
    refused = ollama("list", headers={})
    assert (refused["status"], "key" in refused["error"]) == (401, True)
