"""What an operator is told: misses and refusals in the log, and `puna top`."""

import json
import re
from contextlib import closing
from http.client import HTTPConnection
from types import SimpleNamespace

import pytest

from puna.api.routes.activity import _request
from puna.cli import top, top_view
from puna.cli.client import ApiClient
from puna.messages.generate import SlotState
from tests.cli.terminal import on_terminal
from tests.support.harness import FOR_EVER, environment, eventually, running, system, user

KEY, PRIVATE = "sesame", "my diagnosis"
LONG = f"{PRIVATE} " * 90  # Each character is a token.
ALICE = {"X-OpenWebUI-User-Id": "alice"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    settings = {"PUNA_API_KEY": KEY, "OLLAMA_NUM_PARALLEL": "1", "OLLAMA_MAX_QUEUE": "1"}
    with running(tmp_path_factory.mktemp("why"), **settings) as server:
        server.http.headers["x-api-key"] = KEY
        yield server
    assert not re.search(f"diagnosis|{KEY}|Traceback", server.log)


@pytest.fixture(scope="module")
def model(server):
    return server.create_endless()


def lines_of(server, response):
    def find():
        ending = f"request_id={response.headers['x-request-id']}"
        lines = [line for line in server.log.splitlines() if line.endswith(ending)]
        return lines if any("duration_ms=" in line for line in lines) else []

    return eventually(find)


def asking(server, path, body, headers=None):
    connection = HTTPConnection("127.0.0.1", server.port)
    data = json.dumps({"stream": False, **body})
    connection.request("POST", path, data, {"x-api-key": KEY, **(headers or {})})
    return closing(connection)


def missed(server, model, *messages, headers=None, **options):
    body = {"model": model, "messages": messages, "options": {"num_predict": 1, **options}}
    lines = lines_of(server, server.http.post("/api/chat", json=body, headers=headers))
    return "".join(re.findall(r"cache miss: (.*) request_id", "\n".join(lines)))


def test_a_large_miss_is_explained_within_its_clients_scope(server, model):
    chat = [system("It is 09:14."), user(LONG)]
    assert missed(server, model, *chat).endswith("as no earlier prompt of this client is known")
    assert missed(server, model, *chat) == ""
    assert missed(server, model, system("It is 09:15."), user(LONG)) == (
        "1212 of 1212 tokens were computed again, as the prompt parted from the nearest earlier "
        "one at the system prompt"
    )
    assert "no earlier prompt" in missed(server, model, *chat, headers=ALICE)
    assert missed(server, model, chat[0], user(LONG * 2)).startswith(
        "1198 of 2382 tokens were computed, 28 of them again, as"
    )
    assert "may not use the cache" in missed(server, model, *chat, prompt_cache="off")

    def causes(**request):
        misses = server.http.get("/api/activity", **request).json()["misses"]
        return [miss.get("cause") for miss in misses]

    assert causes() == [
        "cache off",
        "parted at message 2 of 2 (user)",
        None,
        "parted at the system prompt",
        "first prompt",
    ]
    assert causes(headers=ALICE) == [None, None, "first prompt", None, None]
    assert server.http.get("/api/activity", headers={"x-api-key": ""}).status_code == 401


@pytest.mark.parametrize(
    ("phase", "repeats", "verb"), [("decode", 1, "were"), ("prefill", 40, "were to be")]
)
def test_a_turn_that_is_cancelled_is_explained_too(server, model, phase, repeats, verb):
    missed(server, model, system(f"{phase} 1"), user(LONG))
    chat = [system(f"{phase} 2"), user(LONG * repeats)]
    body = {"model": model, "messages": chat, "options": {"num_batch": 64, **FOR_EVER}}

    def is_under_way():
        requests = server.get("/api/activity")["requests"]
        return any(each["phase"] == phase and each["prompt_tokens_done"] > 64 for each in requests)

    with asking(server, "/api/chat", body, {"x-request-id": phase}):
        assert eventually(is_under_way)
    line = rf"(\d+) of \1 tokens {verb} computed.* again, as .* system prompt request_id={phase}\n"
    assert eventually(lambda: re.search(line, server.log)), server.log
    assert server.get("/api/activity")["misses"][0]["cause"] == "parted at the system prompt"


def test_the_count_of_a_miss_does_not_give_away_the_offset(server, model):
    missed(server, model, user("a" * 60 + LONG))
    first, second = (missed(server, model, user("a" * n + "b" * (60 - n) + LONG)) for n in (30, 40))
    assert first == second
    assert first.endswith("at message 1 of 1 (user)")


def test_prompts_that_are_not_cached_or_were_cleared_are_not_remembered(server, model):
    server.call("/api/cache/clear")
    for use in ("read-only", "all"):
        assert "no earlier prompt" in missed(server, model, user(LONG), prompt_cache=use)


CHAT = {"messages": [user(PRIVATE)], "max_tokens": 5}
REFUSALS = [
    ("/api/chat", {"model": "absent"}, "model 'absent:latest' not found"),
    ("/api/chat", {"messages": [user([PRIVATE])]}, "messages[0].content: must be a valid string"),
    ("/api/chat", {"options": {"prompt_cache": PRIVATE}}, "must be 'all', 'read-only' or 'off'"),
    ("/api/chat", {"format": {"$ref": PRIVATE}}, "format: it cannot be enforced"),
    ("/api/chat", {"tools": [{PRIVATE: float("nan")}]}, "a number in the body is NaN"),
    ("/api/generate", {"regex": f"({PRIVATE}"}, "regex: it"),
    ("/api/generate", {"grammar": f"root ::= {PRIVATE}"}, "grammar: it"),
    ("/api/generate", {"template": "{%- set x = raise_exception(messages[0].content) %}"},
     "the template refused the conversation"),
    ("/api/embed", {"model": f"it's {PRIVATE}: \"x\""}, "invalid model name"),
    ("/v1/chat/completions", {"num_ctx": 8}, "exceeds the context length (num_ctx) of 8"),
    ("/v1/messages", {"messages": [user([{"type": PRIVATE}])]}, "cannot read a block of type '…'"),
    ("/v1/responses", {"prompt": None, "input": [{"type": f"'{PRIVATE}"}]},
     "cannot read an item of type '…'"),
    ("/v2/rerank", {"query": PRIVATE, "texts": []}, "reranking: that takes a reranker"),
    ("/infill", {}, "input_prefix: Field required"),
    ("/nowhere", {}, "there is no such route"),
]  # fmt: skip


def reason(server, response):
    assert response.status_code >= 400, response.text
    own = next(line for line in lines_of(server, response) if "duration_ms=" in line)
    return json.loads(re.search(r' error=(".*") request_id=\w+$', own)[1])


@pytest.mark.parametrize(("path", "fields", "expected"), REFUSALS)
def test_a_refusals_line_has_its_reason_and_none_of_its_text(server, model, path, fields, expected):
    body = json.dumps({"model": model, "prompt": PRIVATE, **CHAT, **fields})
    logged = reason(server, server.http.post(path, content=body))
    assert (expected in logged, "diagnosis" in logged) == (True, False), logged


def test_the_guards_give_their_reasons_without_the_headers(server):
    def refused(**headers):
        return reason(server, server.http.get("/api/tags", headers=headers))

    assert refused(**{"x-api-key": "diagnosis"}) == "the API key is wrong"
    assert refused(Host="diagnosis.example") == "the Host is not this machine"
    assert refused(Origin="http://diagnosis.example").startswith("the Origin is not allowed")
    assert reason(server, server.http.head(f"/api/blobs/sha256:{'0' * 64}")) == "not found"
    assert "not valid JSON" in reason(server, server.http.post("/api/chat", content="{"))


def test_top_shows_a_running_and_a_queued_request_and_leaves_the_log_alone(server, model):
    body = {"model": model, "prompt": "Hi", "options": FOR_EVER, "stream": False}

    def phases():
        return [each["phase"] for each in server.get("/api/activity")["requests"]]

    with asking(server, "/api/generate", body):
        assert eventually(lambda: phases() == ["decode"])
        with asking(server, "/api/generate", body):
            assert eventually(lambda: phases() == ["decode", "queued"])
            assert "server busy" in reason(server, server.http.post("/api/generate", json=body))
            activity = server.get("/api/activity")
    assert eventually(lambda: phases() == [])
    assert "/api/activity 200" not in server.log
    shown = "\n".join(line.text for line in top_view.lines(activity))
    assert re.search(rf"{model} +ready +\S+ [KM]B +100% CPU +\d+ +1/1 +1\n", shown), shown
    assert re.search(rf"{model} +decode +(\d+)/\1 +#{{10}} +\d+% +\d+ +[\d.]+ +\d+s\n", shown), (
        shown
    )
    assert top_view.summary(activity) == "1 running, 1 waiting"


def test_a_request_that_is_just_taking_its_slot_is_shown_as_queued():
    model = SimpleNamespace(name="coder")
    tracked = SimpleNamespace(ticket=7, model=model, started_at=0, worker=True, prompt_tokens=9)
    assert _request(tracked, SlotState(0, "idle", 0, ticket=7), {})["phase"] == "queued"


def test_top_fits_any_screen_and_says_what_it_left_out():
    name = "hf.co/someone/A-Very-Long-Model-Name-GGUF:Q4_K_M\x1b[2J"
    request = {"id": 7, "model": name, "phase": "prefill", "seconds": 75, "prompt_tokens": 20000}
    request |= {"prompt_tokens_done": 12000, "cached_tokens": 5000, "generated_tokens": 0}
    miss = {"model": name, "seconds_ago": 5, "prompt_tokens": 9000, "computed_tokens": 8000}
    activity = {
        "models": [{"model": name, "state": "loading"}],
        "requests": [request | {"tokens_per_second": 93.3}] * 40,
        "misses": [miss] * 32,
    }
    for width in (1, 20, 40, 80, 200):
        for height in (9, 23, 60):
            lines = [line.text for line in top_view.lines(activity, width, height)]
            assert len(lines) == height
            assert max(map(len, lines)) <= width
    shown = "\n".join(line.text for line in top_view.lines(activity, 80, 23))
    assert re.search(r"…\S+\?\[2J +prefill +12000/20000 +#{6}\.{4} +25% +93.3 +1m15s", shown), shown
    assert shown.count("prefill") + int(re.search(r"and (\d+) more", shown)[1]) == 40


def test_top_prints_once_and_plainly_for_a_pipe(server, capsys):
    top.show_activity(ApiClient(server.http), once=False)
    printed = capsys.readouterr().out
    assert printed.startswith("0 running, 0 waiting\n")
    assert ("No request is running." in printed, "\x1b" in printed) == (True, False)


def test_top_on_a_terminal_gives_the_screen_back(server):
    settings = {"OLLAMA_HOST": f"127.0.0.1:{server.port}", "PUNA_API_KEY": KEY}
    with on_terminal(["top"], environment(server.folder, **settings)) as terminal:
        terminal.expect("puna top: 0 running, 0 waiting")
        terminal.press("q")
        assert terminal.exit_code() == 0
    assert terminal.raw.rindex("\x1b[?1049l") > terminal.raw.index("\x1b[?1049h")
