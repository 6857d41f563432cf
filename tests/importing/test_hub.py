import hashlib
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from puna.errors import BadRequestError, ModelFileError, NotFoundError, PunaError, UpstreamError
from puna.importing.hub import hub_revision, import_from_hub
from puna.importing.progress import throttled
from puna.types import Progress
from tests.importing.checkpoints import edit_json, write_checkpoint
from tests.importing.fake_hub import fake_hub
from tests.importing.results import convert, read_gguf

REPO = "me/tiny"
WEIGHTS = "model.safetensors"


@pytest.fixture
def folder(tmp_path):
    write_checkpoint(tmp_path / "tiny")
    return tmp_path / "tiny"


@pytest.fixture
def hub(folder, monkeypatch):
    monkeypatch.setattr("puna.importing.hub_client.RETRY_PAUSES_SECONDS", (0, 0))
    monkeypatch.setenv("HF_TOKEN", "hf_stranger")
    with fake_hub({REPO: folder}) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        yield hub


@pytest.fixture
def pull(hub, tmp_path):
    def pull(tag="latest", report=lambda _: None, repo=REPO):
        return import_from_hub(repo, tag, tmp_path / "work", report)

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


def test_each_file_is_reported_to_its_last_byte_and_then_the_conversion(pull, folder):
    reports = []
    pull(report=reports.append)
    last = {report.digest: report for report in reports if report.digest}
    content = (folder / WEIGHTS).read_bytes()
    digest = hashlib.sha256(content).hexdigest()
    assert last[f"sha256:{digest}"].status == f"pulling {digest[:12]}"
    assert {len(digest) for digest in last} == {len("sha256:") + 64}
    sizes = sorted(path.stat().st_size for path in folder.iterdir())
    assert sorted((r.completed, r.total) for r in last.values()) == [(size, size) for size in sizes]
    assert reports[-1].status == "converting to GGUF"
    assert reports[-1].completed == reports[-1].total


def test_a_second_of_reports_is_thinned_to_ten_and_the_last(monkeypatch):
    ticks = iter(range(1025))
    clock = SimpleNamespace(monotonic=lambda: next(ticks) / 1024)
    monkeypatch.setattr("puna.importing.progress.time", clock)
    reports = []
    report = throttled(reports.append)
    for completed in range(1025):
        report(Progress("pulling", None, 1024, completed))
    assert [each.completed for each in reports] == [*range(0, 1024, 103), 1024]


def test_the_revision_changes_with_the_content(hub, folder):
    before = hub_revision(REPO)
    write_checkpoint(folder, seed=1)
    assert before != hub_revision(REPO) == hub.revision(REPO)
    assert hub.downloads == []


def test_an_interrupted_pull_resumes_at_the_byte_where_it_stopped(pull, hub, folder):
    fail_halfway(hub, pull)
    assert pull().read_bytes() == convert(folder, "Q8_0").path.read_bytes()
    assert hub.downloads == [(WEIGHTS, 100_000)]


def test_a_hub_that_ignores_ranges_still_gives_a_sound_model(pull, hub, folder):
    fail_halfway(hub, pull)
    hub.honours_ranges = False
    assert pull().read_bytes() == convert(folder, "Q8_0").path.read_bytes()


def test_a_repository_that_changed_since_an_interruption_is_fetched_afresh(pull, hub, folder):
    fail_halfway(hub, pull)
    write_checkpoint(folder, seed=1, max_position_embeddings=64)
    result = pull()
    assert result.read_bytes() == convert(folder, "Q8_0").path.read_bytes()
    assert list(result.parent.rglob("*.partial")) == []


@pytest.mark.parametrize("name", [WEIGHTS, "tokenizer.json"])
def test_a_file_that_arrives_damaged_is_not_kept(pull, hub, name):
    hub.corrupted.add(name)
    with pytest.raises(UpstreamError, match=f"{name} of {REPO} arrived damaged"):
        pull()
    hub.corrupted.clear()
    assert read_gguf(pull()).metadata["general.name"] == "tiny"


def test_a_passing_fault_is_retried_and_a_lasting_one_is_reported(hub):
    hub.failures = [503, 429]
    assert hub_revision(REPO) == hub.revision(REPO)
    hub.failures = [503] * 3
    with pytest.raises(UpstreamError, match="status 503"):
        hub_revision(REPO)


def test_an_unreachable_hub_is_named(hub, monkeypatch):
    with fake_hub({}) as stopped:
        monkeypatch.setenv("HF_ENDPOINT", stopped.url)
    with pytest.raises(UpstreamError, match=stopped.url):
        hub_revision(REPO)


def test_a_server_that_is_no_hub_is_named(hub):
    hub.failures = [200]
    with pytest.raises(UpstreamError, match="did not answer as a Hub"):
        hub_revision(REPO)


def test_a_missing_repository_is_not_found(pull):
    with pytest.raises(NotFoundError, match=r"me/other not found.*HF_TOKEN"):
        pull(repo="me/other")


def test_a_malformed_name_is_a_bad_request(pull):
    with pytest.raises(BadRequestError, match="not the name of a Hub repository"):
        pull(repo="me/two words")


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
        ("tiny-Q4_0.gguf", r"holds GGUF files \(tiny-Q4_0.gguf\).*download one.*puna create"),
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


def test_a_default_pull_loads_no_llama_cpp_and_leaves_the_hub_cache_alone(
    hub, tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    script = (
        "import sys, pathlib; from puna.importing.hub import import_from_hub\n"
        f"import_from_hub({REPO!r}, 'latest', pathlib.Path('work'), lambda _: None)\n"
        "print('llama_cpp' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert (result.stdout.strip(), result.stderr) == (b"False", b"")
    assert not (tmp_path / "hf").exists()
