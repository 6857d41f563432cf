"""A chat that fits is left whole, and a reply that fills the context pushes old turns out."""

import json

import pytest

from tests.support.harness import TICK_TOCK, assistant, eventually, system, user
from tests.support.random_gguf import write_random_model
from tests.support.scripted_gguf import EOS

TURNS = [
    message
    for number in range(5)
    for message in (user(f"Question {number}. " + "q" * 50), assistant("a" * 50))
]
CHAT = [system("Rules"), *TURNS, user("Go")]


@pytest.fixture(scope="module")
def endless(server):
    return server.create_endless()


def tight(server, model, room, **options):
    """Options under which the chat leaves this many tokens for the reply."""
    length = server.chat(model, *CHAT, options={"num_predict": 1})["prompt_eval_count"]
    return {"num_ctx": length + room, **options}


@pytest.mark.parametrize("room", [0, 10])
def test_a_chat_that_fits_loses_nothing(server, room):
    model = server.create()
    options = tight(server, model, room)
    assert "Question 0" in server.rendered(model, *CHAT, options=options)
    reply = server.chat(model, *CHAT, options=options)
    assert (reply["message"]["content"], reply["done_reason"]) == ("Hello, world!", "stop")
    assert len(reply.get("warnings", [])) == (not room)


def test_a_reply_that_fills_the_context_goes_on_without_old_turns(server, endless):
    options = tight(server, endless, 11, num_predict=100)
    *parts, last = server.stream("/api/chat", model=endless, messages=CHAT, options=options)
    assert "".join(part["message"]["content"] for part in parts) == "".join(TICK_TOCK) * 50
    assert (last["eval_count"], last["prompt_eval_count"]) == (100, options["num_ctx"] - 11)
    (warning,) = last["warnings"]
    assert warning.startswith("The chat was truncated after 11 tokens of the reply")


def test_a_client_that_stops_reading_does_not_hold_the_model(server):
    model = server.create_endless()
    turns = [each for _ in range(20) for each in (user("q" * 500), assistant("a"))]
    body = {"messages": [*turns, user("Go")], "options": {"num_ctx": 16384, "num_predict": 9000}}
    with server.asked(
        "/api/chat", model=model, keep_alive=0, logprobs=True, top_logprobs=20, **body
    ):
        assert eventually(lambda: model in server.names("/api/ps"))
        assert eventually(lambda: model not in server.names("/api/ps"), 120)


def test_the_next_turn_starts_from_the_cache(server):
    model = server.create(("1", "2", "3", "4", "5"))
    options = tight(server, model, 2)
    reply = server.chat(model, *CHAT, options=options)
    after = server.chat(model, *CHAT, reply["message"], user("More"), options=options)
    assert after["prompt_eval_count"] - after["prompt_eval_cached_count"] < 32


def test_with_nothing_left_to_drop_the_reply_ends_with_length(server, endless):
    options = tight(server, endless, 11)
    least = server.chat(endless, CHAT[0], CHAT[-1], options=options)
    reply = server.chat(endless, *CHAT, options=options)
    assert (reply["done_reason"], reply["eval_count"]) == ("length", least["eval_count"])
    assert "the oldest 10 of its 12 messages" in reply["warnings"][-2]
    assert reply["warnings"][-1].endswith("is full.")


@pytest.mark.parametrize("field", ["shift", "truncate"])
def test_a_client_can_forbid_it(server, endless, field):
    reply = server.chat(endless, *CHAT, options=tight(server, endless, 11), **{field: False})
    assert (reply["done_reason"], reply["eval_count"]) == ("length", 11)


@pytest.mark.parametrize(("truncation", "tokens"), [("disabled", 11), ("auto", 100)])
def test_on_v1_it_takes_truncation_auto(server, endless, truncation, tokens):
    server.call(
        "/api/create", model="tight", **{"from": endless}, parameters=tight(server, endless, 11)
    )
    reply = server.call(
        "/v1/responses", model="tight", input=CHAT, truncation=truncation, max_output_tokens=100
    )
    assert reply["usage"]["output_tokens"] == tokens


def test_the_sampler_keeps_its_state(server):
    model = server.create()  # Its logits depend on the last token alone.
    sampling = {"seed": 5, "temperature": 30, "mirostat": 2, "num_predict": 60}
    sampling["logit_bias"] = {str(token): False for token in range(EOS + 3)}
    whole = server.chat(model, *CHAT, options=sampling)
    shifted = server.chat(model, *CHAT, options=tight(server, model, 20, **sampling))
    assert shifted["warnings"]
    assert (shifted["message"], shifted["eval_count"]) == (whole["message"], 60)


def test_a_grammar_and_a_stop_string_hold_across_the_cut(server, endless):
    schema = {"type": "object", "properties": {"river": {"const": "Amazon"}}, "required": ["river"]}
    schema["additionalProperties"] = False
    reply = server.chat(endless, *CHAT, format=schema, options=tight(server, endless, 5))
    assert json.loads(reply["message"]["content"]) == {"river": "Amazon"}
    reply = server.chat(endless, *CHAT, options=tight(server, endless, 2, stop=["tock tick"]))
    assert (reply["message"]["content"], reply["done_reason"]) == ("tick ", "stop")


@pytest.mark.parametrize("architecture", ["llama", "jamba"])
def test_the_rest_of_the_reply_is_what_the_shorter_chat_gives(server, tmp_path, architecture):
    path = write_random_model(tmp_path / "random.gguf", architecture)
    model = server.create_from(path, template="{{ range .Messages }}{{ .Content }}|{{ end }}")
    letters = {str(EOS + 1 + byte): 50 for byte in b"ABCDEFGH"}
    plain = {"temperature": 0, "repeat_penalty": 1, "logit_bias": letters}
    reply = server.chat(model, *CHAT, options=tight(server, model, 6, num_predict=20, **plain))
    text = reply["message"]["content"]
    dropped = int(reply["warnings"][0].partition("oldest ")[2].split()[0])
    kept = server.rendered(model, CHAT[0], *CHAT[1 + dropped :])
    rest = server.generate(model, kept + text[:6], raw=True, options={"num_predict": 14, **plain})
    assert (len(text), text[6:]) == (20, rest["response"])
