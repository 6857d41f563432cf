"""Tiny checkpoints that embed or rank, and BERT's arithmetic in numpy to compare them with."""

import math
import string

import numpy as np
from gguf import GGUFWriter, PoolingType

from puna.convert.metadata import read_metadata
from tests.support.checkpoints import QWEN3, write_checkpoint, write_json, write_safetensors
from tests.support.results import convert
from tests.support.scripted_gguf import finish_gguf

WIDTH, HEADS, LAYERS, POSITIONS = 32, 2, 2, 48
TOKENS = [
    *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cat", "cafe", "Café", "!", "東"),
    *string.ascii_lowercase,
    *(f"##{letter}" for letter in string.ascii_lowercase),
]
RERANK_TEMPLATE = "<|im_start|>Q: {query}\nD: {document}<|im_end|>"


def ids(text):
    return [TOKENS.index(token) for token in text.split()]


def write_pooling(folder, mode, steps=("Transformer", "Pooling")):
    listed = [
        {"type": f"sentence_transformers.models.{step}", "path": f"{index}_{step}" if index else ""}
        for index, step in enumerate(steps)
    ]
    write_json(folder / "modules.json", listed)
    (folder / "1_Pooling").mkdir(exist_ok=True)
    flags = {"pooling_mode_max_tokens": False, f"pooling_mode_{mode}": True, "include_prompt": True}
    write_json(folder / "1_Pooling/config.json", flags)


def write_bert(folder, *, pooling="mean_tokens", rename=str, **config):
    """A cross-encoder if `pooling` is "rank". Gives its weights. Keywords go to config.json."""
    folder.mkdir(exist_ok=True)
    ranks = pooling == "rank"
    usual = {
        "architectures": ["BertForSequenceClassification" if ranks else "BertModel"],
        "vocab_size": len(TOKENS),
        "hidden_size": WIDTH,
        "intermediate_size": 2 * WIDTH,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "max_position_embeddings": POSITIONS,
        "id2label": {"0": "LABEL_0"},
    }
    write_json(folder / "config.json", usual | config)
    tokenizer = {
        "model": {
            "type": "WordPiece",
            "continuing_subword_prefix": "##",
            "vocab": {token: index for index, token in enumerate(TOKENS)},
        },
        "normalizer": {"type": "BertNormalizer", "lowercase": True, "strip_accents": None},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
    }
    write_json(folder / "tokenizer.json", tokenizer)
    if pooling and not ranks:
        write_pooling(folder, pooling)
    weights = dict(_bert_weights(ranks, (usual | config)["max_position_embeddings"]))
    saved = {rename(name): array for name, array in weights.items()}
    write_safetensors(folder / "model.safetensors", saved, "F32")
    return weights


def _bert_weights(ranks, positions):
    dice = np.random.default_rng(0)

    def part(name, *shape, has_bias=True):
        values = dice.standard_normal(shape, np.float32)
        yield f"{name}.weight", values / shape[1] ** 0.5 if len(shape) > 1 else 1 + values / 10
        if has_bias:
            yield f"{name}.bias", dice.standard_normal(shape[0], np.float32) / 10

    for name, rows in (("word", len(TOKENS)), ("token_type", 2), ("position", positions)):
        yield from part(f"embeddings.{name}_embeddings", rows, WIDTH, has_bias=False)
    yield "embeddings.position_ids", np.zeros((1, positions), np.float32)
    yield from part("embeddings.LayerNorm", WIDTH)
    for index in range(LAYERS):
        layer = f"encoder.layer.{index}"
        for name in ("self.query", "self.key", "self.value", "output.dense"):
            yield from part(f"{layer}.attention.{name}", WIDTH, WIDTH)
        yield from part(f"{layer}.attention.output.LayerNorm", WIDTH)
        yield from part(f"{layer}.intermediate.dense", 2 * WIDTH, WIDTH)
        yield from part(f"{layer}.output.dense", WIDTH, 2 * WIDTH)
        yield from part(f"{layer}.output.LayerNorm", WIDTH)
    yield from part("pooler.dense", WIDTH, WIDTH)
    if ranks:
        yield from part("classifier", 1, WIDTH)


def _linear(weights, name, x):
    return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]


def bert_states(weights, first, second=()):
    """The last layer's output for two segments' token ids."""

    def norm(name, x):
        centred = x - x.mean(-1, keepdims=True)
        scaled = centred / centred.std(-1, keepdims=True)
        return scaled * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    tokens = [*first, *second]
    rows = {
        "word": tokens,
        "token_type": [0] * len(first) + [1] * len(second),
        "position": list(range(len(tokens))),
    }
    x = norm("embeddings", sum(weights[f"embeddings.{k}_embeddings.weight"][rows[k]] for k in rows))
    for index in range(LAYERS):
        layer = f"encoder.layer.{index}"
        query, key, value = (
            _linear(weights, f"{layer}.attention.self.{name}", x).reshape(len(x), HEADS, -1)
            for name in ("query", "key", "value")
        )
        scores = np.exp(np.einsum("qhd,khd->hqk", query, key) / math.sqrt(WIDTH / HEADS))
        mixed = np.einsum("hqk,khd->qhd", scores / scores.sum(-1, keepdims=True), value)
        x = x + _linear(weights, f"{layer}.attention.output.dense", mixed.reshape(x.shape))
        x = norm(f"{layer}.attention.output", x)
        inner = _linear(weights, f"{layer}.intermediate.dense", x)
        inner = inner / 2 * (1 + np.vectorize(math.erf)(inner / math.sqrt(2)))
        x = norm(f"{layer}.output", x + _linear(weights, f"{layer}.output.dense", inner))
    return x


def bert_score(weights, first, second):
    pooled = np.tanh(_linear(weights, "pooler.dense", bert_states(weights, first, second)[0]))
    return _linear(weights, "classifier", pooled).item()


def write_causal_reranker(folder):
    """As llama.cpp's converter makes Qwen3-Reranker: two rows of the output are its classifier.

    Gives its path, and the model that generates, whose first two logits it compares.
    """
    write_checkpoint(folder, **QWEN3, max_position_embeddings=2048)
    generator = convert(folder)
    writer = GGUFWriter(folder / "reranker.gguf", "qwen3")
    read_metadata(folder).write(writer)
    writer.add_pooling_type(PoolingType.RANK)
    writer.add_classifier_output_labels(["yes", "no"])
    writer.add_string("tokenizer.chat_template.rerank", RERANK_TEMPLATE)
    classifier = {"cls.output.weight": generator.tensors["output.weight"][:2]}
    for name, tensor in (generator.tensors | classifier).items():
        writer.add_tensor(name, tensor)
    return finish_gguf(writer), generator
