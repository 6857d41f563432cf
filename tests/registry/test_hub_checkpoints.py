"""Pulls of safetensors from the Hub."""

import asyncio
import hashlib
import shutil
import subprocess
import sys
from types import SimpleNamespace

import httpx
import pytest

from puna.convert import main
from puna.errors import BadRequestError, ModelFileError, NotFoundError, PunaError, UpstreamError
from puna.ipc.link import Link
from puna.messages.progress import Progress, throttled
from puna.store.names import ModelName
from tests.support.checkpoints import edit_json, write_checkpoint
from tests.support.embedders import write_bert
from tests.support.fake_hub import fake_hub
from tests.support.results import convert, read_gguf

REPO = "me/tiny"
WEIGHTS = "model.safetensors"


class ChildInThisProcess(Link):
    """Stands in for the converter's process, which takes a second to start."""

    is_alive, place, retire = True, "here", None

    def __init__(self, _module, label):
        super().__init__(label)
        self.life = asyncio.get_running_loop().create_future()

    def stop(self, _reason):
        self.life.set_result(None)

    def _send(self, request_id, request):
        try:
            result = main.work(request, lambda line: self._receive(request_id, line, False))
        except PunaError as error:
            result = error
        self._receive(request_id, result, True)


@pytest.fixture
def folder(tmp_path):
    write_checkpoint(tmp_path / "tiny")
    return tmp_path / "tiny"


@pytest.fixture
def hub(folder, monkeypatch):
    monkeypatch.setattr("puna.service.manage.converter_client.Child", ChildInThisProcess)
    monkeypatch.setattr("puna.registry.partial.MIN_PART_BYTES", 2**23)
    monkeypatch.setenv("HF_TOKEN", "hf_stranger")
    with fake_hub({REPO: folder}) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        yield hub


@pytest.fixture
def pull(hub, puna):
    def pull(tag="latest", repo=REPO):
        """Returns the path of the weights."""
        name = f"hf.co/{repo}:{tag}"
        puna.pull(name)
        return puna.store.blobs.path(puna.store.read(ModelName.parse(name)).recipe.files[0].digest)

    return pull


def weight_downloads(hub):
    return [(name, start) for name, start in hub.downloads if name.endswith(".safetensors")]


def fail_halfway(hub, pull):
    hub.cut_at[WEIGHTS] = 100_000
    with pytest.raises(UpstreamError, match=REPO):
        pull()
    hub.cut_at.clear()
    hub.downloads.clear()


@pytest.mark.parametrize(("tag", "meaning"), [("LATEST", "Q8_0"), ("q4_k_m", "Q4_K_M")])
def test_a_pull_quietly_gives_the_converted_checkpoint(pull, folder, capfd, tag, meaning):
    assert pull(tag).read_bytes() == convert(folder, meaning).path.read_bytes()
    assert capfd.readouterr() == ("", "")


def test_only_the_files_that_conversion_needs_are_downloaded(pull, hub, folder):
    (folder / WEIGHTS).unlink()
    write_checkpoint(folder, shards=2)
    needed = sorted(path.name for path in folder.iterdir())
    (folder / "onnx").mkdir()
    for name in ("pytorch_model.bin", "consolidated.safetensors", "onnx/config.json", "a.gguf"):
        (folder / name).write_text("unused")
    pull()
    assert sorted(name for name, _ in hub.downloads) == needed


def test_each_file_is_reported_to_its_last_byte_and_then_the_conversion(puna, hub, folder):
    reports = puna.pull(f"hf.co/{REPO}")
    last = {report.digest: report for report in reports if report.digest}
    content = (folder / WEIGHTS).read_bytes()
    digest = hashlib.sha256(content).hexdigest()
    assert last[f"sha256:{digest}"].status == f"pulling {digest[:12]}"
    assert {len(digest) for digest in last} == {len("sha256:") + 64}
    sizes = sorted(path.stat().st_size for path in folder.iterdir())
    assert sorted((r.completed, r.total) for r in last.values()) == [(size, size) for size in sizes]
    assert reports[-4].status == "converting to GGUF"
    assert reports[-4].completed == reports[-4].total


def test_a_second_of_reports_is_thinned_to_ten_and_the_last(monkeypatch):
    ticks = iter(range(1025))
    clock = SimpleNamespace(monotonic=lambda: next(ticks) / 1024)
    monkeypatch.setattr("puna.messages.progress.time", clock)
    reports = []
    report = throttled(reports.append)
    for completed in range(1025):
        report(Progress("pulling", None, 1024, completed))
    assert [each.completed for each in reports] == [*range(0, 1024, 103), 1024]


def test_a_second_pull_fetches_only_a_repository_that_has_changed(pull, hub, folder):
    first = pull()
    hub.downloads.clear()
    assert (pull(), hub.downloads) == (first, [])
    write_checkpoint(folder, seed=1)
    assert pull() != first
    assert not first.exists()


def test_an_encoder_takes_its_pooling_from_a_subfolder_and_keeps_16_bits(pull, hub, tmp_path):
    write_bert(tmp_path / "bert", pooling="cls_token")
    hub.repos["me/bert"] = tmp_path / "bert"
    pulled = read_gguf(pull(repo="me/bert"))
    assert pulled.metadata["bert.pooling_type"] == 2
    assert pulled.types["blk.0.attn_q.weight"] == "F16"
    assert "cls.weight" not in pulled.types


def test_files_behind_the_hubs_two_kinds_of_redirect_are_pulled(pull, hub, folder):
    hub.redirects = True
    assert pull().read_bytes() == convert(folder, "Q8_0").path.read_bytes()


def test_a_slow_mirror_is_waited_for_as_long_as_the_hubs_variables_say(pull, monkeypatch):
    send, waits = httpx.AsyncClient.send, {}

    def noting(client, request, **options):
        if request.url.path.endswith(WEIGHTS):
            waits[request.method] = request.extensions["timeout"]["read"]
        return send(client, request, **options)

    monkeypatch.setattr(httpx.AsyncClient, "send", noting)
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "1500000000")
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "300")
    pull()
    assert waits == {"HEAD": 86400, "GET": 300}


def test_an_interrupted_pull_resumes_at_the_byte_where_it_stopped(pull, hub, folder):
    fail_halfway(hub, pull)
    assert pull().read_bytes() == convert(folder, "Q8_0").path.read_bytes()
    assert hub.downloads == [(WEIGHTS, 100_000)]


def test_a_hub_that_ignores_ranges_still_gives_a_sound_model(pull, hub, folder):
    fail_halfway(hub, pull)
    hub.honours_ranges = False
    assert pull().read_bytes() == convert(folder, "Q8_0").path.read_bytes()


def test_a_repository_that_changed_since_an_interruption_is_fetched_afresh(
    pull, hub, folder, tmp_path
):
    fail_halfway(hub, pull)
    write_checkpoint(folder, seed=1, max_position_embeddings=64)
    result = pull()
    assert result.read_bytes() == convert(folder, "Q8_0").path.read_bytes()
    assert list(tmp_path.rglob("*partial*")) == []


@pytest.mark.parametrize("name", [WEIGHTS, "tokenizer.json"])
def test_a_file_that_arrives_damaged_is_not_kept(pull, hub, name):
    hub.corrupted.add(name)
    with pytest.raises(UpstreamError, match=f"{name} of {REPO}: digest mismatch"):
        pull()
    hub.corrupted.clear()
    assert read_gguf(pull()).metadata["general.name"] == "tiny"


def test_a_server_that_is_no_hub_is_named(pull, hub):
    hub.failures = [404, 200]
    with pytest.raises(UpstreamError, match="did not answer as a Hub"):
        pull()


def test_a_missing_repository_is_not_found(pull):
    with pytest.raises(NotFoundError, match=r"me/other:latest' not found.*HF_TOKEN"):
        pull(repo="me/other")


def test_a_gated_repository_needs_the_right_token(pull, hub, monkeypatch):
    hub.token = "hf_member"
    with pytest.raises(NotFoundError, match=r"not found.*HF_TOKEN"):
        pull()
    monkeypatch.setenv("HF_TOKEN", "hf_member")
    assert read_gguf(pull()).metadata["general.name"] == "tiny"


def test_an_unknown_tag_lists_the_known_ones(pull, hub):
    with pytest.raises(BadRequestError, match=r"'7b'.*latest.*F16.*Q4_K_M"):
        pull("7b")
    assert hub.downloads == []


@pytest.mark.parametrize(
    ("file", "change", "complaint"),
    [
        (
            "config.json",
            {"architectures": ["T5Model"], "hidden_size": None},
            "T5Model.*puna create",
        ),
        ("config.json", {"quantization_config": {"quant_method": "awq"}}, "quantised, by awq"),
        ("tokenizer.json", {"normalizer": {"type": "NFKD"}}, "NFKD.*puna create"),
    ],
)
def test_an_unusable_model_is_refused_before_its_weights_are_downloaded(
    pull, hub, folder, file, change, complaint
):
    edit_json(folder / file, **change)
    with pytest.raises(ModelFileError, match=complaint):
        pull()
    assert weight_downloads(hub) == []


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("mmproj.gguf", r"holds GGUF files \(mmproj.gguf\).*download one.*puna create"),
        ("pytorch_model.bin", "it holds pytorch_model.bin:"),
        ("adapter_model.safetensors", "it holds adapter_model.safetensors:"),
    ],
)
def test_a_repository_without_the_weights_says_what_it_holds(pull, hub, folder, name, complaint):
    (folder / WEIGHTS).rename(folder / name)
    with pytest.raises(ModelFileError, match=complaint):
        pull()
    assert hub.downloads == []


def test_a_disk_with_room_for_the_download_but_not_the_result_is_refused(
    pull, hub, folder, monkeypatch
):
    free = (folder / WEIGHTS).stat().st_size + 1000
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    with pytest.raises(PunaError, match="not enough disk space"):
        pull()
    assert weight_downloads(hub) == []


@pytest.mark.parametrize("pattern", ["../../{}", "{root}/{}", "..\\{}", "inner/{}"])
def test_a_shard_name_cannot_lead_out_of_the_work_folder(pull, hub, folder, tmp_path, pattern):
    name = pattern.format("escaped.safetensors", root=tmp_path)
    (folder / WEIGHTS).unlink()
    write_checkpoint(folder, shards=2)
    edit_json(folder / "model.safetensors.index.json", weight_map={"lm_head.weight": name})
    hub.extra_names.append(name)
    with pytest.raises(ModelFileError, match="is not a safetensors file beside it"):
        pull()
    assert list(tmp_path.rglob("*escaped*")) == []


def test_a_conversion_to_q8_0_loads_no_llama_cpp(folder):
    script = (
        "import sys; from pathlib import Path; from puna.convert import main as main\n"
        f"source = main.HubCheckpoint({REPO!r}, 'latest', frozenset(), Path())\n"
        "main.work(main.MakeWeights(source, '', Path()), lambda _: None)\n"
        "print('llama_cpp' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True)
    assert (result.stdout.strip(), result.stderr) == (b"False", b"")
