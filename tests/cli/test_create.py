"""What `puna create` uploads."""

import pytest

from puna.convert.metadata import METADATA_FILES
from tests.support.scripted_gguf import write_model


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def fill(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"the bytes of {name}")


def uploaded(stand_in):
    files = stand_in.sent("/api/create")[-1]["files"]
    return {name: stand_in.blobs[digest].decode() for name, digest in files.items()}


def test_a_checkpoint_is_sent_with_all_that_describes_it_and_nothing_else(stand_in, puna, folder):
    shards = [f"model-0000{part}-of-00002.safetensors" for part in (1, 2)]
    wanted = [*METADATA_FILES, *shards, "model.safetensors.index.json", "other/config.json"]
    others = [
        "consolidated.safetensors",
        "pytorch_model.bin",
        ".cache/a.json",
        "sub/model.safetensors",
    ]
    fill(folder / "my [model]", *wanted, *others)
    (folder / "Modelfile").write_text("FROM ./my [model]")
    assert puna("create", "m", "-q", "q4_K_M") == (0, "success\n", "")
    assert uploaded(stand_in) == {name: f"the bytes of {name}" for name in wanted}
    assert stand_in.sent("/api/create")[0]["quantize"] == "q4_K_M"
    puna("create", "again")
    assert len(stand_in.sent("/api/blobs")) == len(wanted)


def test_with_no_modelfile_the_weights_in_this_folder_are_the_model(real, puna, folder):
    assert "Modelfile not found" in puna("create", "here").err
    write_model(folder / "m.GGUF", ["Here"])
    assert "Other not found" in puna("create", "here", "-f", "Other").err
    assert puna("create", "here").code == 0
    assert real.generate("here")["response"] == "Here"


def test_a_folder_may_hold_a_split_gguf_and_a_projector(stand_in, puna, folder):
    names = ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf", "mmproj-m.gguf"]
    fill(folder, *names, "config.json")
    puna("create", "m")
    assert sorted(uploaded(stand_in)) == names


@pytest.mark.parametrize(
    ("name", "files", "named"),
    [
        ("m", ["q4.gguf", "q8.gguf"], "q4.gguf, q8.gguf"),
        ("m", ["pytorch_model.bin", "config.json"], "PyTorch"),
        ("m", ["config.json"], "no GGUF and no safetensors"),
        ("bad name", ["m.gguf"], "invalid model name"),
    ],
)
def test_what_cannot_work_is_refused_before_any_upload(stand_in, puna, folder, name, files, named):
    fill(folder, *files)
    (folder / "Modelfile").write_text("FROM .")
    assert named in puna("create", name).err
    assert stand_in.requests == []


def test_a_link_may_lead_out_of_a_checkpoint_only_into_the_hub_cache(stand_in, puna, folder):
    snapshot = folder / "hub/models--a--b/snapshots/123"
    fill(folder, "private", "hub/models--a--b/blobs/1")
    fill(snapshot, "model.safetensors")
    (snapshot / "config.json").symlink_to("../../blobs/1")
    (folder / "Modelfile").write_text(f"FROM {snapshot}")
    puna("create", "m")
    assert uploaded(stand_in)["config.json"].endswith("blobs/1")
    (snapshot / "chat_template.jinja").symlink_to(folder / "private")
    assert "chat_template.jinja is a link" in puna("create", "m").err
    assert b"the bytes of private" not in stand_in.blobs.values()


def test_the_servers_warnings_are_passed_on(stand_in, puna, folder):
    stand_in.answer("/api/create", {"status": "warning: no template"}, {"status": "success"})
    (folder / "Modelfile").write_text("FROM base")
    assert puna("create", "m") == (0, "success\n", "Warning: no template\n")


def test_one_part_of_a_split_gguf_stands_for_all_of_them(stand_in, puna, folder):
    parts = ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"]
    fill(folder, parts[0], "other.gguf")
    (folder / "Modelfile").write_text(f"FROM ./{parts[0]}")
    assert f"{parts[1]} was not found" in puna("create", "m").err
    assert stand_in.requests == []
    fill(folder, parts[1])
    assert puna("create", "m").code == 0
    assert sorted(uploaded(stand_in)) == parts
