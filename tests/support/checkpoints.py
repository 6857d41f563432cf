"""Writes tiny checkpoints with random weights and real tokenizers."""

import base64
import json
import struct
from itertools import accumulate

import numpy as np
from gguf import GGMLQuantizationType, quants

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 288,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 50_000,
    "tie_word_embeddings": False,
}

MISTRAL = {"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": None}
QWEN2 = {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"}
QWEN3 = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "head_dim": 32}

TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# The tokenizers have three special tokens, then the 256 bytes, then what they learned.
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
FIRST_BYTE_ID = 3
MERGES = ["h e", "Ġ t", "Ġt he", "l l", "he ll", "hell o", "o r", "Ġ w", "Ġw or", "1 2"]
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
SENTENCEPIECE_MERGES = ["b c", "a b", f"{SPACE} a"]


def write_checkpoint(folder, *, dtype="BF16", shards=1, seed=0, tokenizer="byte-level", **config):
    """Writes a whole checkpoint and gives its weights, as float32. Keywords go to config.json.

    `tokenizer` is "byte-level", "tekken", "sentencepiece" or "sentencepiece-json".
    """
    folder.mkdir(parents=True, exist_ok=True)
    config = CONFIG | config
    write_json(folder / "config.json", config)
    _TOKENIZER_WRITERS[tokenizer](folder)
    (folder / "README.md").write_text("---\nlicense: mit\n---\n# A tiny model\n")
    weights = {name: _rounded(array, dtype) for name, array in _random_weights(config, seed)}
    if shards == 1:
        write_safetensors(folder / "model.safetensors", weights, dtype)
    else:
        _write_shards(folder, weights, dtype, shards)
    return weights


def write_json(path, content):
    path.write_text(json.dumps(content))


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


def write_safetensors(path, weights, dtype="BF16"):
    contents = [_encoded(array, dtype).tobytes() for array in weights.values()]
    offsets = [0, *accumulate(map(len, contents))]
    header = {"__metadata__": {"format": "pt"}} | {
        name: {"dtype": dtype, "shape": array.shape, "data_offsets": offsets[i : i + 2]}
        for i, (name, array) in enumerate(weights.items())
    }
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + b"".join(contents))


def _write_shards(folder, weights, dtype, count):
    weight_map = {}
    for shard in range(count):
        file_name = f"model-{shard + 1:05}-of-{count:05}.safetensors"
        names = list(weights)[shard::count]
        write_safetensors(folder / file_name, {name: weights[name] for name in names}, dtype)
        weight_map |= dict.fromkeys(names, file_name)
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})


def _encoded(array, dtype):
    if dtype in GGMLQuantizationType.__members__ and "F" in dtype:
        return quants.quantize(array, GGMLQuantizationType[dtype])
    return array.astype(np.int8)


def _rounded(array, dtype):
    return quants.dequantize(_encoded(array, dtype), GGMLQuantizationType[dtype])


def _random_weights(config, seed):
    random = np.random.default_rng(seed)
    hidden, inner, heads = (
        config[key] for key in ("hidden_size", "intermediate_size", "num_attention_heads")
    )
    head_size = config.get("head_dim") or hidden // heads
    query, kv = heads * head_size, config["num_key_value_heads"] * head_size

    def linear(name, rows, columns, has_bias=False):
        yield f"{name}.weight", random.standard_normal((rows, columns), np.float32) / columns**0.5
        if has_bias:
            yield f"{name}.bias", random.standard_normal(rows, np.float32) / 4

    def norm(name, size=hidden):
        return f"{name}.weight", 1 + random.standard_normal(size, np.float32) / 10

    yield from linear("model.embed_tokens", config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        yield norm(f"{layer}.input_layernorm")
        yield norm(f"{layer}.post_attention_layernorm")
        for name, shape in (
            ("q", (query, hidden)),
            ("k", (kv, hidden)),
            ("v", (kv, hidden)),
            ("o", (hidden, query)),
        ):
            has_bias = config.get("attention_bias", config["model_type"] == "qwen2" and name != "o")
            yield from linear(f"{layer}.self_attn.{name}_proj", *shape, has_bias)
        if config["model_type"] == "qwen3":
            yield from (norm(f"{layer}.self_attn.{name}_norm", head_size) for name in "qk")
        for name, shape in (
            ("gate", (inner, hidden)),
            ("up", (inner, hidden)),
            ("down", (hidden, inner)),
        ):
            yield from linear(f"{layer}.mlp.{name}_proj", *shape, config.get("mlp_bias"))
    yield norm("model.norm")
    if not config["tie_word_embeddings"]:
        yield from linear("lm_head", config["vocab_size"], hidden)


def _byte_characters():
    """Byte-level BPE spells each byte as a printable character."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    spare = iter(range(0x100, 0x200))
    return [chr(byte if byte in printable else next(spare)) for byte in range(256)]


def _write_tokenizer_json(folder, tokens, merges, model, **stages):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    vocab = {text: token_id for token_id, text in enumerate(tokens)}
    write_json(
        folder / "tokenizer.json",
        {
            "version": "1.0",
            "added_tokens": [
                {"id": vocab[text], "content": text, "special": True} | flags
                for text in tokens[:FIRST_BYTE_ID]
            ],
            "model": {"type": "BPE", "vocab": vocab, "merges": merges} | model,
        }
        | stages,
    )


def _joined(merges):
    return [merge.replace(" ", "") for merge in merges]


def _write_byte_level(folder):
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": True,
        "use_regex": True,
    }
    digits = {"type": "Digits", "individual_digits": True}
    _write_tokenizer_json(
        folder,
        [*SPECIAL_TOKENS, *_byte_characters(), *_joined(MERGES)],
        [merge.split() for merge in MERGES],
        {},
        pre_tokenizer={"type": "Sequence", "pretokenizers": [digits, byte_level]},
        decoder=byte_level,
    )
    write_json(
        folder / "tokenizer_config.json",
        {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": "<|im_start|>",
            "eos_token": "<|im_end|>",
            "chat_template": CHAT_TEMPLATE,
        },
    )


def _write_tekken(folder):
    """Its last token lies past the size of the vocabulary, as some do in the real files."""
    pieces = [bytes([byte]) for byte in range(256)] + [b"bc", b"ab", b" a", b"abc", b"ca"]
    config = {"pattern": TEKKEN, "default_vocab_size": 280, "default_num_special_tokens": 20}
    vocab = [
        {"rank": rank, "token_bytes": base64.b64encode(piece).decode()}
        for rank, piece in enumerate(pieces)
    ]
    write_json(folder / "tekken.json", {"config": config, "vocab": vocab})


_SENTENCEPIECE_TOKENS = [
    *("<unk>", "<s>", "</s>"),
    *(f"<0x{byte:02X}>" for byte in range(256)),
    *_joined(SENTENCEPIECE_MERGES),
    *f"{SPACE}abc",
]


def _write_sentencepiece_config(folder):
    write_json(
        folder / "tokenizer_config.json",
        {
            "bos_token": {"__type": "AddedToken", "content": "<s>"},
            "eos_token": "</s>",
            "unk_token": "<unk>",
        },
    )


def _write_sentencepiece_json(folder):
    _write_sentencepiece_config(folder)
    _write_tokenizer_json(
        folder,
        _SENTENCEPIECE_TOKENS,
        SENTENCEPIECE_MERGES,
        {"byte_fallback": True, "unk_token": "<unk>"},
        normalizer={
            "type": "Sequence",
            "normalizers": [
                {"type": "Prepend", "prepend": SPACE},
                {"type": "Replace", "pattern": {"String": " "}, "content": SPACE},
            ],
        },
    )


def write_sentencepiece_model(folder, algorithm=2):
    """Writes the protocol buffer by hand. Every length here fits in one byte."""

    def sized(field, content):
        return bytes([field << 3 | 2, len(content)]) + content

    def number(field, value):
        return bytes([field << 3, value])

    types = [2, 3, 3, *[6] * 256]  # unknown, control, byte; the rest are normal
    pieces = []
    for token_id, text in enumerate(_SENTENCEPIECE_TOKENS):
        score = b"\x15" + struct.pack("<f", min(0, len(types) - token_id))
        kind = number(3, types[token_id]) if token_id < len(types) else b""
        pieces.append(sized(1, sized(1, text.encode()) + score + kind))
    trainer = sized(2, number(3, algorithm) + b"\x98\x02\x01")  # field 35: byte_fallback
    normalizer = sized(3, sized(1, b"identity") + number(3, 1) + number(4, 0))
    (folder / "tokenizer.model").write_bytes(b"".join(pieces) + trainer + normalizer)
    _write_sentencepiece_config(folder)


_TOKENIZER_WRITERS = {
    "byte-level": _write_byte_level,
    "tekken": _write_tekken,
    "sentencepiece": write_sentencepiece_model,
    "sentencepiece-json": _write_sentencepiece_json,
}
