import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.harness import eventually
from tests.support.ollama_ggufs import FOLDER, REQUEST, write_early_gpt_oss, write_header

OLLAMAS_ANSWERS = json.loads((FOLDER / "reference.json").read_text())
GPT_OSS = FOLDER / "gpt-oss.gguf"


def translations(server):
    return list(server.folder.glob("home/translations/**/*.gguf"))


@pytest.mark.parametrize("name", OLLAMAS_ANSWERS)
def test_a_model_that_ollama_converted_gives_ollamas_probabilities(server, tmp_path, name):
    is_early = name.endswith("early")
    path = write_early_gpt_oss(tmp_path / "m.gguf") if is_early else FOLDER / f"{name}.gguf"
    model = server.create_from(path)
    assert len(OLLAMAS_ANSWERS[name]) == 3
    for case in OLLAMAS_ANSWERS[name]:
        reply = server.generate(model, case["prompt"], **REQUEST)
        top = [entry["logprob"] for entry in reply["logprobs"][0]["top_logprobs"]]
        assert reply["prompt_eval_count"] == case["tokens"]
        assert top == pytest.approx(case["logprobs"], abs=0.06)
    server.delete(model)


def test_a_translation_is_made_once_when_first_needed_and_goes_with_its_blob(server):
    model, before = server.create_from(GPT_OSS), server.log.count("translating")
    shown = server.call("/api/show", model=model)
    assert shown["model_info"]["general.architecture"] == "gptoss"
    assert "translated copy" in shown["warnings"][0]
    assert server.call("/api/generate", model=model, keep_alive=0)["done_reason"] == "unload"
    assert translations(server) == []

    with ThreadPoolExecutor() as threads:
        replies = list(threads.map(lambda _: server.generate(model, **REQUEST), range(3)))
    assert [reply["eval_count"] for reply in replies] == [1, 1, 1]
    assert server.log.count("translating") == before + 1
    assert server.children("translate_main") == []
    blobs = (server.folder / "models/blobs").iterdir()
    assert GPT_OSS.read_bytes() in [blob.read_bytes() for blob in blobs]

    server.create_from(GPT_OSS, name="twin")
    server.delete(model)
    assert len(translations(server)) == 1
    server.delete("twin")
    assert translations(server) == []


def test_the_translation_of_a_file_in_place_changes_and_goes_with_it(new_server, tmp_path):
    (tmp_path / "ggufs").mkdir()
    source = shutil.copyfile(GPT_OSS, tmp_path / "ggufs/oss.gguf")
    server = new_server(PUNA_MODEL_DIRS=str(source.parent))
    assert server.call("/api/tokenize", model="oss", content="hello")["tokens"] == [264]
    (first,) = translations(server)
    source.touch()
    server.call("/api/tokenize", model="oss", content="hello")
    (second,) = translations(server)
    assert first != second
    source.unlink()
    server = new_server()
    assert eventually(lambda: not translations(server))


def test_a_family_without_a_translation_is_refused_with_what_to_pull_instead(server, tmp_path):
    model = server.create_from(write_header(tmp_path / "m.gguf", "qwen25vl", tensors=["v.x"]))
    error = server.error(400, "/api/generate", model=model, prompt="Hi")
    assert all(part in error for part in (model, "qwen2.5vl", "hf.co/ggml-org/Qwen2.5-VL"))
    assert server.call("/api/show", model=model)["warnings"][0] in error


def test_a_file_that_cannot_be_translated_says_why_and_leaves_nothing(server, tmp_path):
    model = server.create_from(write_header(tmp_path / "m.gguf", "gptoss", tensors=["x"]))
    error = server.error(400, "/api/generate", model=model, prompt="Hi")
    assert "could not be translated" in error
    assert "no matrix blk.0.ffn_gate_exps.weight" in error
    assert translations(server) == []
