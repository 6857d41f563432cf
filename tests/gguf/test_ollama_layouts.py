import contextlib
import io
import shutil
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from puna.convert import translate_main
from puna.errors import PunaError
from puna.gguf.header import read_header
from puna.gguf.ollama_layouts import OLLAMA_LAYOUTS, find_ollama_layout, refusal_for_start
from tests.support.ollama_ggufs import FOLDER, write_early_gpt_oss, write_header
from tests.support.scripted_gguf import finish_gguf

EPSILON = "attention.layer_norm_rms_epsilon"
# A family, and the architecture, keys and tensors of a file of it that Ollama published.
UNTRANSLATED = [
    ("embeddinggemma", "gemma3", [], ["dense.0.weight"]),
    ("gemma3n", "gemma3n", [], ["a.conv.weight"]),
    ("gemma4", "gemma4", ["audio.block_count"], []),
    ("qwen2.5vl", "qwen25vl", [], []),
    ("qwen3-vl", "qwen3vlmoe", ["vision.block_count"], []),
    ("qwen3.5", "qwen35", ["ssm.v_head_reordered"], []),
    ("qwen3.5", "qwen35moe", [], ["mtp.fc.weight"]),
    ("qwen3-next", "qwen3next", [], ["blk.0.ssm_dt"]),
    ("mistral3", "mistral3", ["rope.scaling.beta_fast"], []),
    ("llama4", "llama4", [], ["v.blk.0.attn_q.weight"]),
    ("llama3.2-vision", "mllama", [], []),
    ("lfm2", "lfm2", [], ["output_norm.weight"]),
    ("olmo3", "olmo3", [], []),
    ("glm-4.7-flash", "glm4moelite", [], []),
    ("glm-ocr", "glmocr", [], []),
    ("deepseek-ocr", "deepseekocr", [], []),
    ("nemotron-3-super", "nemotron_h_moe", [], ["blk.1.ffn_latent_in.weight"]),
    ("nemotron3", "nemotron_h_omni", [], []),
    ("laguna", "laguna", ["rope.swa.freq_base"], []),
]
MADE_FOR_LLAMA_CPP = [
    ("gemma3", [EPSILON, "rope.freq_base_swa", "pooling_type"], ["token_embd.weight"]),
    ("gemma3n", [], ["token_embd.weight", "per_layer_token_embd.weight", "altup_proj.weight"]),
    ("gemma4", [], ["blk.0.attn_v.weight"]),
    ("gpt-oss", [], ["blk.0.attn_sinks.weight"]),
    ("qwen3vl", ["rope.dimension_sections"], []),
    ("qwen35moe", ["feed_forward_length"], ["blk.0.ssm_dt.bias", "blk.1.nextn.eh_proj.weight"]),
    ("qwen3next", [], ["blk.0.ssm_dt.bias"]),
    ("mistral3", ["rope.scaling.yarn_beta_fast"], []),
    ("lfm2", [], ["token_embd_norm.weight"]),
    ("nemotron_h_moe", [], ["blk.1.ffn_latent_down.weight"]),
    ("laguna", ["rope.freq_base_swa"], ["blk.0.attn_gate.weight"]),
    ("bert", [], []),
]


def translate(source, destination):
    header = read_header(source)
    translate_main.write_translation(
        header, find_ollama_layout(header).translation.plan(header), destination
    )
    return gguf.GGUFReader(destination)


def refusal_for(start):
    return refusal_for_start(io.BytesIO(start))


@pytest.mark.parametrize(("family", "architecture", "keys", "tensors"), UNTRANSLATED)
def test_the_start_of_a_file_tells_its_family(tmp_path, family, architecture, keys, tensors):
    path = write_header(tmp_path / "m.gguf", architecture, keys, [*tensors, "last"])
    data = path.read_bytes()
    assert f"Ollama publishes {family} in" in refusal_for(data[: data.index(b"last")])


def test_snowflakes_embedder_is_told_by_its_character_map(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "bert")
    writer.add_array("tokenizer.ggml.precompiled_charsmap", list("QUJD"))
    assert "snowflake" in refusal_for(finish_gguf(writer).read_bytes())


@pytest.mark.parametrize(("architecture", "keys", "tensors"), MADE_FOR_LLAMA_CPP)
def test_no_start_of_a_file_for_llama_cpp_is_refused(tmp_path, architecture, keys, tensors):
    path = write_header(tmp_path / "m.gguf", architecture, keys, tensors)
    data = path.read_bytes()
    assert find_ollama_layout(read_header(path)) is None
    assert not any(refusal_for(data[:length]) for length in range(len(data)))


@given(st.integers(0, 9000), st.binary(max_size=8))
def test_a_translated_family_is_not_refused_however_its_start_is_damaged(offset, junk):
    data = (FOLDER / "gpt-oss.gguf").read_bytes()
    assert refusal_for(data[:offset] + junk + data[offset + len(junk) : 9000]) is None


def test_the_manual_lists_every_family():
    manual = (FOLDER.parents[2] / "docs/store.md").read_text()
    assert [row.family for row in OLLAMA_LAYOUTS if f"| {row.family} |" not in manual] == []


def test_gemma3_loses_its_vision_tower_and_the_token_without_a_row(tmp_path):
    source = gguf.GGUFReader(FOLDER / "gemma3-4b.gguf")
    result = translate(FOLDER / "gemma3-4b.gguf", tmp_path / "out")
    text = {t.name: bytes(t.data) for t in source.tensors if not t.name.startswith(("v.", "mm."))}
    assert {tensor.name: bytes(tensor.data) for tensor in result.tensors} == text
    for key in (f"tokenizer.ggml.{name}" for name in ("tokens", "scores", "token_type")):
        assert result.fields[key].contents() == source.fields[key].contents()[:-1]
    assert find_ollama_layout(read_header(tmp_path / "out")) is None


def test_gemma3_loses_the_rows_without_a_token(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "gemma3")
    writer.add_custom_alignment(64)
    writer.add_token_list(["a", "b"])
    writer.add_tensor("token_embd.weight", np.arange(6, dtype=np.float32).reshape(3, 2))
    (embedding,) = translate(finish_gguf(writer), tmp_path / "out").tensors
    assert embedding.data.tolist() == [[0, 1], [2, 3]]


def test_both_layouts_of_gpt_oss_give_the_same_experts_in_any_size_of_chunk(tmp_path, monkeypatch):
    def experts(source, name):
        return {t.name: t for t in translate(source, tmp_path / name).tensors if "_exps" in t.name}

    late = experts(FOLDER / "gpt-oss.gguf", "late")
    monkeypatch.setattr(translate_main, "_CHUNK_BYTES", 100)
    early = experts(write_early_gpt_oss(tmp_path / "m.gguf"), "early")
    assert len(early) == len(late) == 12
    for name, tensor in late.items():
        assert early[name].tensor_type == tensor.tensor_type
        is_rounded = name.endswith(".bias")
        np.testing.assert_allclose(early[name].data, tensor.data, rtol=2**-8 if is_rounded else 0)


def test_a_translation_that_the_disk_cannot_hold_is_refused_with_the_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**7))
    with pytest.raises(PunaError, match=r"needs 6\d MB .* 10 MB are free.*PUNA_HOME"):
        translate(FOLDER / "gpt-oss.gguf", tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


def test_any_damage_gives_a_translation_or_our_own_error(tmp_path):
    dice, outcomes = np.random.default_rng(0), []
    data = write_early_gpt_oss(tmp_path / "m.gguf").read_bytes()
    end = read_header(tmp_path / "m.gguf").data_start
    for offset in dice.integers(end - 2000, end, 150):
        (tmp_path / "m.gguf").write_bytes(data[:offset] + dice.bytes(1) + data[offset + 1 :])
        with contextlib.suppress(PunaError):
            header = read_header(tmp_path / "m.gguf")
            plan = find_ollama_layout(header).translation.plan(header)
            translate_main.write_translation(header, plan, tmp_path / "out")
            outcomes.append(read_header(tmp_path / "out").architecture)
    assert set(outcomes) == {"gpt-oss"}
