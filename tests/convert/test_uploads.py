"""The work of the child process, on files as a client names them."""

import json
import random
import shutil
import uuid
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest

from puna.convert.file_types import FILE_TYPES
from puna.convert.main import link_checkpoint, make_weights
from puna.convert.write_gguf import rewrite_gguf
from puna.errors import ModelFileError, PunaError
from puna.messages.convert import GgufParts, MakeWeights, UploadedCheckpoint
from puna.util.scratch import scratch_in, sweep_scratch
from tests.support.checkpoints import (
    CONFIG,
    MISTRAL,
    QWEN2,
    QWEN3,
    write_checkpoint,
    write_safetensors,
)
from tests.support.random_gguf import write_random_model
from tests.support.results import read_gguf


@pytest.fixture
def folder(tmp_path):
    write_checkpoint(tmp_path / "upload")
    return tmp_path / "upload"


@pytest.fixture
def statuses():
    return []


@pytest.fixture
def make(tmp_path, folder, statuses):
    def make(quantize="", rename=str, source=None):
        source = source or UploadedCheckpoint(
            {rename(path.name): path for path in folder.iterdir()}
        )
        scratch = tmp_path / uuid.uuid4().hex
        scratch.mkdir()
        request = MakeWeights(source, quantize, scratch)
        return make_weights(request, lambda progress: statuses.append(progress.status))

    return make


def warnings_in(statuses):
    return [status for status in statuses if status.startswith("warning: ")]


@pytest.mark.parametrize(
    "rename",
    [str.upper, "./{}".format, "tiny/{}".format, "models\\tiny\\{}".format],
    ids=["upper case", "dotted", "in a folder", "from Windows"],
)
def test_the_spelling_of_file_names_makes_no_difference(make, rename):
    assert make(rename=rename).digest == make().digest


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_that_a_windows_editor_saved_give_the_same_model(make, folder, encoding):
    (folder / "chat_template.jinja").write_text("{{ messages }}\né")
    clean = make().digest
    texts = {
        path: json.dumps(json.loads(path.read_text()), indent=1) for path in folder.glob("*.json")
    }
    for path, text in (texts | {folder / "chat_template.jinja": "{{ messages }}\né"}).items():
        path.write_text(text, encoding, newline="\r\n")
    assert make().digest == clean


def test_files_in_a_subfolder_do_not_replace_those_beside_the_weights(make, folder):
    files = {path.name: path for path in folder.iterdir()}
    nested = dict.fromkeys(("a/config.json", "a/model.safetensors"), folder / "README.md")
    assert make(source=UploadedCheckpoint(nested | files)).digest == make().digest


@pytest.mark.parametrize("name", ["../config.json", "/config.json", "a/../../b", "..\\b", "C:\\b"])
def test_a_name_that_leaves_the_folder_is_refused(make, folder, name):
    files = {path.name: path for path in folder.iterdir()} | {name: folder / "config.json"}
    with pytest.raises(ModelFileError, match="is not a path inside the model's folder"):
        make(source=UploadedCheckpoint(files))


def test_whatever_the_names_only_links_directly_in_the_folder_are_made(tmp_path):
    dice = random.Random(0)
    pieces = ["..", ".", "/", "/", "\\", "\0", "é", "a" * 300, "config.json", "m.safetensors"]
    folder, linked = tmp_path / "scratch/checkpoint", set()
    folder.parent.mkdir()
    for _ in range(500):
        names = ["".join(dice.choices(pieces, k=dice.randint(0, 4))) for _ in range(2)]
        with suppress(ModelFileError):
            link_checkpoint(dict.fromkeys([*names, "m.safetensors"], tmp_path / "blob"), folder)
        made = set(tmp_path.rglob("*")) - {folder, folder.parent}
        assert all(path.parent == folder and path.is_symlink() for path in made)
        linked |= {path.name for path in made}
        shutil.rmtree(folder, ignore_errors=True)
    assert "config.json" in linked


def test_a_weight_too_large_for_f16_makes_the_model_bf16_and_says_so(make, folder, statuses):
    weights = write_checkpoint(folder)
    weights["lm_head.weight"][3, 3] = 2**20
    write_safetensors(folder / "model.safetensors", weights)
    assert np.array_equal(
        read_gguf(make().path).tensors["output.weight"], weights["lm_head.weight"]
    )
    assert "the model is in BF16" in warnings_in(statuses)[0]
    with pytest.raises(ModelFileError, match="too large for F16"):
        make("f16")


@pytest.mark.parametrize(
    ("config", "is_warned"),
    [
        (MISTRAL | {"sliding_window": 64}, True),
        (MISTRAL | {"sliding_window": 512}, False),
        (MISTRAL, False),
        (
            QWEN2 | {"sliding_window": 64, "use_sliding_window": False, "max_window_layers": 1},
            False,
        ),
        (QWEN2 | {"sliding_window": 64, "use_sliding_window": True, "max_window_layers": 1}, True),
        (QWEN2 | {"sliding_window": 64, "use_sliding_window": True, "max_window_layers": 2}, False),
    ],
)
def test_a_sliding_window_that_llama_cpp_lacks_becomes_the_context_length(
    make, folder, statuses, config, is_warned
):
    write_checkpoint(folder, **config)
    metadata = read_gguf(make().path).metadata
    context = metadata[f"{metadata['general.architecture']}.context_length"]
    assert context == (64 if is_warned else CONFIG["max_position_embeddings"])
    assert any("sliding window of 64" in status for status in statuses) == is_warned
    assert len(warnings_in(statuses)) == is_warned


@pytest.mark.parametrize("quantize", ["q8_0", "q4_K_M"])
def test_tensors_that_get_a_larger_type_are_counted(make, folder, statuses, quantize):
    write_checkpoint(folder, hidden_size=256, intermediate_size=72)
    make(quantize)
    (warning,) = warnings_in(statuses)
    assert "a larger type is used for 2 of the tensors" in warning


def test_a_bias_that_llama_cpp_would_not_load_is_refused(make, folder):
    write_checkpoint(folder, **QWEN3, attention_bias=True)
    with pytest.raises(ModelFileError, match=r"o_proj\.bias, which llama\.cpp does not support"):
        make()


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("modules.json", "[]", "asks for the steps"),
        ("config.json", '{"word_embedding_dimension": 64}', "names no architecture"),
    ],
)
def test_a_common_mistake_is_named_before_any_progress(
    make, folder, statuses, name, content, complaint
):
    (folder / name).write_text(content)
    with pytest.raises(ModelFileError, match=f"^files: .*{complaint}"):
        make()
    assert statuses == []


def test_a_huge_config_is_refused_unread(make, folder):
    with (folder / "config.json").open("r+b") as file:
        file.truncate(2**32)
    with pytest.raises(ModelFileError, match=r"config\.json is over the limit of 256 MiB"):
        make()


def test_weights_may_have_any_name_but_not_mistrals_own_layout(make):
    assert make(rename=lambda name: name.replace("model.", "model.fp16.")).digest == make().digest
    with pytest.raises(ModelFileError, match="Mistral's own layout"):
        make(rename=lambda name: name.replace("model.", "consolidated."))


def test_work_that_would_not_fit_on_the_disk_does_not_start(make, tmp_path, statuses, monkeypatch):
    gguf = GgufParts([write_random_model(tmp_path / "m.gguf")], 10**9, has_own_alignment=False)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=100_000))
    with pytest.raises(PunaError, match="not enough disk space: the conversion needs"):
        make()
    with pytest.raises(PunaError, match=r"not enough disk space: .* needs 1,062 MB"):
        make("q8_0", source=gguf)
    assert statuses == []


def test_a_disk_that_fills_up_while_quantising_is_named(tmp_path, monkeypatch):
    source = write_random_model(tmp_path / "m.gguf")
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=0))
    with pytest.raises(PunaError, match="filled up while quantizing to Q8_0"):
        rewrite_gguf(source, 1, tmp_path / "unwritable/out", FILE_TYPES["Q8_0"], print)


def test_a_sweep_removes_only_the_scratch_folders_that_nobody_holds(tmp_path):
    with scratch_in(tmp_path) as abandoned:
        pass
    abandoned.mkdir()  # as a kill leaves it
    abandoned.with_suffix(".lock").touch()
    with scratch_in(tmp_path) as used:
        sweep_scratch(tmp_path)
        assert {path.stem for path in tmp_path.iterdir()} == {used.name}
        assert used.is_dir()
    assert list(tmp_path.iterdir()) == []
