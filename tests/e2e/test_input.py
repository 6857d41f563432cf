"""Input that is too large, malformed or absurd, on every route. None of it may cost a worker."""

import gzip
import json
import re
import select
from contextlib import closing
from http.client import HTTPConnection

import pytest
import zstandard
from annotated_types import MaxLen

from puna import limits
from puna.api.app import ROUTES
from puna.api.routes.openapi import EMBEDDER, GENERATOR, OPERATIONS
from puna.util.images import MAX_IMAGES
from tests.e2e.examples import create_example_models, lost_workers
from tests.support.harness import HELLO_TEXT, running, user

READERS = {each.path: each for each in OPERATIONS if each.body not in (None, bytes)}
TRANSFERS = ("/api/pull", "/api/push")  # whose examples would leave this machine
CHATS = ("/api/chat", "/v1/chat/completions", "/v1/messages")
GENERATORS = (*CHATS, "/api/generate", "/v1/completions", "/v1/responses")
PRIVATE = "my-diagnosis"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running(tmp_path_factory.mktemp("input"), OLLAMA_DEBUG="1") as server:
        create_example_models(server)
        yield server
        assert server.generate(GENERATOR)["response"] == HELLO_TEXT
        assert lost_workers(server) == 0
        assert [line for line in server.log.splitlines() if " ERROR " in line] == []
        assert [line for line in server.log.splitlines() if PRIVATE in line] == []


def example(path):
    return {"model": ""} if path in TRANSFERS else READERS[path].example


def send(server, path, content, **headers):
    return server.http.request(READERS[path].method, path, content=content, headers=headers)


def ask(server, path, **fields):
    return send(server, path, json.dumps(example(path) | fields))


def refusal(response, status=400):
    """Its message, from an error in the shape of its dialect."""
    assert response.status_code == status, (response.url.path, response.text[:500])
    error = response.json()["error"]
    return error["message"] if response.url.path.startswith("/v1/") else error


def connected(server):
    return closing(HTTPConnection("127.0.0.1", server.port, timeout=120))


def test_the_spec_has_every_route_and_its_examples_work(server):
    served = {
        (method.lower(), route.path_format)
        for module in ROUTES
        for route in module.router.routes
        for method in route.methods
    }
    paths = server.get("/openapi.json")["paths"]
    assert {(method, path) for path in paths for method in paths[path]} == served
    for path in READERS:
        if path not in TRANSFERS:
            response = ask(server, path, stream=False)
            assert response.status_code == 200, (path, response.text)


def test_too_large_a_body_is_refused_before_any_of_it_is_sent(server):
    for path, operation in READERS.items():
        with connected(server) as connection:
            headers = {"Content-Length": limits.MAX_BODY_BYTES + 1}
            connection.request(operation.method, path, headers=headers)
            response = connection.getresponse()
            assert (response.status, b"64 MiB" in response.read()) == (413, True), path


@pytest.mark.parametrize("sent", [0, limits.MAX_BODY_BYTES + 1])
def test_a_refusal_reaches_a_client_that_asks_for_a_close_as_urllib_does(server, sent):
    with connected(server) as connection:
        headers = {"Connection": "close", "Content-Length": limits.MAX_BODY_BYTES + 1}
        connection.request("POST", "/api/chat", bytes(sent), headers)
        with connection.sock.makefile("rb") as answer:
            assert answer.read().startswith(b"HTTP/1.1 413")


def test_a_chunked_body_is_refused_at_the_limit_though_it_has_not_ended(server):
    with connected(server) as connection:
        connection.request("POST", "/v1/messages", headers={"Transfer-Encoding": "chunked"})
        for _ in range((limits.MAX_BODY_BYTES >> 20) + 1):
            connection.send(b"100000\r\n%b\r\n" % (b" " * 2**20))
        response = connection.getresponse()
        assert (response.status, json.load(response)["error"]["type"]) == (413, "request_too_large")


@pytest.mark.parametrize(
    ("coding", "pack"), [("zstd", zstandard.compress), ("gzip", gzip.compress)]
)
def test_a_compressed_body_is_read_and_held_to_the_same_limit(server, coding, pack):
    def sent(data):
        return send(server, "/v1/responses", data, **{"Content-Encoding": coding})

    assert HELLO_TEXT in sent(pack(json.dumps(example("/v1/responses")).encode())).text
    assert "64 MiB" in refusal(sent(pack(b" " * 2**20) * 10_000), 413)
    assert f"not valid {coding}" in refusal(sent(b"{} is not compressed"))


def test_headers_without_end_are_refused(server):
    with connected(server) as connection, pytest.raises(ConnectionError):
        connection.send(b"GET / HTTP/1.1\r\nCookie: " + b"a" * 32 * limits.MAX_HEAD_BYTES)
    assert "headers are over the limit of 1 MiB" in server.log


@pytest.mark.parametrize("is_chunked", [False, True])
def test_an_offer_of_http_2_as_javas_client_makes_it_does_not_lose_the_body(server, is_chunked):
    offer = {
        "Connection": "Upgrade, HTTP2-Settings",
        "Upgrade": "h2c",
        "HTTP2-Settings": "AAMAAABk",
    }
    body = json.dumps(example("/api/chat") | {"stream": False}).encode()
    for _ in range(2):  # on one connection
        response = send(server, "/api/chat", iter([body]) if is_chunked else body, **offer)
        assert response.json()["message"]["content"] == HELLO_TEXT


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "missing request body"),
        (f'{{"model": "{PRIVATE}'.encode(), "not valid JSON"),
        (b"\xff\xfe\x00", "not valid JSON"),
        (b"[]", "the request body: must be an object"),
        (b'{"a": [{"b": NaN}]}', "a[0].b: must be a number"),
        (b'{"a":' + b"[" * 100 + b"]" * 100 + b"}", "nested more than 100"),
    ],
    ids=["empty", "cut", "binary", "list", "nan", "deep"],
)
def test_every_route_says_what_is_wrong_with_a_malformed_body(server, body, cause):
    for path in READERS:
        assert cause in refusal(send(server, path, body))


def test_a_small_body_that_would_take_gigabytes_is_refused(server):
    containers = b'{"a": [%b{}]}' % (b"{}," * limits.MAX_CONTAINERS)
    assert "lists and objects" in refusal(send(server, "/api/chat", containers), 413)
    third = '{"a": [%s[]]}' % ("[]," * (limits.MAX_CONTAINERS // 3))
    calls = [{"type": "function_call", "name": "f", "arguments": third}] * 3
    assert "lists and objects" in refusal(ask(server, "/v1/responses", input=calls), 413)


@pytest.mark.parametrize("path", READERS)
def test_each_field_with_a_wrong_type_is_named(server, path):
    for name, field in READERS[path].body.model_fields.items():
        key = field.alias or name
        assert refusal(ask(server, path, **{key: [[[PRIVATE]]]})).startswith(key)


@pytest.mark.parametrize("odd", [b"\xff\xc3", rb"\ud800", rb"\udc00\ud83d", rb"\u0000"])
def test_odd_characters_in_a_text_are_read_as_text(server, odd):
    for path in READERS.keys() - {"/api/perplexity"}:
        body = json.dumps(example(path)).encode()
        if b"sky" in body:
            response = send(server, path, body.replace(b"sky", PRIVATE.encode() + odd))
            assert response.status_code == 200, (path, response.text)
            assert not re.search('"error":["{]', response.text)


@pytest.mark.parametrize("odd", ["\ud800", "\0"])
def test_odd_characters_in_any_other_place_give_a_reply_or_a_400(server, odd):
    text = f"{PRIVATE}{odd}"
    schema = {"properties": {text: {"const": text}}, "required": [text]}
    tool = {"type": "function", "function": {"name": text, "parameters": schema}}
    call = {"id": text, "function": {"name": text, "arguments": {text: text}}}
    for fields in (
        {"options": {"stop": [text], "dry_multiplier": 1, "dry_sequence_breakers": [text]}},
        {"format": schema},
        {"regex": text},
        {"grammar": f'root ::= "{text}"'},
        {"tools": [tool], "tool_choice": "required"},
        {"messages": [{"role": text, "thinking": text, "tool_calls": [call]}, user(text)]},
        {"model": text},
    ):
        response = ask(server, "/api/chat", stream=False, **fields)
        assert response.status_code in (200, 400), response.text


def test_the_deepest_nesting_that_is_allowed_reaches_the_model(server):
    nested = json.loads("[" * 95 + "]" * 95)
    tool = {"function": {"name": "f", "parameters": {"default": nested}}}
    assert "[" * 95 in server.rendered(GENERATOR, tools=[tool])


def test_counts_past_a_limit_are_refused_with_it_in_every_dialect(server):
    def over(path, field, item, limit):
        message = refusal(ask(server, path, **{field: [item] * (limit + 1)}))
        assert (message.split(":")[0], f"limit of {limit}" in message) == (field, True), message

    over("/v1/responses", "input", {}, limits.MAX_MESSAGES)
    for path in (*CHATS, "/api/create"):  # too slow to send to each
        assert MaxLen(limits.MAX_MESSAGES) in READERS[path].body.model_fields["messages"].metadata
    for path in (*CHATS, "/v1/responses"):
        over(path, "tools", {}, limits.MAX_TOOLS)
    over("/api/generate", "images", "aGk=", MAX_IMAGES)
    over("/v1/chat/completions", "stop", "x", limits.MAX_STOPS)
    over("/v1/messages", "stop_sequences", "x", limits.MAX_STOPS)


def test_too_large_a_schema_is_refused_by_its_fields_name(server):
    schema = {"description": "a" * limits.MAX_GRAMMAR_LENGTH}
    wanted = {"type": "json_schema", "schema": schema}
    forced = {"tools": [{"name": "f", "input_schema": schema}], "tool_choice": {"type": "any"}}
    for path, name, fields in (
        ("/api/generate", "format", {"format": schema}),
        ("/v1/chat/completions", "response_format", {"response_format": wanted}),
        ("/v1/responses", "text.format", {"text": {"format": wanted}}),
        ("/v1/messages", "output_format", {"output_format": wanted}),
    ):
        assert refusal(ask(server, path, **fields)).startswith(f"{name}: it is over the limit")
    assert ask(server, "/v1/messages", **forced).status_code == 400


@pytest.mark.parametrize("path", GENERATORS)
def test_a_bad_option_is_a_400_even_where_a_stream_was_asked_for(server, path):
    for name, value in (
        ("stop", ["x"] * (limits.MAX_STOPS + 1)),
        ("stop", "x" * (limits.MAX_STOP_LENGTH + 1)),
        ("temperature", float("inf")),
        ("top_p", -1),
        ("top_k", 1e30),
        ("logit_bias", {"-7": 1}),
        ("logit_bias", {str(2**70): 1}),
        ("regex", f"({PRIVATE}"),
    ):
        assert name in refusal(ask(server, path, stream=True, options={name: value}))


@pytest.mark.parametrize("path", GENERATORS)
def test_absurd_limits_give_a_reply(server, path):
    names = ("max_tokens", "max_output_tokens", "seed", "thinking_budget", "keep_alive")
    reply = ask(server, path, stream=False, stop="", **dict.fromkeys(names, 10**40))
    assert HELLO_TEXT in reply.text


@pytest.mark.parametrize("token", [-7, 100_000, 2**31, 2**70])
def test_a_token_id_out_of_range_is_refused_under_the_name_it_came_by(server, token):
    for path, field, fields in (
        ("/api/generate", "context", {"context": [5, token]}),
        ("/v1/completions", "prompt", {"prompt": [5, token], "echo": True}),
        ("/v1/completions", "prompt", {"prompt": [[5]] * 20 + [[token]], "stream": True}),
        ("/detokenize", "tokens", {"tokens": [token]}),
        ("/api/embed", "input", {"model": EMBEDDER, "input": [token]}),
        ("/v1/embeddings", "input", {"input": [[5], [token]]}),
    ):
        message = refusal(ask(server, path, **fields))
        assert (message.startswith(field), str(token) in message) == (True, True), message


def test_the_server_answers_others_while_it_reads_a_large_body(server):
    messages = [user("Hi")] * 20_000 + [user(7)]
    with connected(server) as connection:
        connection.request("POST", "/v1/messages", json.dumps({"messages": messages}))
        answers = 0
        while not select.select([connection.sock], [], [], 0)[0]:
            answers += all(map(server.get, ("/health", "/api/version", "/api/tags")))
        assert b"messages[20000].content" in connection.getresponse().read()
    assert answers >= 3
