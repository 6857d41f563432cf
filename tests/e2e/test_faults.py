import json
import signal

import pytest

from tests.support.harness import FOR_EVER, eventually, has_ended, user
from tests.support.random_gguf import write_random_model

WHOLE = {"stream": False, "options": FOR_EVER}


@pytest.fixture(scope="module")
def endless(server):
    return server.create_endless()


def first_token(server, model):
    return server.generate(model, options={"num_predict": 1})["response"]


def endless_stream(server, model):
    body = {"model": model, "prompt": "Hi", "options": FOR_EVER}
    return server.http.stream("POST", "/api/generate", json=body)


def test_nan_logits_are_an_error_with_the_position_and_the_model_goes_on(server):
    model = server.create(["a ", "b "], gguf={"then": "nan"})
    request = {"model": model, "prompt": "Hi", "raw": True}
    assert "NaN or infinite logits at position 4" in server.error(500, "/api/generate", **request)
    *lines, last = server.stream("/api/generate", **request)
    assert [line["response"] for line in lines] == ["a ", "b "]
    assert "likely causes" in last["error"]
    reply = server.call("/api/generate", **request, options={"num_predict": 2})
    assert (reply["response"], reply["prompt_eval_cached_count"]) == ("a b ", 0)


def test_a_worker_that_dies_fails_its_requests_and_the_next_one_works(server, endless):
    with endless_stream(server, endless) as response:
        lines = response.iter_lines()
        next(lines)
        with server.asked("/api/generate", model=endless, prompt="Hi", **WHOLE) as other:
            assert eventually(lambda: len(server.busy_slots()) == 2)
            server.worker_of(endless).kill()
            assert "died (signal 9" in json.loads(list(lines)[-1])["error"]
            whole = other.getresponse()
            assert (whole.status, "died (signal 9" in json.load(whole)["error"]) == (500, True)
    assert first_token(server, endless) == "tick"


def test_a_request_just_after_every_idle_child_is_killed_works(server, endless):
    for _ in range(3):  # which is no streak of crashes, as there are replies between them
        assert first_token(server, endless) == "tick"
        for child in server.children("puna"):
            child.kill()
    assert first_token(server, endless) == "tick"


def test_a_model_that_keeps_crashing_rests_with_its_cause_until_it_is_made_anew(server):
    model = server.create_endless(2**19)
    for _ in range(3):
        assert "context" in server.error(
            400, "/api/generate", model=model, prompt="a", context=[-7]
        )
        with endless_stream(server, model) as response:
            assert response.status_code == 200
            server.worker_of(model).send_signal(signal.SIGSEGV)
            response.read()
    refusal = server.http.post("/api/generate", json={"model": model, "prompt": "Hi"})
    assert refusal.status_code == 503
    assert 1 <= int(refusal.headers["retry-after"]) <= 5
    assert "has crashed 3 times in a row" in refusal.json()["error"]
    assert "died (signal 11" in refusal.json()["error"]
    server.call("/api/create", model=model, system="Mended.", **{"from": model})
    assert first_token(server, model) == "tick"


def test_a_model_that_crashes_twice_with_its_draft_runs_without_it(server, endless):
    model = "drafted:latest"
    server.call("/api/create", model=model, draft=endless, **{"from": endless})
    for _ in range(2):
        with endless_stream(server, model) as response:
            server.worker_of(model).send_signal(signal.SIGSEGV)
            response.read()
    reply = server.generate(model, options={"num_predict": 1})
    assert reply["response"] == "tick"
    assert "failed with its draft, so it runs without" in reply["warnings"][0]


def test_children_that_hang_are_replaced(new_server):
    server = new_server(PUNA_HANG_TIMEOUT="1s")
    model = server.create_endless()
    first_token(server, model)
    assert eventually(server.spares)
    with endless_stream(server, model) as response:
        lines = response.iter_lines()
        next(lines)
        children = server.children("puna")
        for child in children:
            child.suspend()
        assert f"the worker of {model} hung" in json.loads(list(lines)[-1])["error"]
    assert first_token(server, model) == "tick"
    assert eventually(lambda: all(map(has_ended, children)))


def test_health_and_slots_answer_while_a_worker_is_frozen(server, endless):
    first_token(server, endless)
    server.worker_of(endless).suspend()
    assert {each["state"] for each in server.get("/health")["models"]} == {"ready"}
    assert {"model": endless, "state": "unresponsive"} in server.get("/slots")
    assert server.generate(endless, "", keep_alive=0)["done_reason"] == "unload"
    assert "did not exit in time, and was killed" in server.log


def test_a_model_that_cannot_load_says_why(server, tmp_path):
    data = write_random_model(tmp_path / "m.gguf").read_bytes()
    (tmp_path / "m.gguf").write_bytes(data.replace(b"blk.1.ffn_up", b"blk.1.ffn_xx"))
    model = server.create_from(tmp_path / "m.gguf")
    assert "blk.1.ffn_up" in server.error(500, "/api/generate", model=model, prompt="Hi")
    assert model not in server.names("/api/ps")


def test_a_port_in_use_is_named(server):
    result = server.puna("serve")
    assert result.returncode == 1
    assert f"port {server.port} is already in use" in result.stderr


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"model": ""}, "model"),
        ({"model": "../../etc"}, "model name"),
        ({"prompt": 7}, "prompt"),
        ({"stream": "no"}, "stream"),
        ({"keep_alive": "soon"}, "keep_alive"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"think": "hard"}, "think"),
        ({"options": "fast"}, "options"),
        ({"options": {"temperature": "hot"}}, "options.temperature"),
        ({"options": {"temperature": 1e300}}, "options.temperature"),
        ({"options": {"mirostat": 3}}, "options.mirostat"),
        ({"options": {"stop": [1]}}, "options.stop[0]"),
        ({"options": {"logit_bias": {"word": 1}}}, "options.logit_bias"),
        ({"options": {"logit_bias": {"-7": 1}}}, "options.logit_bias"),
        ({"context": [-7]}, "context"),
        ({"context": [2**70]}, "context"),
        ({"raw": True, "system": "x"}, "raw"),
        ({"format": "xml"}, "format"),
        ({"images": ["aGk="]}, "images"),
    ],
)
def test_a_bad_request_is_a_400_that_names_the_field(server, hello, fields, named):
    server.generate(hello)
    workers = server.children()
    assert named in server.error(400, "/api/generate", **{"model": hello, "prompt": "Hi", **fields})
    assert server.children() == workers


def test_a_bad_message_is_named_by_its_place(server, hello):
    messages = [user("Hi"), {"role": "user", "content": 7}]
    assert "messages[1].content" in server.error(400, "/api/chat", model=hello, messages=messages)


@pytest.mark.parametrize(
    "body", [b"", b'{"model": ', b"[]", b"[" * 200 + b"]" * 200, b"[" * 10**6], ids=len
)
def test_a_body_that_is_not_a_json_object_is_a_400(server, body):
    response = server.http.post("/api/chat", content=body)
    assert response.status_code == 400
    assert "request body" in response.json()["error"]


@pytest.mark.parametrize(
    "options",
    [
        {"num_ctx": 1},
        {"num_ctx": 10**30, "num_batch": 10**30, "num_thread": 10**30, "num_keep": -(10**30)},
        {"top_k": 10**30, "seed": 10**30, "repeat_last_n": 10**30, "num_predict": 10**30},
        {"temperature": 1e-300, "repeat_penalty": 1e-300, "top_p": 0, "min_p": 9, "typical_p": 0},
        {"temperature": 1e-5, "frequency_penalty": -1e6, "repeat_last_n": -1},
        {"mirostat": 1, "mirostat_tau": 1e6, "mirostat_eta": 1e6},
        {"mirostat": 2, "mirostat_tau": 0, "mirostat_eta": 1e6},
        {
            "dry_multiplier": 1e6,
            "dry_base": 1e6,
            "dry_allowed_length": 0,
            "dry_sequence_breakers": [""],
        },
        {"num_batch": 1, "xtc_probability": 9, "xtc_threshold": 0},
    ],
)
def test_absurd_options_give_a_reply(server, hello, options):
    assert server.generate(hello, options=options)["done"] is True


def test_foreign_pages_are_refused_and_local_ones_are_let_in(server):
    for headers in ({"Origin": "http://localhost.site.example"}, {"Host": "site.example"}):
        assert server.http.get("/api/tags", headers=headers).status_code == 403
    local = {"Origin": "http://localhost:3000", "Access-Control-Request-Headers": "content-type"}
    response = server.http.options("/api/chat", headers=local)
    assert response.status_code == 204
    assert response.headers["access-control-allow-origin"] == local["Origin"]
