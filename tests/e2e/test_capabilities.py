"""What clients learn of a model before they use it, and the defaults that they then get."""

import pytest

from tests.support.fake_hub import fake_hub
from tests.support.harness import HELLO, HELLO_TEXT
from tests.support.random_gguf import write_random_model
from tests.support.scripted_gguf import CHATML, write_model
from tests.support.splitting import write_split

THINKER = (
    "{{ tools | tojson if tools }}{% if enable_thinking %}"
    "{% set effort = reasoning_effort | default('low') %}"
    "[{{ effort if effort in ['low', 'xhigh'] else raise_exception('No') }}]{% endif %}"
) + CHATML


@pytest.fixture(scope="module")
def thinker(server):
    return server.create(gguf={"chat_template": THINKER, "context_length": 777})


def listed(server, name):
    return next(each for each in server.get("/api/tags")["models"] if each["name"] == name)


def test_the_list_has_each_models_capabilities_and_lengths(server, hello, thinker):
    assert listed(server, hello)["capabilities"] == ["completion"]
    entry = listed(server, thinker)
    assert entry["capabilities"] == ["completion", "thinking", "tools"]
    assert (entry["details"]["context_length"], entry["details"]["embedding_length"]) == (777, 64)


def test_the_list_follows_a_model_that_is_replaced(server, hello, thinker):
    for source, count in ((hello, 1), (thinker, 3)):
        server.http.post("/api/copy", json={"source": source, "destination": "same"})
        assert len(listed(server, "same:latest")["capabilities"]) == count


def test_a_model_whose_weights_are_damaged_is_still_listed(server):
    name = server.create(["Soon", " damaged"])
    digest = server.upload((server.folder / "new.gguf").read_bytes())
    (server.folder / "models/blobs" / digest.replace(":", "-")).write_bytes(b"nonsense")
    assert "capabilities" not in listed(server, name)


def test_show_has_the_values_of_think(server, hello, thinker):
    shown = [server.call("/api/show", model=name)["thinking"] for name in (hello, thinker)]
    assert shown == [
        {"values": [False], "default": False},
        {"values": [False, "low", "xhigh"], "default": "low"},
    ]


@pytest.mark.parametrize(
    ("think", "start"), [(None, "[low]"), ("xhigh", "[xhigh]"), (False, "<|im_start|>")]
)
def test_a_model_thinks_unless_told_not_to(server, thinker, think, start):
    assert server.rendered(thinker, think=think).startswith(start)


def test_a_level_that_the_model_lacks_is_replaced_or_refused(server, thinker):
    reply = server.generate(thinker, think="max")
    assert reply["warnings"] == ["The model has no thinking level 'max', so it uses 'xhigh'."]
    error = server.error(400, "/api/generate", model=thinker, prompt="Hi", think="hard")
    assert error.endswith('"low", "xhigh"')


@pytest.mark.parametrize("effort", ["xhigh", "ultra"])
def test_the_highest_efforts_reach_the_models_highest_level(server, thinker, effort):
    def count(effort):
        body = {"model": thinker, "input": "Hi", "reasoning": {"effort": effort}}
        return server.call("/v1/responses/input_tokens", **body)["input_tokens"]

    assert count(effort) - count("low") == len("xhigh") - len("low")


def test_repeats_are_not_penalised_by_default(server, tmp_path):
    model = server.create_from(write_random_model(tmp_path / "random.gguf"))

    def reply(**options):
        options |= {"temperature": 0, "num_predict": 60}
        return server.generate(model, "The quick brown fox jumps", options=options)["context"]

    assert reply() == reply(repeat_penalty=1) != reply(repeat_penalty=1.1)


def test_ollama_push_gets_past_its_question_about_the_account(server):
    assert server.call("/api/me")["name"] == ""


def test_a_split_gguf_is_pulled_from_the_hub_and_runs(new_server, tmp_path):
    (tmp_path / "repo/F32").mkdir(parents=True)
    whole = write_model(tmp_path / "whole.gguf", HELLO)
    assert len(write_split(whole, tmp_path / "repo/F32/m-F32.gguf")) == 3
    with fake_hub({"me/split": tmp_path / "repo"}) as hub:
        server = new_server(HF_ENDPOINT=hub.url, HF_HUB_OFFLINE="0")
        server.call("/api/pull", model="hf.co/me/split")
    assert server.generate("hf.co/me/split")["response"] == HELLO_TEXT
    details = [
        listed(server, name)["details"] for name in ("hf.co/me/split:latest", server.create())
    ]
    assert details[0] == details[1]
