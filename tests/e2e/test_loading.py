"""What is loaded when, and what needs no loading."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.harness import FOR_EVER, HELLO_TEXT, eventually
from tests.support.scripted_gguf import BOS, finish_gguf, start_gguf, vocabulary


def test_no_prompt_loads_and_with_keep_alive_zero_unloads(new_server):
    server = new_server()
    model = server.create()
    assert server.get("/health") == {
        "status": "ok",
        "slots_idle": 0,
        "slots_processing": 0,
        "models": [],
    }
    assert server.call("/api/generate", model=model)["done_reason"] == "load"
    assert (server.get("/health")["slots_idle"], server.names("/api/ps")) == (8, [model])
    assert server.call("/api/chat", model=model, keep_alive=0)["done_reason"] == "unload"
    assert (server.names("/api/ps"), server.children()) == ([], [])


@pytest.mark.parametrize("keep_alive", [0, "300ms"])
def test_a_model_is_unloaded_when_its_keep_alive_runs_out(server, keep_alive):
    model = server.create([f"for {keep_alive}"])
    assert server.generate(model, keep_alive=keep_alive)["response"] == f"for {keep_alive}"
    assert eventually(lambda: model not in server.names("/api/ps"))


def test_an_unload_waits_for_a_running_reply(new_server):
    server = new_server()
    model = server.create_endless()
    with server.silent_client(model=model, stream=False, options=FOR_EVER):
        assert eventually(server.busy_slots)
        server.call("/api/generate", model=model, keep_alive=0)
        assert server.busy_slots()
    assert eventually(lambda: not server.children())


def test_models_take_turns_when_only_one_may_be_loaded(new_server):
    server = new_server(OLLAMA_MAX_LOADED_MODELS="1")
    words = ["one ", "two ", "three "]
    models = [server.create([word]) for word in words]
    with ThreadPoolExecutor(3) as clients:
        assert [reply["response"] for reply in clients.map(server.generate, models)] == words
    assert len(server.children()) == 1


def test_names_that_share_weights_share_a_worker(new_server):
    server = new_server()
    for model in (server.create(), server.create(system="Be brief.")):
        assert server.generate(model)["response"] == HELLO_TEXT
    assert len(server.children()) == 1


def test_the_bodies_of_requests_for_replies_are_saved_if_asked(new_server, tmp_path):
    server = new_server(OLLAMA_DEBUG_LOG_REQUESTS="1", TMPDIR=str(tmp_path))
    model, prompt = server.create(), "Grüße " * 50_000
    server.generate(model, prompt)
    (saved,) = tmp_path.glob("puna-requests-*/*")
    assert json.loads(saved.read_bytes()) == {"model": model, "prompt": prompt, "stream": False}
    assert str(saved) in server.log


def test_slots_show_counts_and_no_text(server):
    with server.silent_client(
        model=server.create_endless(), prompt="secret", raw=True, options=FOR_EVER
    ):
        (slot,) = eventually(lambda: [s for s in server.busy_slots() if s["state"] == "generating"])
        assert slot["prompt_tokens"] == 1 + len("secret")
        assert "secret" not in server.http.get("/slots").text


@pytest.mark.parametrize("prefix", ["", "/api"])
def test_tokenize_and_detokenize_undo_each_other(server, hello, prefix):
    text = "Grüße\x00 <|im_end|>"
    tokens = server.call(f"{prefix}/tokenize", model=hello, content=text)["tokens"]
    assert len(tokens) == len("Grüße\x00 ".encode()) + 1
    assert server.call(f"{prefix}/detokenize", model=hello, tokens=tokens) == {"content": text}


def test_tokenize_has_llama_servers_switches(server, hello):
    def tokens(content, **switches):
        return server.call("/tokenize", model=hello, content=content, **switches)["tokens"]

    assert (tokens(""), tokens("", add_special=True)) == ([], [BOS])
    assert (len(tokens("</s>")), len(tokens("</s>", parse_special=False))) == (1, 4)
    assert [token["piece"] for token in tokens("aé", with_pieces=True)] == ["a", [0xC3], [0xA9]]
    assert "tokens: token id 9999" in server.error(400, "/detokenize", model=hello, tokens=[9999])


def test_counting_tokens_loads_and_evicts_nothing_and_needs_no_tensors(new_server, tmp_path):
    server = new_server(OLLAMA_MAX_LOADED_MODELS="1")
    bare = server.create_from(finish_gguf(start_gguf(tmp_path / "v.gguf", "llama", vocabulary())))
    loaded, other = server.create(), server.create(["Bye"])
    assert "model is required" in server.error(400, "/tokenize", content="abc")
    server.generate(loaded)
    for model in (bare, other, None):
        assert len(server.call("/tokenize", model=model, content="abc")["tokens"]) == 3
    assert server.names("/api/ps") == [loaded]
    assert "no tensors" in server.error(400, "/api/generate", model=bare, prompt="Hi")
