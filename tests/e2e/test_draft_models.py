"""Models with a draft: creating, showing, moving and placing them."""

import json

import numpy as np
import pytest

from puna.messages.sizes import MIB
from puna.options import draft_limits, merge_options
from puna.pool.estimate import RESERVE_BYTES
from puna.store.manifests import DRAFT
from tests.e2e.machines import GREEDY, create_deep, describe, loaded
from tests.support.fake_registry import digest_of, fake_registry
from tests.support.harness import HELLO, HELLO_TEXT, eventually, running
from tests.support.scripted_gguf import finish_gguf, start_gguf, vocabulary, write_model


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafts")
    with running(folder, **describe(folder, mac_ram=RESERVE_BYTES + 64 * MIB)) as server:
        yield server
        assert "Traceback" not in server.log, server.log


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


def heads_bytes(server, width):
    writer = start_gguf(
        server.folder / "heads.gguf", "llama", vocabulary(HELLO, ("<|im_start|>", "<|im_end|>"))
    )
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


def test_a_modelfiles_draft_is_quantised_on_request_and_an_error_names_its_line(server, hello):
    draft_bytes(server, context_length=1002)
    modelfile = server.folder / "Modelfile"
    modelfile.write_text(f"FROM {hello}\nDRAFT ./draft.gguf\n")
    result = server.puna("create", "small", "-f", modelfile, "--draft-quantize", "q8_0")
    assert result.returncode == 0, result.stderr
    shown = server.call("/api/show", model="small")
    assert shown["draft"]["quantization_level"] == "Q8_0"
    assert shown["details"]["quantization_level"] == "F32"

    modelfile.write_text(f"FROM {hello}\nDRAFT absent\n")
    result = server.puna("create", "small", "-f", modelfile)
    assert "line 2: model 'absent" in result.stderr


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
        (2, 0, (0, 0)),
        (2, 7, (7, 7)),
        (2, -1, (None, None)),
    ],
)
def test_only_a_requests_draft_length_caps_lookups_in_the_prompt(published, asked, limits):
    parameters = {} if published is None else {"draft_num_predict": published}
    overrides = {"draft_num_predict": asked}
    assert draft_limits(merge_options(parameters, overrides), overrides) == limits


def test_a_draft_that_does_not_fit_costs_only_the_drafts_and_one_that_fits_is_counted(server):
    model, large, small = (create_deep(server, blocks) for blocks in (2, 120, 8))
    plain = server.generate(model, options=GREEDY)
    size = loaded(server)[model]["size"]

    server.call("/api/create", model="heavy", draft=large, **{"from": model})
    reply = server.generate("heavy", options=GREEDY)
    assert reply["response"] == plain["response"]
    [warning] = reply["warnings"]
    assert "runs without its draft, as there is no room" in warning
    assert loaded(server)["heavy:latest"]["size"] == size

    server.call("/api/create", model="light", draft=small, **{"from": model})
    reply = server.generate("light", options=GREEDY)
    assert (reply["response"], reply.get("warnings")) == (plain["response"], None)
    assert loaded(server)["light:latest"]["size"] > size + 4 * MIB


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
