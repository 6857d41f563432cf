"""What becomes of a checkpoint that embeds or ranks. Its numbers are checked end to end."""

import base64

import numpy as np
import pytest

from puna.errors import ModelFileError
from tests.support.checkpoints import (
    QWEN3,
    edit_json,
    write_checkpoint,
    write_json,
    write_safetensors,
)
from tests.support.embedders import POSITIONS, TOKENS, write_bert, write_pooling
from tests.support.results import convert


def test_quantising_leaves_positions_segments_and_the_head_exact_and_warns_of_nothing(tmp_path):
    write_bert(tmp_path, pooling="rank")
    statuses = []
    types = convert(tmp_path, "Q8_0", lambda progress: statuses.append(progress.status)).types
    exact = ("position_embd", "token_types", "cls", "cls.output")
    assert {types[f"{name}.weight"] for name in exact} == {"F32"}
    assert types["token_embd.weight"] == "Q8_0"
    assert not [status for status in statuses if "warning" in status]


def test_an_old_pretrained_bert_converts_to_the_same_model_with_a_warning(tmp_path):
    def old_name(name):
        name = name.replace("LayerNorm.weight", "LayerNorm.gamma")
        name = name.replace("LayerNorm.bias", "LayerNorm.beta")
        return f"cls.{name}" if "pooler" in name else f"bert.{name}"

    old, statuses = tmp_path / "old", []
    write_bert(old, pooling=None, rename=old_name, architectures=["BertForMaskedLM"])
    (old / "tokenizer.json").unlink()
    (old / "vocab.txt").write_bytes("".join(f"{token}\r\n" for token in TOKENS).encode("utf-16"))
    write_bert(tmp_path / "new")
    converted = convert(old, report=lambda progress: statuses.append(progress.status))
    expected = convert(tmp_path / "new")
    np.testing.assert_equal(converted.tensors, expected.tensors)
    assert converted.metadata == expected.metadata | {"general.name": "old"}
    assert "so it gets mean pooling" in statuses[0]


def test_xlm_roberta_loses_the_positions_that_it_skips_and_keeps_its_unigram_scores(tmp_path):
    def roberta_name(name):
        name = name.replace("classifier.", "classifier.out_proj.")
        return name.replace("pooler.", "classifier.") if "dense" in name else name

    kind = ["XLMRobertaForSequenceClassification"]
    weights = write_bert(tmp_path, pooling="rank", rename=roberta_name, architectures=kind)
    pieces = [[text, -rank] for rank, text in enumerate(("<s>", "<pad>", "</s>", "<unk>", "a"))]
    normalizer = {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(b"map").decode()}
    write_json(
        tmp_path / "tokenizer.json",
        {
            "model": {"type": "Unigram", "vocab": pieces},
            "normalizer": normalizer,
            "pre_tokenizer": {"type": "Metaspace"},
        },
    )
    converted = convert(tmp_path)
    positions = weights["embeddings.position_embeddings.weight"]
    np.testing.assert_equal(converted.tensors["position_embd.weight"], positions[2:])
    np.testing.assert_equal(converted.tensors["cls.weight"], weights["pooler.dense.weight"])
    assert converted.metadata["bert.context_length"] == POSITIONS - 2
    assert converted.metadata["tokenizer.ggml.scores"][:5] == [0, 0, 0, 0, -4]
    assert bytes(converted.metadata["tokenizer.ggml.precompiled_charsmap"]) == b"map"


def test_a_causal_embedder_is_saved_without_its_prefix_and_needs_no_output_layer(tmp_path):
    weights = write_checkpoint(tmp_path, **QWEN3)
    generator = convert(tmp_path)
    body = {name[6:]: array for name, array in weights.items() if name.startswith("model.")}
    write_safetensors(tmp_path / "model.safetensors", body)
    write_pooling(tmp_path, "lasttoken", ("Transformer", "Pooling", "Normalize"))
    embedder = convert(tmp_path)
    del generator.tensors["output.weight"]
    np.testing.assert_equal(embedder.tensors, generator.tensors)
    assert embedder.metadata["qwen3.pooling_type"] == 3
    assert embedder.metadata["qwen3.normalize_embeddings"] is True


@pytest.mark.parametrize(
    ("file", "changes", "complaint"),
    [
        ("config.json", {"hidden_act": "relu"}, "the activation 'relu'"),
        ("config.json", {"position_embedding_type": "alibi"}, "positions of the type 'alibi'"),
        ("config.json", {"num_attention_heads": 3}, "not a multiple"),
        ("config.json", {"max_position_embeddings": 512}, r"implies \[512, 32\]"),
        (
            "config.json",
            {"architectures": ["BertForSequenceClassification"], "id2label": None},
            "a classifier with 2 labels",
        ),
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "max_tokens and mean_tokens"),
        ("1_Pooling/config.json", {"pooling_mode": "weightedmean"}, "pooling by weightedmean"),
        ("tokenizer.json", {"normalizer": None}, r"the normalizer \(none\)"),
        ("tokenizer.json", {"pre_tokenizer": {"type": "Whitespace"}}, "pre_tokenizer Whitespace"),
    ],
)
def test_what_would_give_other_vectors_is_refused_by_name(tmp_path, file, changes, complaint):
    write_bert(tmp_path)
    edit_json(tmp_path / file, **changes)
    with pytest.raises(ModelFileError, match=complaint):
        convert(tmp_path)


def test_a_dense_step_or_missing_pooling_settings_are_refused(tmp_path):
    write_bert(tmp_path)
    (tmp_path / "1_Pooling/config.json").unlink()
    with pytest.raises(ModelFileError, match=r"has no 1_Pooling/config\.json"):
        convert(tmp_path)
    write_pooling(tmp_path, "cls_token", ("Transformer", "Pooling", "Dense"))
    with pytest.raises(ModelFileError, match="the steps Transformer, Pooling, Dense"):
        convert(tmp_path)
