import time

import pytest

from puna.errors import ModelFileError, NotFoundError, PunaError, UpstreamError
from puna.registry.hub import Listing
from puna.store.manifests import DRAFT, PROJECTOR, WEIGHTS
from puna.store.names import ModelName
from tests.support.fake_hub import fake_hub
from tests.support.fake_registry import Reply, digest_of

FILES = [
    "BF16/M-BF16-00001-of-00002.gguf",
    "BF16/M-BF16-00002-of-00002.gguf",
    "M-IQ4_XS.gguf",
    "M-Q4_0.gguf",
    "M-Q4_0_4_4.gguf",
    "M-Q4_K_M.gguf",
    "M-UD-Q4_K_XL.gguf",
    "m.fp16.GGUF",
    "mmproj-BF16.gguf",
    "mmproj-F16.gguf",
]


def choose(tag, files=FILES):
    return Listing(ModelName.parse(f"hf.co/me/m:{tag}"), "main", files).choose()


@pytest.fixture
def mirror(tmp_path, weights, monkeypatch):
    """A Hub without registry routes."""
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo/tiny #1-Q8_0.gguf").write_bytes(weights)
    with fake_hub({"me/tiny": tmp_path / "repo"}) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        yield hub


@pytest.fixture
def hub(registry, name, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", registry.url + "/")
    return registry


@pytest.mark.parametrize("host", ["hf.co", "HuggingFace.co"])
def test_the_hub_is_a_registry_that_gets_hf_token_alone(puna, hub, monkeypatch, host):
    monkeypatch.setenv("HF_TOKEN", "hf_member")
    hub.tokens = {"hf_member"}
    puna.pull(f"{host}/team/tiny:v1", insecure=False)
    stored = puna.store.read_manifest(ModelName.parse(f"{host}/team/tiny:v1"))
    assert stored == hub.manifests["team/tiny", "v1"]
    assert hub.requests("token") == []
    assert {each.headers["Authorization"] for each in hub.requests("storage")} == {None}


def test_no_other_registry_gets_hf_token(puna, registry, name, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_member")
    puna.pull(name)
    assert {each.headers["Authorization"] for each in registry.seen} == {None}


def test_without_registry_routes_the_file_is_pulled_and_that_is_said(puna, mirror, weights):
    lines = puna.pull("hf.co/me/tiny:q8_0")
    assert any("taking tiny #1-Q8_0.gguf" in line.status for line in lines)
    assert puna.weights("hf.co/me/tiny:q8_0") == weights
    assert puna.store.list()[0].recipe.config["model_family"] == "llama"
    mirror.downloads.clear()
    puna.pull("hf.co/me/tiny")
    assert mirror.downloads == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_gated_repo_takes_the_saved_login(puna, mirror, tmp_path, encoding):
    mirror.token = "hf_member"
    with pytest.raises(NotFoundError, match=r"not found.*HF_TOKEN"):
        puna.pull("hf.co/me/tiny")
    (tmp_path / ".cache/huggingface").mkdir(parents=True)
    (tmp_path / ".cache/huggingface/token").write_text("hf_member\r\n", encoding)
    assert puna.pull("hf.co/me/tiny")[-1].status == "success"


@pytest.mark.parametrize("variable", ["HUGGING_FACE_HUB_TOKEN", "XDG_CACHE_HOME"])
def test_a_login_is_found_where_huggingface_hub_finds_it(
    puna, mirror, tmp_path, monkeypatch, variable
):
    mirror.token = "hf_member"
    (tmp_path / "huggingface").mkdir()
    (tmp_path / "huggingface/token").write_text("hf_member")
    monkeypatch.setenv("HF_TOKEN", "")
    monkeypatch.setenv(variable, "hf_member" if "TOKEN" in variable else str(tmp_path))
    assert puna.pull("hf.co/me/tiny")[-1].status == "success"


def test_an_expired_login_is_not_reported_as_a_missing_model(puna, mirror, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_old")
    expired = (401, {"X-Error-Message": "Invalid credentials in Authorization header"})
    mirror.failures = [expired, expired]
    with pytest.raises(UpstreamError, match=r"has expired.*hf auth login"):
        puna.pull("hf.co/me/tiny")


def test_a_used_up_rate_limit_is_waited_for(puna, mirror):
    mirror.failures = [(429, {"RateLimit": '"api";r=0;t=1'})]
    started, lines = time.monotonic(), puna.pull("hf.co/me/tiny")
    assert time.monotonic() - started >= 1
    assert any(line.status.endswith("trying again in 1 s") for line in lines)


def test_a_malformed_token_is_refused_and_not_shown(puna, mirror, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret\nmore")
    with pytest.raises(PunaError, match=r"^HF_TOKEN(?!.*secret)"):
        puna.pull("hf.co/me/tiny")


def test_a_passing_fault_of_the_registry_routes_is_not_hidden_by_another_model(puna, mirror):
    mirror.failures = [503] * 3
    with pytest.raises(UpstreamError, match="status 503"):
        puna.pull("hf.co/me/tiny")
    assert mirror.downloads == []


def test_a_large_file_is_known_by_the_hash_on_its_redirect(puna, hub, weights):
    listing = b'{"sha": "abc", "siblings": [{"rfilename": "m.gguf"}]}'
    linked = {"X-Linked-ETag": f'"{digest_of(weights)[7:]}"', "X-Linked-Size": len(weights)}
    redirect = Reply(302, {"Location": f"{hub.storage_url}/storage/{digest_of(weights)}"} | linked)
    hub.faults["other"] = [Reply(200, body=listing), *[redirect] * 8]
    puna.pull("hf.co/me/large")
    assert puna.weights("hf.co/me/large") == weights


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        ("latest", "M-Q4_K_M.gguf"),
        ("q4_0", "M-Q4_0.gguf"),
        ("IQ4_XS", "M-IQ4_XS.gguf"),
        ("UD-Q4_K_XL", "M-UD-Q4_K_XL.gguf"),
        ("Q4_K_XL", "M-UD-Q4_K_XL.gguf"),
        ("F16", "m.fp16.GGUF"),
        ("m-q4_0_4_4.gguf", "M-Q4_0_4_4.gguf"),
    ],
)
def test_a_tag_is_a_quantisation_or_a_file(tag, file):
    assert choose(tag) == {WEIGHTS: [file], PROJECTOR: ["mmproj-F16.gguf"]}


def test_a_tag_that_cannot_be_pulled_gets_the_way_out():
    with pytest.raises(NotFoundError, match="tags are BF16, F16, IQ4_XS, Q4_0,"):
        choose("Q2_K")
    with pytest.raises(ModelFileError, match=r"lacks its part BF16/M-BF16-00002-of-00002\.gguf"):
        choose("BF16", FILES[:1])


@pytest.mark.parametrize("tag", ["bf16", "M-BF16", "M-BF16-00002-of-00002.gguf"])
def test_a_split_gguf_is_chosen_with_all_its_parts_in_order(tag):
    assert choose(tag)[WEIGHTS] == FILES[:2]


@pytest.mark.parametrize(
    ("best", "others"),
    [
        ("m-Q3_K_M", "m-Q2_K m-Q3_K_S m-IQ3_XXS m-IQ1_S"),
        ("m-IQ4_XS", "m-Q3_K_L m-Q5_K_S m-F16"),
        ("m-UD-Q4_K_M", "m-Q8_0"),
        ("m-Q4_K_M-00001-of-00001", "m-Q8_0"),
        ("m-Q2_K", "mtp-m-Q8_0 MTP/m-MTP-Q8_0 eagle3-m-Q4_K_M dflash-m-Q8_0 imatrix_m"),
        ("m-MTP-Q6_K", "mtp-m-Q4_K_M m.imatrix"),
        ("m-imatrix-Q4_K_M", "m-Q8_0"),
    ],
)
def test_without_a_tag_the_best_whole_model_is_chosen(best, others):
    files = sorted(f"{name}.gguf" for name in (best, *others.split()))
    assert choose("latest", files)[WEIGHTS] == [f"{best}.gguf"]


def test_mtp_heads_beside_a_model_come_with_it_unless_it_has_its_own():
    heads = ["mtp-m-F16.gguf", "mtp-m-Q8_0.gguf"]
    assert choose("F16", ["m-F16.gguf", *heads])[DRAFT] == ["mtp-m-F16.gguf"]
    assert choose("Q2_K", ["m-Q2_K.gguf", *heads])[DRAFT] == ["mtp-m-Q8_0.gguf"]
    assert choose("Q2_K", ["m-MTP-Q2_K.gguf", *heads]) == {WEIGHTS: ["m-MTP-Q2_K.gguf"]}


def test_a_draft_head_is_not_taken_for_the_quantisation_that_was_asked_for():
    with pytest.raises(NotFoundError, match=r"tags are Q4_K_M$"):
        choose("Q8_0", ["m-Q4_K_M.gguf", "mtp-m-Q8_0.gguf"])


def test_a_checkpoint_is_converted_unless_the_gguf_asked_for_is_beside_it():
    files = ["config.json", "model.safetensors", "vocabulary.gguf"]
    assert choose("latest", files) == choose("F16", [*files, "m-Q8_0.gguf"]) == {}
    assert choose("Q8_0", [*files, "m-Q8_0.gguf"]) == {WEIGHTS: ["m-Q8_0.gguf"]}
