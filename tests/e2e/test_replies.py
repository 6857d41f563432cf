import json
from concurrent.futures import ThreadPoolExecutor

import ollama
import pytest

from tests.support.harness import HELLO, HELLO_TEXT, TICK_TOCK, user

CHATML_HI = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
CHATML_HI_TOKENS = 1 + 3 + len("user\nHi\nassistant\n")
DURATIONS = ("load_duration", "prompt_eval_duration", "eval_duration")


def test_a_whole_reply_has_its_text_counts_and_durations_and_no_warnings(server, hello):
    reply = server.generate(hello)
    assert (reply["model"], reply["response"], reply["done_reason"]) == (hello, HELLO_TEXT, "stop")
    assert (reply["prompt_eval_count"], reply["eval_count"]) == (CHATML_HI_TOKENS, len(HELLO) + 1)
    assert all(type(reply[key]) is int and reply[key] > 0 for key in DURATIONS)
    assert sum(reply[key] for key in DURATIONS) <= reply["total_duration"]
    assert "warnings" not in reply


def test_a_stream_has_a_line_for_each_token_and_a_last_one_without_text(server, hello):
    *lines, last = server.stream("/api/chat", model=hello, messages=[user("Hi")])
    assert tuple(line["message"]["content"] for line in lines) == HELLO
    assert not any(line["done"] for line in lines)
    assert (last["done"], last["message"]) == (True, {"role": "assistant", "content": ""})


def test_the_official_client_works(server, hello):
    with ollama.Client(f"127.0.0.1:{server.port}", trust_env=False) as client:
        assert client.generate(hello, "Hi").response == HELLO_TEXT
        parts = client.chat(hello, [user("Hi")], stream=True)
        assert "".join(part.message.content for part in parts) == HELLO_TEXT
        assert client.show(hello).capabilities == ["completion"]
        assert hello in [model.model for model in client.ps().models]


def test_the_ggufs_template_makes_the_prompt_unless_it_is_raw(server, hello):
    assert server.rendered(hello) == CHATML_HI
    reply = server.generate(hello, "Grüße", raw=True)
    assert reply["prompt_eval_count"] == 1 + len("Grüße".encode())
    assert "context" not in reply


def test_a_repeated_prompt_is_counted_whole_and_said_to_be_cached(server, hello):
    first, second = (server.generate(hello, "q" * 300, raw=True) for _ in range(2))
    assert first["prompt_eval_count"] == second["prompt_eval_count"] == 301
    assert first["prompt_eval_cached_count"] <= 1
    assert second["prompt_eval_cached_count"] == 300


def test_context_carries_a_conversation_on_from_the_cache(server, hello):
    first = server.generate(hello)
    text = server.call("/detokenize", model=hello, tokens=first["context"])["content"]
    assert text == CHATML_HI + HELLO_TEXT
    second = server.generate(hello, context=first["context"])
    assert second["prompt_eval_cached_count"] == 1 + len(first["context"])


@pytest.mark.parametrize(
    ("stop", "text"),
    [(["orl"], "Hello, w"), (["lo, wo"], "Hel"), ("!", "Hello, world"), (["! No"], HELLO_TEXT)],
)
def test_stop_strings_match_inside_and_across_tokens(server, hello, stop, text):
    lines = server.stream("/api/generate", model=hello, prompt="Hi", options={"stop": stop})
    assert "".join(line["response"] for line in lines) == text
    assert server.generate(hello, options={"stop": stop})["response"] == text


def test_characters_arrive_whole_and_never_break_a_line(server):
    model = server.create([*"😀".encode(), "a\u2028", "b\x85"])
    lines = server.stream("/api/generate", model=model, prompt="Hi")
    assert [line["response"] for line in lines] == ["😀", "a\u2028", "b\x85", ""]


def test_logprobs_are_the_same_streamed_and_whole(server, hello):
    asked = {"logprobs": True, "top_logprobs": 2}
    whole = server.generate(hello, **asked)["logprobs"]
    lines = server.stream("/api/generate", model=hello, prompt="Hi", **asked)
    streamed = [entry for line in lines for entry in line.get("logprobs", [])]
    for entries in (whole, streamed):
        assert tuple(bytes(entry["bytes"]).decode() for entry in entries) == HELLO
        assert [entry["top_logprobs"][0]["token"] for entry in entries] == list(HELLO)
        assert all(
            entry["top_logprobs"][1]["logprob"] < -10 < entry["logprob"] for entry in entries
        )


def test_logit_bias_takes_openais_form_and_llama_servers(server, hello):
    (token,) = server.call("/tokenize", model=hello, content="x")["tokens"]
    for bias in ({str(token): 100}, [[token, 100]]):
        assert (
            server.generate(hello, options={"logit_bias": bias, "num_predict": 2})["response"]
            == "xx"
        )


@pytest.mark.parametrize(
    "options", [{}, {"num_predict": -1}, {"num_predict": -2}, {"num_predict": 999}]
)
def test_a_reply_that_never_ends_comes_when_the_context_is_full(server, options):
    reply = server.generate(server.create_endless(300), options=options)
    assert reply["done_reason"] == "length"
    assert reply["prompt_eval_count"] + reply["eval_count"] == 300
    assert "num_ctx 300" in reply["warnings"][0]


def test_without_num_predict_a_reply_ends_at_32768_tokens_as_the_cache_grows(server):
    model = server.create_endless(40_000)
    reply = server.generate(model)
    assert (reply["done_reason"], reply["eval_count"]) == ("length", 32_768)
    assert reply["response"] == "".join(TICK_TOCK) * 16_384
    assert "num_predict" in reply["warnings"][0]
    (state,) = [entry for entry in server.get("/health")["models"] if entry["model"] == model]
    assert state["kv_capacity"] > 32_768


def test_a_limit_that_the_client_set_is_no_warning(server, hello):
    reply = server.generate(hello, options={"num_predict": 2})
    assert (reply["response"], reply["done_reason"]) == ("Hello,", "length")
    assert "warnings" not in reply


def test_a_num_ctx_above_the_trained_length_is_clamped_with_both_numbers(server):
    model = server.create(gguf={"context_length": 8192})
    (warning,) = server.generate(model, options={"num_ctx": 8279})["warnings"]
    assert "8279" in warning
    assert "8192" in warning
    assert warning in server.log


def test_another_num_ctx_reloads_nothing_and_keeps_the_cache(server, hello):
    server.generate(hello, options={"num_ctx": 256})
    workers = server.children()
    reply = server.generate(hello, "Hi", options={"num_ctx": 2048})
    assert reply["prompt_eval_cached_count"] == CHATML_HI_TOKENS - 1
    assert server.children() == workers
    (entry,) = [entry for entry in server.get("/api/ps")["models"] if entry["name"] == hello]
    assert entry["context_length"] == 2048


def test_a_misspelt_option_is_named_and_a_retired_one_is_not(server, hello):
    (warning,) = server.generate(hello, options={"temprature": 0, "tfs_z": 1})["warnings"]
    assert "'temprature'" in warning
    assert "'temperature'" in warning


def test_more_clients_than_slots_each_get_their_own_reply(server):
    model = server.create_endless(2048)

    def reply(pairs):
        options = {"num_predict": 2 * pairs}
        lines = server.stream("/api/generate", model=model, prompt="x" * pairs, options=options)
        return "".join(line["response"] for line in lines)

    sizes = range(10, 250, 10)
    with ThreadPoolExecutor(len(sizes)) as clients:
        assert list(clients.map(reply, sizes)) == ["".join(TICK_TOCK) * size for size in sizes]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_body_is_read_as_people_save_it(server, hello, encoding):
    body = {"Model": hello, "prompt": "é\ud83d", "raw": True, "stream": False, "system": None}
    response = server.http.post("/api/generate", content=json.dumps(body).encode(encoding))
    assert response.json()["prompt_eval_count"] == 1 + len("é\ufffd".encode())
