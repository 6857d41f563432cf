import contextlib
import io
import lzma
import math
import random
import shutil
from dataclasses import replace
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from puna.convert import rewritten_tensors, translate_main
from puna.errors import PunaError
from puna.gguf.checks import find_repairs
from puna.gguf.header import read_header
from puna.gguf.ollama_layouts import OLLAMA_LAYOUTS, find_ollama_layout, refusal_for_start
from puna.gguf.tower_edits import GEMMA4_TOWER
from tests.support.odd_headers import number, with_values
from tests.support.ollama_ggufs import FOLDER, write_early_gpt_oss, write_family, write_header
from tests.support.scripted_gguf import finish_gguf

FAMILIES = sorted(path.name.removesuffix(".header.xz") for path in FOLDER.glob("*.header.xz"))
EPSILON = "attention.layer_norm_rms_epsilon"
# A family, and the architecture, keys and tensors of a file of it that Ollama published.
PUBLISHED = [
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
    ("qwen3-next", "qwen35moe", [], ["blk.0.ssm_dt", "blk.0.ssm_ba.weight"]),
    ("early LLaVA", "clip", ["vision.block_count"], ["mm.0.weight"]),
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
    ("clip", ["projector_type"], ["mm.0.weight"]),
]


def translate(source, destination):
    header = read_header(source)
    translate_main.write_translation(
        header, find_ollama_layout(header).translation.plan(header), destination
    )
    return gguf.GGUFReader(destination)


def header_of(name, folder):
    """Planning reads no weights, so they are left as a hole in the file."""
    path = folder / f"{name}.gguf"
    head = lzma.decompress((FOLDER / f"{name}.header.xz").read_bytes())
    with path.open("wb") as file:
        file.write(head)
        file.truncate(2**25)
    return read_header(path)


def refusal_for(start):
    return refusal_for_start(io.BytesIO(start))


@pytest.mark.parametrize(("family", "architecture", "keys", "tensors"), PUBLISHED)
def test_a_header_tells_its_family(tmp_path, family, architecture, keys, tensors):
    path = write_header(tmp_path / "m.gguf", architecture, keys, [*tensors, "last"])
    assert find_ollama_layout(read_header(path)).family == family
    data = path.read_bytes()
    assert bool(refusal_for(data[: data.index(b"last")])) == (family == "llama3.2-vision")


def test_snowflakes_character_map_is_decoded(tmp_path):
    key = "tokenizer.ggml.precompiled_charsmap"
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "bert")
    writer.add_array(key, list("AP9B"))
    field = translate(finish_gguf(writer), tmp_path / "out").fields[key]
    assert (field.contents(), field.types[1]) == ([0, 255, 65], gguf.GGUFValueType.UINT8)


def test_a_nemotron_without_a_pre_tokenizer_is_given_its_own(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "nemotron_h")
    writer.add_tokenizer_pre("default")
    (repair,) = find_repairs(read_header(finish_gguf(writer)))
    assert (repair.key, repair.value) == ("tokenizer.ggml.pre", "pixtral")


@pytest.mark.parametrize(
    ("name", "key", "value", "cause"),
    [
        ("llama4", "llama4.attention.chunk_size", 64, "attention.chunk_size = 8192"),
        ("llama4", "llama4.expert_count", 16, "use_qk_norm"),
        ("gemma4", "gemma4.attention.shared_kv_layers", 1, "cannot share keys and values"),
        ("qwen3.5", "qwen35.ssm.v_head_reordered", 0, "v_head_reordered"),
    ],
)
def test_a_shape_that_llama_cpp_would_compute_wrongly_is_refused(tmp_path, name, key, value, cause):
    path = write_family(name, tmp_path / "m.gguf")
    path.write_bytes(with_values(path, {key: number(value)}))
    with pytest.raises(PunaError, match=cause):
        translate(path, tmp_path / "out")


def test_a_text_models_bytes_are_kept_but_for_glm_ocrs_joined_tensors(tmp_path):
    changed = set()
    for name in FAMILIES:
        header = header_of(name, tmp_path)
        plan = find_ollama_layout(header).translation.plan(header)
        changed |= {(name, t.name.split(".")[2]) for t in plan.tensors if not t.is_unchanged}
    assert changed == {("glm-ocr", "ffn_up")}


def test_tensors_that_ollama_quantised_differently_are_joined_as_f16(tmp_path):
    values = np.random.default_rng(0).standard_normal((2, 3, 32)).astype(np.float32)
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "glmocr")
    kinds = gguf.GGMLQuantizationType
    for name, rows, kind in zip(("gate", "up"), values, (kinds.Q8_0, kinds.BF16), strict=True):
        writer.add_tensor(f"blk.0.ffn_{name}.weight", gguf.quantize(rows, kind), raw_dtype=kind)
    (joined,) = translate(finish_gguf(writer), tmp_path / "out").tensors
    assert (joined.name, joined.tensor_type) == ("blk.0.ffn_up.weight", kinds.F16)
    np.testing.assert_allclose(joined.data, values.reshape(6, 32), atol=0.02)


def test_gemma4s_packed_clamps_become_one_tensor_each(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "gemma4")
    for key in ("embedding_length", "vision.embedding_length", "vision.patch_size"):
        writer.add_uint32(f"gemma4.{key}", 2)
    writer.add_uint32("gemma4.vision.block_count", 2)
    writer.add_tensor("v.patch_embd.weight", np.zeros((2, 3, 2, 2), np.float16))
    writer.add_tensor("v.clamp_data", np.arange(60, dtype=np.float32))
    header, projector = read_header(finish_gguf(writer)), tmp_path / "out"
    translate_main.write_translation(header, GEMMA4_TOWER.plan(header), projector)
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(projector).tensors}
    assert (tensors["v.blk.0.attn_q.input_min"], tensors["v.blk.1.ffn_up.output_max"]) == (0, 51)
    assert len(tensors) == 57


@pytest.mark.parametrize("name", FAMILIES)
def test_any_odd_key_or_shape_gives_a_plan_or_our_own_error(tmp_path, name):
    header, dice = header_of(name, tmp_path), random.Random(name)
    translation = find_ollama_layout(header).translation
    keys = [key for key in header.metadata if key != "general.architecture"]
    for _ in range(4 if name == "gemma3n" else 25):
        odd = [0, -1, 2**40, 1.5, math.nan, "", "x", True, *header.metadata.values()]
        metadata = header.metadata | {key: dice.choice(odd) for key in dice.sample(keys, 2)}
        tensors = list(header.tensors)
        index = dice.randrange(len(tensors))
        tensors[index] = replace(
            tensors[index], shape=dice.choice([(), (0, 0), (3,), (1, 1, 1, 1)])
        )
        for each in filter(None, (translation, translation.projector)):
            with contextlib.suppress(PunaError):
                plan = each.plan(replace(header, metadata=metadata, tensors=tensors))
                assert "general.architecture" in plan.metadata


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
    monkeypatch.setattr(rewritten_tensors, "_CHUNK_BYTES", 100)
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
