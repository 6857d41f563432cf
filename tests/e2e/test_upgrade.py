"""A store and a PUNA_HOME that release 0.1 wrote open whole."""

import json
import tarfile
from pathlib import Path

import pytest

from tests.released.write import PINS
from tests.support.harness import system, user
from tests.support.random_gguf import write_random_model
from tests.support.scripted_gguf import vocabulary

ONE_TOKEN = {"options": {"num_predict": 1}}


@pytest.fixture
def released(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "released/0.1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def pinned(server):
    return sorted(each["model"] for each in server.get("/api/cache")["prompts"] if each["pinned"])


def recorded(folder):
    pins = [json.loads(path.read_text()) for path in folder.glob("home/pins/v1/*")]
    return {
        (pin["origin"]["name"].removesuffix(":latest"), pin["role"], pin["text"]) for pin in pins
    }


def cached(server, name, role, text):
    if role == "raw":
        reply = server.generate(name, f"{text} So", raw=True, **ONE_TOKEN)
    else:
        messages = [system(text), user("Why?")] if role == "system" else [user(f"{text} Why?")]
        reply = server.chat(name, *messages, **ONE_TOKEN)
    return reply["prompt_eval_cached_count"]


def test_models_and_pins_open_whole_and_the_pins_outlast_their_weights(released, new_server):
    server = new_server()
    assert sorted(server.names()) == [
        f"{n}:latest" for n in ("briefed", "guide", "tuned", "windowed")
    ]
    shown = server.call("/api/show", model="briefed")
    assert (shown["system"], shown["parameters"].split()) == ("Be brief.", ["temperature", "0.5"])
    assert pinned(server) == sorted(f"{name}:latest" for name, _, _ in PINS)
    # A raw pin served every name with its weights, and nothing tells which of them it was for.
    assert recorded(released) == {*PINS, ("briefed", *PINS[1][1:])}
    assert not (released / "home/cache/v1").exists()
    assert "of snapshots in an earlier format" in server.log

    kinds = vocabulary(control_tokens=("<|im_start|>", "<|im_end|>"))  # Every byte's id moves.
    server.create_from(write_random_model(released / "new.gguf", kinds=kinds), "guide")
    for name, role, text in PINS:
        assert cached(server, name, role, text) >= len(text), (name, role)
    assert "Traceback" not in server.log


def test_pins_wait_for_a_store_that_is_not_mounted_and_go_with_their_names(released, new_server):
    server = new_server(OLLAMA_MODELS=str(released / "absent"))
    assert len(pinned(server)) == len(PINS)
    for manifest in released.glob("models/manifests/*/*/windowed/latest"):
        manifest.unlink()
    (released / "models").rename(released / "absent")
    assert pinned(server) == ["briefed:latest", "guide:latest", "guide:latest", "tuned:latest"]
    assert not (released / "home/cache/v1").exists()
