"""Models with a draft: creating, showing, moving and running them."""

import json
import re

import numpy as np
import pytest

from puna.options import draft_limits, merge_options
from puna.store.manifests import DRAFT
from tests.support.draft_ggufs import write_qwen35
from tests.support.fake_registry import digest_of, fake_registry
from tests.support.harness import HELLO, HELLO_TEXT, eventually, user
from tests.support.scripted_gguf import finish_gguf, start_gguf, vocabulary, write_model
from tests.support.splitting import write_split


@pytest.fixture(scope="module")
def hello(server):
    return server.create()


def draft_bytes(server, reply=HELLO, context_length=1024, **more):
    path = server.folder / "draft.gguf"
    return write_model(path, reply, context_length=context_length, **more).read_bytes()


def files_of(server, data):
    return {"draft.gguf": server.upload(data)}


def manifest_of(server, name):
    [path] = server.folder.glob(f"models/manifests/*/*/{name}/latest")
    return json.loads(path.read_bytes())


def blob(server, digest):
    return server.folder / "models/blobs" / digest.replace(":", "-")


def drafts_of(server, name):
    return [e["digest"] for e in manifest_of(server, name)["layers"] if e["mediaType"] == DRAFT]


def heads_bytes(server, width, *, with_trunk=False):
    writer = start_gguf(
        server.folder / "heads.gguf", "llama", vocabulary(HELLO, ("<|im_start|>", "<|im_end|>"))
    )
    if with_trunk:
        writer.add_tensor("blk.0.attn_norm.weight", np.ones(width, np.float32))
    writer.add_embedding_length(width)
    writer.add_block_count(2)
    writer.add_nextn_predict_layers(1)
    writer.add_tensor("blk.1.nextn.eh_proj.weight", np.zeros((width, 2 * width), np.float32))
    return finish_gguf(writer).read_bytes()


def test_a_draft_is_stored_as_ollama_stores_it_and_lasts_as_long_as_a_model_has_it(server, hello):
    data = draft_bytes(server, context_length=1001)
    base = {"from": hello}
    server.call("/api/create", model="fast", draft_files=files_of(server, data), **base)
    assert drafts_of(server, "fast") == [digest_of(data)]
    config = json.loads(blob(server, manifest_of(server, "fast")["config"]["digest"]).read_bytes())
    assert config["draft"] == {"model_format": "gguf", "architecture": "llama"}
    shown = server.call("/api/show", model="fast")
    assert f"\nDRAFT {blob(server, digest_of(data))}\n" in shown["modelfile"]
    assert (shown["draft"]["kind"], shown["draft"]["architecture"]) == ("model", "llama")

    server.call("/api/create", model="heir", system="Be brief.", **{"from": "fast"})
    server.delete("fast")
    assert drafts_of(server, "heir") == [digest_of(data)]
    assert blob(server, digest_of(data)).exists()

    server.call("/api/create", model="heir", draft=hello, **{"from": "heir"})
    assert drafts_of(server, "heir") == [manifest_of(server, hello[:-7])["layers"][0]["digest"]]
    assert not blob(server, digest_of(data)).exists()


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((*HELLO, *(f"[PAD{n}]" for n in range(128))), None),
        (("Hello", ",", " world", "[PAD0]"), None),
        ((*HELLO, *(f"[PAD{n}]" for n in range(129))), "at most 128 entries of padding"),
        (("Hello", ";", " world", "!"), "is ';', and the model's is ','"),
    ],
)
def test_a_drafts_vocabulary_may_differ_only_in_padding(server, hello, reply, cause):
    body = {
        "model": "x",
        "from": hello,
        "draft_files": files_of(server, draft_bytes(server, reply)),
    }
    response = server.http.post("/api/create", json=body)
    assert response.status_code == (400 if cause else 200)
    assert (cause or "success") in response.text


def test_heads_among_a_models_files_become_its_draft_if_they_are_its_own(server):
    files = {"m.gguf": server.upload(draft_bytes(server))}
    heads = {"mtp-m.gguf": server.upload(heads_bytes(server, 64))}
    server.call("/api/create", model="mtp", files=files | heads)
    assert drafts_of(server, "mtp") == [heads["mtp-m.gguf"]]
    assert server.call("/api/show", model="mtp")["draft"]["kind"] == "mtp"

    wrong = {"mtp-m.gguf": server.upload(heads_bytes(server, 128))}
    assert "a width of 128" in server.error(400, "/api/create", model="x", files=files | wrong)


def test_a_models_own_heads_are_shown_only_if_they_can_run(server):
    usable = server.create_from(write_qwen35(server.folder / "qwen35.gguf"))
    assert server.call("/api/show", model=usable)["draft"] == {"kind": "mtp"}
    files = {"m.gguf": server.upload(heads_bytes(server, 64, with_trunk=True))}
    server.call("/api/create", model="idle-heads", files=files)
    assert "draft" not in server.call("/api/show", model="idle-heads")


def test_a_modelfiles_draft_is_quantised_on_request_and_an_error_names_its_line(real, puna, hello):
    draft_bytes(real, context_length=1002)
    modelfile = real.folder / "Modelfile"
    modelfile.write_text(f"FROM {hello}\nDRAFT ./draft.gguf\n")
    result = puna("create", "small", "-f", modelfile, "--draft-quantize", "q8_0")
    assert result.code == 0, result.err
    shown = real.call("/api/show", model="small")
    assert shown["draft"]["quantization_level"] == "Q8_0"
    assert shown["details"]["quantization_level"] == "F32"

    for absent, cause in (("absent", "model 'absent"), ("absent.gguf", "the file")):
        modelfile.write_text(f"FROM {hello}\nDRAFT {absent}\n")
        assert f"line 2: {cause}" in puna("create", "small", "-f", modelfile).err


@pytest.mark.parametrize(
    "line", ['draft "my draft/d.gguf"', "\tDraft\t./my draft ", 'DRAFT """{stored}"""']
)
def test_a_draft_in_any_form_is_shown_as_a_modelfile_that_makes_it_again(
    real, puna, hello, tmp_path, line
):
    (tmp_path / "my draft").mkdir()
    path = write_model(tmp_path / "my draft/d.gguf", HELLO, context_length=1003)
    line, modelfile = line.format(stored=real.create_from(path)), tmp_path / "Modelfile"
    text = f"{line}\r\nFROM {hello}\r\n"
    for name in ("formed", "again"):
        modelfile.write_bytes(text.encode())
        assert puna("create", name, "-f", modelfile) == (0, "success\n", "")
        assert drafts_of(real, name) == [digest_of(path.read_bytes())]
        text = puna("show", name, "--modelfile").out


def test_a_split_draft_runs_whether_it_was_uploaded_or_pulled(server, hello, tmp_path):
    whole = write_model(tmp_path / "whole.gguf", HELLO, context_length=1004)
    parts = {path.name: path.read_bytes() for path in write_split(whole, tmp_path / "d.gguf")}
    files = {name: server.upload(data) for name, data in parts.items()}
    server.call("/api/create", model="joined", draft_files=files, **{"from": hello})
    with fake_registry() as registry:
        layers = {f"part{index}": data for index, data in enumerate(parts.values())}
        pulled = registry.publish("team/split:v1", model=whole.read_bytes(), **layers)
        manifest = registry.manifests["team/split", "v1"]
        registry.manifests["team/split", "v1"] = re.sub(rb"\.part\d", b".draft", manifest)
        server.call("/api/pull", model=pulled, insecure=True)
    for name in ("joined", pulled):
        reply = server.generate(name)
        assert (reply["response"], reply.get("warnings")) == (HELLO_TEXT, None)
        assert server.call("/api/show", model=name)["draft"]["kind"] == "model"


def test_a_pulled_draft_is_pushed_on_and_a_wrong_one_costs_only_the_drafts(server):
    wrong = draft_bytes(server, ("Bye",))
    with fake_registry() as registry:
        name = registry.publish("team/m:v1", model=draft_bytes(server), draft=wrong)
        server.call("/api/pull", model=name, insecure=True)
        copy = f"{registry.host}/other/m:v1"
        server.http.post("/api/copy", json={"source": name, "destination": copy})
        server.call("/api/push", model=copy, insecure=True)
        assert ("other/m", digest_of(wrong)) in registry.owned
    reply = server.generate(name)
    assert reply["response"] == HELLO_TEXT
    assert "draft is not used, as it has another vocabulary" in reply["warnings"][0]


@pytest.mark.parametrize(
    ("published", "asked", "limits"),
    [
        (None, None, (None, None)),
        (2, None, (None, 2)),
        (0, None, (0, 0)),
        (0, 7, (0, 0)),
        (2, 0, (0, 0)),
        (2, 7, (7, 7)),
        (2, -1, (None, None)),
    ],
)
def test_only_a_requests_draft_length_caps_lookups_in_the_prompt(published, asked, limits):
    parameters = {} if published is None else {"draft_num_predict": published}
    overrides = {"draft_num_predict": asked}
    assert draft_limits(merge_options(parameters, overrides), parameters, overrides) == limits


def test_replies_the_log_and_the_metrics_agree_on_the_tokens_that_were_drafted(server):
    model = server.create_endless(2048)
    options = {"num_predict": 200, "temperature": 0}
    reply = server.generate(model, options=options)
    drafted, accepted = reply["draft_count"], reply["draft_accepted_count"]
    assert 0 < accepted <= drafted
    line = f"draft_tokens={drafted} draft_accepted_tokens={accepted} "
    assert eventually(lambda: line in server.log)
    series = f'puna_draft_tokens_accepted_total{{model="{model}"}} {accepted}.0'
    assert series in server.http.get("/metrics").text
    assert server.generate(model, options=options | {"draft_num_predict": 0})["draft_count"] == 0


def test_openais_usage_and_a_verbose_run_count_the_drafts(real, puna):
    model = real.create_endless(2048)
    reply = real.call("/v1/chat/completions", model=model, messages=[user("Hi")], max_tokens=200)
    details = reply["usage"]["completion_tokens_details"]
    assert details["accepted_prediction_tokens"] > details["rejected_prediction_tokens"] == 0
    line = f"draft_accepted_tokens={details['accepted_prediction_tokens']} "
    assert eventually(lambda: line in real.log)

    real.call("/api/create", model=model, parameters={"num_predict": 200}, **{"from": model})
    timings = puna("run", model, "Hi", "--verbose").err
    assert re.search(r"^draft accepted: +([1-9]\d*) of \1 token", timings, re.M)
