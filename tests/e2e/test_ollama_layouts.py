import base64
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from puna.convert.translate_main import write_translation
from puna.gguf.header import read_header
from puna.gguf.ollama_layouts import find_ollama_layout
from tests.support.attachments import image_file, write_projector, write_seeing_model
from tests.support.harness import eventually
from tests.support.ollama_ggufs import FOLDER, REQUEST, ask, write_family, write_header

OLLAMAS_ANSWERS = json.loads((FOLDER / "reference.json").read_text())
GPT_OSS = FOLDER / "gpt-oss.gguf"
TRANSLATED_BY_THE_SERVER = ("gemma3-1b", "gpt-oss-early", "qwen3.5", "embeddinggemma")


def translated_here(path):
    """This saves starting a process for each translation, which would double the tests' time."""
    header = read_header(path)
    translation = find_ollama_layout(header).translation
    plans = {path.with_name("text.gguf"): translation.plan(header)}
    if translation.projector and header.integer(f"{header.architecture}.vision.block_count", 0):
        plans[path.with_name("mmproj.gguf")] = translation.projector.plan(header)
    for destination, plan in plans.items():
        write_translation(header, plan, destination)
    return list(plans)


def translations(server):
    return list(server.folder.glob("home/translations/**/*-00001-of-00002.gguf"))


@pytest.mark.parametrize("name", OLLAMAS_ANSWERS)
def test_a_model_that_ollama_converted_gives_ollamas_numbers(server, tmp_path, name):
    path = write_family(name, tmp_path / "m.gguf")
    paths = [path] if name in TRANSLATED_BY_THE_SERVER else translated_here(path)
    model, files = "family", {each.name: server.upload(each.read_bytes()) for each in paths}
    server.call("/api/create", model=model, files=files)
    assert len(OLLAMAS_ANSWERS[name]) >= 3
    for case in OLLAMAS_ANSWERS[name]:
        tokens, values = ask(server.call, model, case)
        assert tokens == case["tokens"]
        assert values == pytest.approx(case["values"], abs=0.003 if "text" in case else 0.05)
    server.delete(model)


def test_rope_options_reach_a_model_whose_architecture_was_renamed(server, tmp_path):
    model = server.create_from(write_family("olmo3", tmp_path / "m.gguf"))
    case = OLLAMAS_ANSWERS["olmo3"][0]
    options = REQUEST["options"] | {"rope_frequency_base": 20}
    reply = server.generate(model, case["prompt"], **REQUEST | {"options": options})
    top = [entry["logprob"] for entry in reply["logprobs"][0]["top_logprobs"]]
    assert top != pytest.approx(case["values"], abs=0.05)
    server.delete(model)


def test_a_tower_that_would_give_wrong_numbers_is_refused_with_what_to_pull(server, tmp_path):
    model = server.create_from(write_family("deepseek-ocr", tmp_path / "m.gguf"))
    assert "vision" not in server.call("/api/show", model=model)["capabilities"]
    image = base64.b64encode(image_file(0)).decode()
    error = server.error(400, "/api/generate", model=model, prompt="Hi", images=[image])
    assert "made for llama.cpp, with its mmproj" in error
    server.delete(model)


def test_an_early_llava_projector_sees_as_one_that_names_its_type(server, tmp_path):
    typed = write_projector(tmp_path / "p.gguf", "mlp").read_bytes()
    early = typed.replace(b"clip.projector_type", b"clip.something_else")
    weights = write_seeing_model(tmp_path / "m.gguf").read_bytes()
    answers = []
    for name, data in {"typed": typed, "early": early}.items():
        files = {"m.gguf": server.upload(weights), "p.gguf": server.upload(data)}
        server.call("/api/create", model=name, files=files)
        answers.append(ask(server.call, name, {"prompt": "[img-0]", "image": (32, 32, 0)}))
        server.delete(name)
    assert answers[0] == answers[1]
    assert len(answers[0][1]) == 20


def test_a_translation_is_made_once_when_first_needed_and_goes_with_its_blob(server):
    model, before = server.create_from(GPT_OSS), server.log.count("translating")
    shown = server.call("/api/show", model=model)
    assert shown["model_info"]["general.architecture"] == "gptoss"
    assert "translation" in shown["warnings"][0]
    assert server.call("/api/generate", model=model, keep_alive=0)["done_reason"] == "unload"
    assert translations(server) == []

    with ThreadPoolExecutor() as threads:
        replies = list(threads.map(lambda _: server.generate(model, **REQUEST), range(3)))
    assert [reply["eval_count"] for reply in replies] == [1, 1, 1]
    assert server.log.count("translating") == before + 1
    assert server.children("translate_main") == []
    assert read_header(*translations(server)).tensors == []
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
    (old_copies := server.folder / "home/translations/v1" / ("a" * 32)).mkdir(parents=True)
    server = new_server()
    assert eventually(lambda: not translations(server))
    assert not old_copies.parent.exists()


def test_a_family_without_a_translation_is_refused_with_what_to_pull_instead(server, tmp_path):
    model = server.create_from(write_header(tmp_path / "m.gguf", "mllama", tensors=["v.x"]))
    error = server.error(400, "/api/generate", model=model, prompt="Hi")
    assert all(part in error for part in (model, "llama3.2-vision", "made for llama.cpp"))
    assert server.call("/api/show", model=model)["warnings"][0] in error


def test_a_file_that_cannot_be_translated_says_why_and_leaves_nothing(server, tmp_path):
    model = server.create_from(write_header(tmp_path / "m.gguf", "gptoss", tensors=["x"]))
    error = server.error(400, "/api/generate", model=model, prompt="Hi")
    assert "could not be translated" in error
    assert "no matrix blk.0.ffn_gate_exps.weight" in error
    assert translations(server) == []
