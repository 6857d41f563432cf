"""Clients with different salts reuse nothing of each other's, whichever routes they take."""

import pytest

from tests.support.harness import user

USER = "X-OpenWebUI-User-Id"


def cached(server, model, path, text, headers=None, **fields):
    body = {"model": model, "messages": [user(text)], "input": text, "stream": False}
    reply = server.http.post(path, json=body | {"max_tokens": 9} | fields, headers=headers).json()
    match path:
        case "/api/chat":
            return reply["prompt_eval_cached_count"]
        case "/v1/chat/completions":
            return reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        case "/v1/responses":
            return reply["usage"]["input_tokens_details"]["cached_tokens"]
    return reply["usage"]["cache_read_input_tokens"]


@pytest.mark.parametrize(
    "path", ["/api/chat", "/v1/chat/completions", "/v1/responses", "/v1/messages"]
)
def test_a_prompt_is_reused_only_under_its_own_salt(server, hello, path):
    text, salt = f"{path}: my number is 123456. " * 4, f"own {path}"
    assert cached(server, hello, "/api/chat", text, cache_salt=salt) == 0
    assert cached(server, hello, path, text, cache_salt=f"other {path}") == 0
    assert cached(server, hello, path, text, {USER: f"third {path}"}, cache_salt=salt) == 0
    assert cached(server, hello, path, text, cache_salt=salt) > len(text) // 2


def test_a_forwarding_header_does_not_change_a_clients_address(server, hello):
    text = "Asked with a proxy's header. " * 4
    cached(server, hello, "/api/chat", text)
    forwarded = {"X-Forwarded-For": "192.0.2.7", "Forwarded": "for=192.0.2.7"}
    assert cached(server, hello, "/api/chat", text, forwarded) > len(text) // 2
