import math
import tracemalloc

import numpy as np
import pytest

from puna.convert.file_types import FILE_TYPES
from puna.convert.write_gguf import convert_checkpoint
from puna.errors import ModelFileError, PunaError
from puna.llama.quantize import quantize
from tests.support.checkpoints import (
    CONFIG,
    MISTRAL,
    QWEN2,
    QWEN3,
    edit_json,
    write_checkpoint,
    write_safetensors,
)
from tests.support.results import convert

PROMPT = list(range(5, 280, 7))
UP = "model.layers.1.mlp.up_proj.weight"
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 64,
}


def expected_logits(weights, head_size=16, slowdown=1):
    """The forward pass, in the checkpoint's own layout."""

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(name, x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * weights[f"{name}.weight"]

    def heads(name, x):
        return linear(name, x).reshape(len(x), -1, head_size).swapaxes(0, 1)

    def rotate(x):
        speeds = CONFIG["rope_theta"] ** -(np.arange(0, head_size, 2) / head_size) / slowdown
        first, second = np.split(x, 2, axis=-1)
        turned = (first + 1j * second) * np.exp(1j * np.outer(range(len(PROMPT)), speeds))
        return np.concatenate([turned.real, turned.imag], axis=-1)

    x = weights["model.embed_tokens.weight"][PROMPT]
    for layer in ("model.layers.0", "model.layers.1"):
        normed = norm(f"{layer}.input_layernorm", x)
        q, k, v = (heads(f"{layer}.self_attn.{name}_proj", normed) for name in "qkv")
        if f"{layer}.self_attn.q_norm.weight" in weights:
            q, k = norm(f"{layer}.self_attn.q_norm", q), norm(f"{layer}.self_attn.k_norm", k)
        k, v = (each.repeat(len(q) // len(each), axis=0) for each in (k, v))
        attention = np.tril(np.exp(rotate(q) @ rotate(k).swapaxes(1, 2) / math.sqrt(head_size)))
        mixed = attention / attention.sum(-1, keepdims=True) @ v
        x = x + linear(f"{layer}.self_attn.o_proj", mixed.swapaxes(0, 1).reshape(len(x), -1))
        normed = norm(f"{layer}.post_attention_layernorm", x)
        gate, up = (linear(f"{layer}.mlp.{name}_proj", normed) for name in ("gate", "up"))
        x = x + linear(f"{layer}.mlp.down_proj", gate / (1 + np.exp(-gate)) * up)
    output = "lm_head" if "lm_head.weight" in weights else "model.embed_tokens"
    return linear(output, norm("model.norm", x))


@pytest.mark.parametrize(
    "variant",
    [
        pytest.param({}, id="grouped heads from BF16"),
        pytest.param({"dtype": "F16"}, id="from F16"),
        pytest.param({"dtype": "F32"}, id="from F32"),
        pytest.param({"num_key_value_heads": 4}, id="ungrouped heads"),
        pytest.param({"shards": 3}, id="sharded"),
        pytest.param({"tie_word_embeddings": True}, id="tied embeddings"),
        pytest.param({"attention_bias": True, "mlp_bias": True}, id="biases"),
        pytest.param({"head_dim": 32}, id="wide heads"),
        pytest.param(MISTRAL | {"head_dim": 32, "tokenizer": "tekken"}, id="mistral"),
        pytest.param(QWEN2, id="qwen2"),
        pytest.param(QWEN2 | {"tie_word_embeddings": True}, id="qwen2, tied"),
        pytest.param(QWEN3, id="qwen3"),
        pytest.param(QWEN3 | {"tie_word_embeddings": True, "head_dim": 8}, id="qwen3, tied"),
    ],
)
def test_llama_cpp_computes_what_the_checkpoint_would(tmp_path, variant):
    weights = write_checkpoint(tmp_path, **variant)
    expected = expected_logits(weights, variant.get("head_dim", 16))
    assert convert(tmp_path).logits(PROMPT) == pytest.approx(expected, abs=0.02)


def test_linear_rope_scaling_slows_every_rotation(tmp_path):
    weights = write_checkpoint(tmp_path, rope_scaling={"type": "linear", "factor": 4})
    expected = expected_logits(weights, slowdown=4)
    assert convert(tmp_path).logits(PROMPT) == pytest.approx(expected, abs=0.02)


def test_llama3_rope_scaling_slows_only_the_long_waves(tmp_path):
    weights = write_checkpoint(tmp_path, rope_scaling=LLAMA3_ROPE)
    slowdown = np.array([1, 1.6626, 8, 8, 8, 8, 8, 8])
    model = convert(tmp_path)
    assert model.tensors["rope_freqs.weight"] == pytest.approx(slowdown, abs=1e-3)
    assert model.logits(PROMPT) == pytest.approx(expected_logits(weights, 16, slowdown), abs=0.02)


@pytest.mark.parametrize(("declared", "context"), [(160, 512), (1024, 1024)])
def test_a_checkpoint_with_yarn_has_the_whole_stretched_context(tmp_path, declared, context):
    yarn = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 128}
    write_checkpoint(tmp_path, rope_scaling=yarn, max_position_embeddings=declared)
    assert convert(tmp_path).metadata["llama.context_length"] == context


def test_yarn_is_read_from_rope_parameters(tmp_path):
    yarn = {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 4,
        "original_max_position_embeddings": 128,
        "attention_factor": 1,
    }
    write_checkpoint(tmp_path, rope_parameters=yarn)
    rope = {k: v for k, v in convert(tmp_path).metadata.items() if k.startswith("llama.rope.")}
    assert rope == {
        "llama.rope.dimension_count": 16,
        "llama.rope.freq_base": 1e6,
        "llama.rope.scaling.type": "yarn",
        "llama.rope.scaling.factor": 4,
        "llama.rope.scaling.original_context_length": 128,
        "llama.rope.scaling.attn_factor": pytest.approx(1 / (1 + 0.1 * math.log(4))),
    }


@pytest.mark.parametrize(
    ("tag", "file_type", "matrix_type", "mean_error"),
    [
        ("F16", 1, "F16", 0.003),
        ("BF16", 32, "BF16", 0.01),
        ("Q8_0", 7, "Q8_0", 0.04),
        ("Q6_K", 18, "Q6_K", 0.1),
        ("Q5_K_M", 17, "Q5_K", 0.2),
        ("Q4_K_M", 15, "Q4_K", 0.35),
        ("Q4_0", 2, "Q4_0", 0.4),
    ],
)
def test_a_tag_chooses_the_precision(tmp_path, capfd, tag, file_type, matrix_type, mean_error):
    weights = write_checkpoint(tmp_path, hidden_size=256, intermediate_size=256)
    reports = []
    model = convert(tmp_path, tag, reports.append)
    assert capfd.readouterr() == ("", "")
    assert model.metadata["general.file_type"] == file_type
    assert model.types["blk.0.attn_q.weight"] == matrix_type
    assert model.types["blk.0.attn_norm.weight"] == "F32"
    assert np.abs(model.logits(PROMPT) - expected_logits(weights, 64)).mean() < mean_error
    assert reports[-1].completed == reports[-1].total > 0
    assert [path.name for path in tmp_path.glob("*.gguf*")] == [f"{tag}.gguf"]


@pytest.mark.parametrize("tag", FILE_TYPES)
def test_every_tag_copes_with_rows_that_do_not_fill_its_blocks(tmp_path, tag):
    write_checkpoint(tmp_path, intermediate_size=72)
    model = convert(tmp_path, tag)
    assert model.metadata["general.file_type"] == FILE_TYPES[tag].code
    assert np.isfinite(model.logits(PROMPT)).all()


def test_only_rows_that_do_not_fill_a_block_stay_in_sixteen_bits(tmp_path):
    write_checkpoint(tmp_path, intermediate_size=72)
    types = convert(tmp_path, "Q8_0").types
    assert (types["blk.0.ffn_up.weight"], types["blk.0.ffn_down.weight"]) == ("Q8_0", "F16")


def test_the_header_describes_the_model(tmp_path):
    write_checkpoint(tmp_path / "tiny")
    card = "---\nlicense: other\nlicense_name: 'mine'\n---\nlicense: prose"
    (tmp_path / "tiny/README.md").write_text(card)
    assert convert(tmp_path / "tiny").metadata.items() >= {
        ("general.architecture", "llama"),
        ("general.name", "tiny"),
        ("general.size_label", "99K"),
        ("general.license", "other"),
        ("general.license.name", "mine"),
        ("llama.context_length", 512),
    }


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32-be", "latin-1"])
def test_the_licence_is_found_however_the_card_was_saved(tmp_path, encoding):
    write_checkpoint(tmp_path / "tiny")
    (tmp_path / "tiny/README.md").write_text("---\nlicense: mit\n---\nCafé", encoding)
    assert convert(tmp_path / "tiny").metadata["general.license"] == "mit"


@pytest.mark.parametrize("tag", ["Q8_0", "Q4_K_M"])
def test_the_same_weights_give_the_same_bytes_however_they_are_sharded(tmp_path, tag):
    write_checkpoint(tmp_path / "a/tiny")
    write_checkpoint(tmp_path / "b/tiny", shards=3)
    first, second = (convert(tmp_path / side / "tiny", tag) for side in "ab")
    assert first.path.read_bytes() == second.path.read_bytes()


def test_a_tied_embedding_may_be_saved_as_the_output(tmp_path):
    weights = write_checkpoint(tmp_path, tie_word_embeddings=True)
    weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    write_safetensors(tmp_path / "model.safetensors", weights)
    tensors = convert(tmp_path).tensors
    assert np.array_equal(tensors["token_embd.weight"], weights["lm_head.weight"])
    assert "output.weight" not in tensors


def test_saved_rotation_tables_are_left_out(tmp_path):
    weights = write_checkpoint(tmp_path)
    table = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, np.float32)}
    write_safetensors(tmp_path / "model.safetensors", weights | table)
    assert len(convert(tmp_path).tensors) == len(weights)


def test_heads_stay_whole_when_a_tensor_is_read_in_parts(tmp_path, monkeypatch):
    write_checkpoint(tmp_path, attention_bias=True)
    at_once = convert(tmp_path, "Q8_0").path.read_bytes()
    monkeypatch.setattr("puna.convert.tensors._VALUES_AT_ONCE", 40)
    assert convert(tmp_path, "Q8_0").path.read_bytes() == at_once


def test_a_large_tensor_is_never_in_memory_whole(tmp_path):
    weights = write_checkpoint(
        tmp_path, hidden_size=2048, head_dim=2, vocab_size=6144, tie_word_embeddings=True
    )
    tracemalloc.start()
    try:
        convert_checkpoint(tmp_path, tmp_path / "out.gguf", FILE_TYPES["Q8_0"], lambda _: None)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < weights["model.embed_tokens.weight"].nbytes / 2


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
@pytest.mark.parametrize(
    "name",
    [
        "model-00002-of-00002.safetensors",
        "model.safetensors.index.json",
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
    ],
)
def test_a_truncated_file_is_named(tmp_path, name, kept):
    write_checkpoint(tmp_path, shards=2)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:kept])
    with pytest.raises(ModelFileError, match=f"^{name} is damaged"):
        convert(tmp_path)


@pytest.mark.parametrize(
    "name", ["model-00002-of-00002.safetensors", "config.json", "tokenizer.json"]
)
def test_a_missing_file_is_named(tmp_path, name):
    write_checkpoint(tmp_path, shards=2)
    (tmp_path / name).unlink()
    with pytest.raises(ModelFileError, match=f"has no {name}"):
        convert(tmp_path)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"num_hidden_layers": 3}, "lack model.layers.2.input_layernorm.weight"),
        ({"num_hidden_layers": 1}, "model.safetensors holds model.layers.1."),
        ({"intermediate_size": 128}, r"gate_proj.weight in model.safetensors .* \[96, 64\]"),
        ({"hidden_size": "wide"}, "config.json is damaged: hidden_size"),
        ({"vocab_size": 10**12}, "config.json is damaged: vocab_size"),
        ({"vocab_size": 100}, "269 tokens, but config.json gives a vocab_size of 100"),
        ({"num_key_value_heads": 3}, "not a multiple of num_key_value_heads"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "RoPE scaling of type 'longrope'"),
        ({"rope_scaling": {"rope_type": "yarn", "beta_fast": 8}}, "YaRN with its own beta_fast"),
        (QWEN2 | {"head_dim": 32}, "a head_dim of 32 in a Qwen2ForCausalLM"),
        ({"architectures": ["Qwen3MoeForCausalLM"]}, "Qwen3MoeForCausalLM.*convert_hf_to_gguf"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(tmp_path, change, complaint):
    write_checkpoint(tmp_path)
    edit_json(tmp_path / "config.json", **change)
    with pytest.raises(ModelFileError, match=complaint):
        convert(tmp_path)


@pytest.mark.parametrize(
    ("value", "complaint"),
    [(np.nan, f"model.safetensors is damaged: {UP}"), (1e6, "too large for F16: .* BF16")],
)
def test_a_weight_that_cannot_be_stored_leaves_no_file(tmp_path, value, complaint):
    weights = write_checkpoint(tmp_path)
    weights[UP][3, 3] = value
    write_safetensors(tmp_path / "model.safetensors", weights)
    with pytest.raises(ModelFileError, match=complaint):
        convert(tmp_path, "F16")
    assert list(tmp_path.glob("*.gguf*")) == []


def test_integer_weights_are_refused(tmp_path):
    write_safetensors(tmp_path / "model.safetensors", write_checkpoint(tmp_path), "I8")
    with pytest.raises(ModelFileError, match="as I8"):
        convert(tmp_path)


def test_an_error_in_a_progress_listener_comes_out_of_quantisation(tmp_path):
    write_checkpoint(tmp_path)

    def leave(*_):
        raise BrokenPipeError

    with pytest.raises(BrokenPipeError):
        quantize(convert(tmp_path).path, tmp_path / "out", FILE_TYPES["Q4_0"].code, leave)


def test_a_failed_quantisation_gives_the_reason_from_llama_cpp(tmp_path):
    (tmp_path / "notes.txt").write_text("not a model at all")
    with pytest.raises(PunaError, match=r"could not quantise(.|\n)*notes\.txt"):
        quantize(tmp_path / "notes.txt", tmp_path / "out", FILE_TYPES["Q4_0"].code, print)
