"""The benchmark itself, on shapes that are made small."""

import hashlib
import json
import os
from dataclasses import replace

import gguf
import numpy as np
import pytest

from bench import __main__ as command
from bench import servers
from bench.contestants import find_program
from bench.files import lending
from bench.floor import bytes_per_token
from bench.report import format_report
from bench.results import Results
from bench.shapes import SHAPES, write_shaped
from bench.stages import STAGES
from puna.gguf.header import read_header
from puna.llama.log import start_backend
from puna.llama.model import LlamaModel
from tests.engine.conftest import Bench
from tests.support.scripted_gguf import finish_gguf

WIDTH, VOCABULARY = 256, 4096


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    spellings = [*gguf.vocab.bytes_to_unicode().values(), "\u0120a"]
    writer = gguf.GGUFWriter(folder / "donor", "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([*spellings, "<|im_start|>", "<|im_end|>"])
    writer.add_token_types([1] * len(spellings) + [3, 3])
    writer.add_token_merges(["\u0120 a"])
    finish_gguf(writer)
    for name, shape in SHAPES.items():
        small = replace(
            shape,
            layers=4,
            width=WIDTH,
            feed_forward=WIDTH,
            heads=2,
            kv_heads=1,
            vocabulary=VOCABULARY,
            experts=shape.experts and 16,
            recurrent_heads=shape.recurrent_heads and 2,
        )
        write_shaped(small, read_header(folder / "donor"), folder / f"{name}.gguf")
    return folder


@pytest.mark.parametrize("name", SHAPES)
def test_a_shaped_model_writes_varied_words_to_the_end(models, name, tmp_path):
    start_backend()
    engine = Bench(LlamaModel(models / f"{name}.gguf"), tmp_path)
    reply = engine.run([40, 41, 42], 24, temperature=0.8, top_k=40, top_p=0.9, seed=1)
    engine.close()
    assert len(reply.text.split()) == 24
    assert len(set(reply.text.split())) > 12


def test_the_hybrid_repeats_itself_when_greedy(models, tmp_path):
    start_backend()
    engine = Bench(LlamaModel(models / "hybrid.gguf"), tmp_path)
    reply = engine.run([40, 41, 42], 16)
    engine.close()
    assert len(set(reply.tokens[4:])) == 1


def test_a_lent_file_keeps_its_time_and_is_not_hashed_again(tmp_path, monkeypatch):
    monkeypatch.setenv("PUNA_HOME", str(tmp_path))
    (model := tmp_path / "model.gguf").write_bytes(b"weights")
    os.utime(model, (1, 1))
    with lending(model, tmp_path / "store") as digest:
        assert digest == f"sha256:{hashlib.sha256(b'weights').hexdigest()}"
        (tmp_path / "store/blobs" / digest.replace(":", "-")).touch()
    assert model.stat().st_mtime == 1
    monkeypatch.delattr(hashlib, "file_digest")
    with lending(model, tmp_path / "another") as again:
        assert again == digest


def test_random_weights_keep_the_size_of_their_input(models):
    for tensor in gguf.GGUFReader(models / "dense.gguf").tensors:
        if "ffn_down" in tensor.name:
            values = gguf.dequantize(tensor.data, tensor.tensor_type) * np.sqrt(WIDTH)
            assert (values.mean(), values.std()) == pytest.approx((0, 1), abs=0.1)


def test_the_floor_counts_only_the_weights_that_a_token_reads(models):
    def all_bytes(name):
        return sum(tensor.size for tensor in read_header(models / name).tensors)

    assert bytes_per_token(models / "dense.gguf") == all_bytes("dense.gguf")
    # A row is one block, of 144 bytes in Q4_K and 210 in Q6_K. Two layers have the finer type.
    embedding, expert = VOCABULARY * 144, WIDTH * (10 * 144 + 2 * 210)
    assert bytes_per_token(models / "moe.gguf") == all_bytes("moe.gguf") - embedding - 8 * expert


def test_the_report_compares_with_the_fastest_peer_turn_by_turn():
    results = Results(bytes_per_token={"dense": 2 * 10**9}, bandwidths=[30e9, 40e9])
    times = {"puna": (0.1, 0.08), "ik_llama.cpp": (0.09, 0.09), "ollama": (0.18,)}
    for server, turns in times.items():
        for turn, seconds in enumerate(turns):
            results.record("dense", "single", server, str(turn), seconds)
    report = format_report(results, STAGES)
    assert "| 90.0 | 90.0 | 180.0 | **1.01** | 0.90 to 1.12 | 1.05, MISSED | 1.80 |" in report
    assert "| `dense` | 2,000 | 50.0 | 90.0 | 1.80 |" in report


def test_a_machine_that_slows_down_for_some_turns_does_not_bend_the_ratio():
    results = Results()
    times = {"puna": (1, 2, 2), "llama-server": (1.5, 3, 1.9), "ik_llama.cpp": (1.2, 2.4, 2.5)}
    for server, turns in times.items():
        for turn, seconds in enumerate(turns):
            results.record("moe", "crowd", server, str(turn), seconds)
    assert results.ratios("moe", "crowd") == [1.2, 1.2, 1.25]


def test_a_run_adds_to_its_file_and_outlives_a_broken_peer(models, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PUNA_HOME", str(tmp_path))
    monkeypatch.setenv("BENCH_MODELS", str(models))
    monkeypatch.setenv("BENCH_IK_LLAMA", "false")
    monkeypatch.setattr(command, "measure_bandwidth", lambda: 1e9)
    monkeypatch.setattr(servers.Running, "settle", lambda _: None)
    find_program.cache_clear()
    earlier = Results(rounds=1)
    earlier.record("moe", "single", "puna", "1", 0.5)
    earlier.write(path := tmp_path / "results.json")
    flags = ["--models", "moe", "--only", "single", "--peers", "ik_llama.cpp", "--rounds", "1"]
    with pytest.raises(SystemExit, match="True"):
        command.main([*flags, "--results", str(path)])
    stored = json.loads(path.read_text())
    assert list(stored["seconds"]["moe"]["single"]["puna"]) == ["1", "2", "2.2", "2.3"]
    assert stored["memory"]["moe"]["puna"][1] > (models / "moe.gguf").stat().st_size
    assert "FAILED: round 2, moe load, ik_llama.cpp: ik_llama.cpp did not start" in (
        capsys.readouterr().out
    )


def test_a_file_that_holds_something_else_is_left_alone(tmp_path):
    (path := tmp_path / "notes.json").write_text('{"rounds": 1}')
    with pytest.raises(SystemExit, match="does not have results"):
        command.main(["--results", str(path)])
    assert path.read_text() == '{"rounds": 1}'
