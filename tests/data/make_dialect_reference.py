"""Remakes tests/data/dialects: tiny random checkpoints as Ollama converts and runs them.

    python -m tests.data.make_dialect_reference http://127.0.0.1:11434

The address is that of a running Ollama 0.24 on this machine, with a store of its own.
"""

import hashlib
import json
import re
import shutil
import string
import struct
import sys
import tempfile
from itertools import accumulate
from pathlib import Path

import httpx
import numpy as np

from tests.support.checkpoints import edit_json, write_checkpoint, write_json
from tests.support.ollama_ggufs import FOLDER, REQUEST, write_early_gpt_oss

PROMPT = "abc ab hello world, 121212 the c\n" * 3
dice = np.random.default_rng(0)


def matrix(*shape):
    return dice.standard_normal(shape) / np.sqrt(shape[-1])


def near(value, *shape):
    return value + 0.1 * dice.standard_normal(shape)


def gemma3_text(layers, width, heads, kv_heads, head, rows):
    yield "model.embed_tokens.weight", 2 * matrix(rows, width)
    yield "model.norm.weight", near(0, width)
    for block in (f"model.layers.{layer}" for layer in range(layers)):
        for name, size in (("q", heads), ("k", kv_heads), ("v", kv_heads)):
            yield f"{block}.self_attn.{name}_proj.weight", matrix(size * head, width)
        yield f"{block}.self_attn.o_proj.weight", matrix(width, heads * head)
        for name in ("q_norm", "k_norm"):
            yield f"{block}.self_attn.{name}.weight", near(0.3, head)
        for name in ("gate", "up", "down"):
            yield f"{block}.mlp.{name}_proj.weight", matrix(width, width)
        for name, offset in (
            ("input", 0),
            ("pre_feedforward", 0),
            ("post_attention", -0.2),
            ("post_feedforward", -0.6),
        ):
            yield f"{block}.{name}_layernorm.weight", near(offset, width)


def gemma3_1b():
    """As many layers as the real one, and its wrong soft cap."""
    config = {
        "architectures": ["Gemma3ForCausalLM"],
        "num_hidden_layers": 26,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 8,
        "max_position_embeddings": 32768,
        "sliding_window": 16,
        "sliding_window_pattern": 6,
        "rms_norm_eps": 1e-6,
        "rope_theta": 5000,
        "rope_local_base_freq": 50,
        "final_logit_softcapping": 3,
    }
    return "sentencepiece", config, dict(gemma3_text(26, 16, 2, 1, 8, rows=266))


def gemma3_4b():
    """With as many layers as the real one, a vision tower, and a token that has no row."""
    text = {"num_hidden_layers": 34, "hidden_size": 16, "intermediate_size": 16, "head_dim": 4}
    vision = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8}
    config = {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "mm_tokens_per_image": 256,
        "text_config": text | {"sliding_window": 16},
        "vision_config": vision | {"num_attention_heads": 1, "image_size": 32, "patch_size": 2},
    }
    tensors = {f"language_model.{k}": v for k, v in gemma3_text(34, 16, 8, 4, 4, rows=266)}
    tower = "vision_tower.vision_model"
    tensors |= {
        f"{tower}.embeddings.patch_embedding.weight": matrix(8, 3, 2, 2),
        f"{tower}.embeddings.patch_embedding.bias": near(0, 8),
        f"{tower}.embeddings.position_embedding.weight": matrix(256, 8),
        "multi_modal_projector.mm_input_projection_weight": matrix(8, 16),
        "multi_modal_projector.mm_soft_emb_norm.weight": near(0, 8),
    }
    layer = f"{tower}.encoder.layers.0"
    attention = (f"{layer}.self_attn.{name}_proj" for name in ("q", "k", "v", "out"))
    for name in (*attention, f"{layer}.mlp.fc1", f"{layer}.mlp.fc2"):
        tensors |= {f"{name}.weight": matrix(8, 8), f"{name}.bias": near(0, 8)}
    for name in (f"{layer}.layer_norm1", f"{layer}.layer_norm2", f"{tower}.post_layernorm"):
        tensors |= {f"{name}.weight": near(1, 8), f"{name}.bias": near(0, 8)}
    return "sentencepiece", config, tensors


def gpt_oss():
    width, inner, experts, rows = 32, 64, 4, 269
    config = {
        "architectures": ["GptOssForCausalLM"],
        "vocab_size": rows,
        "num_hidden_layers": 2,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "num_local_experts": experts,
        "experts_per_token": 2,
        "max_position_embeddings": 131072,
        "initial_context_length": 4096,
        "rope_theta": 150000,
        "rope_scaling": {"factor": 32},
        "sliding_window": 16,
    }
    tensors = {
        "model.embed_tokens.weight": 4 * matrix(rows, width),
        "lm_head.weight": 2 * matrix(rows, width),
        "model.norm.weight": near(1, width),
    }
    for block in ("model.layers.0", "model.layers.1"):
        for name in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"{block}.{name}.weight"] = near(1, width)
        tensors[f"{block}.self_attn.sinks"] = near(2, 4)
        for name, shape in (
            ("self_attn.q_proj", (64, width)),
            ("self_attn.k_proj", (32, width)),
            ("self_attn.v_proj", (32, width)),
            ("self_attn.o_proj", (width, 64)),
            ("mlp.router", (experts, width)),
        ):
            tensors[f"{block}.{name}.weight"] = matrix(*shape)
            tensors[f"{block}.{name}.bias"] = near(0, shape[0])
        for name, outputs, inputs in (("gate_up", 2 * inner, width), ("down", width, inner)):
            name, blocks = f"{block}.mlp.experts.{name}_proj", (experts, outputs, inputs // 32)
            tensors[f"{name}_blocks"] = dice.integers(0, 256, (*blocks, 16), np.uint8)
            tensors[f"{name}_scales"] = dice.integers(122, 124, blocks, np.uint8)
            tensors[f"{name}_bias"] = near(0, experts, outputs)
    return "byte-level", config, tensors


def write_tensors(path, tensors):
    """Bytes stay bytes, and all else becomes F16, in which two programs round nearly alike."""
    contents = [
        array if array.dtype == np.uint8 else array.astype(np.float16) for array in tensors.values()
    ]
    offsets = [0, *accumulate(content.nbytes for content in contents)]
    header = {
        name: {
            "dtype": "U8" if array.dtype == np.uint8 else "F16",
            "shape": array.shape,
            "data_offsets": offsets[index : index + 2],
        }
        for index, (name, array) in enumerate(tensors.items())
    }
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + b"".join(map(bytes, contents)))


def create(ollama, name, paths):
    files = {path.name: f"sha256:{hashlib.sha256(path.read_bytes()).hexdigest()}" for path in paths}
    for path in paths:
        ollama.post(f"/api/blobs/{files[path.name]}", content=path.read_bytes()).raise_for_status()
    call(ollama, "/api/create", model=name, files=files)


def call(ollama, route, **body):
    response = ollama.post(route, json={"stream": False, **body})
    assert response.is_success, response.text
    return response.json()


def convert(ollama, name, folder, tokenizer, config, tensors):
    write_checkpoint(folder, tokenizer=tokenizer)
    if tokenizer == "sentencepiece":  # Ollama takes the special tokens' ids from tokenizer.json
        write_checkpoint(folder, tokenizer="sentencepiece-json")
        edit_json(folder / "tokenizer_config.json", add_bos_token=True)
    write_json(folder / "config.json", config)
    write_tensors(folder / "model.safetensors", tensors)
    if "vision_config" in config:
        write_json(folder / "added_tokens.json", {"<image_soft_token>": 266})
    (folder / "README.md").unlink()
    create(ollama, name, list(folder.iterdir()))
    modelfile = call(ollama, "/api/show", model=name)["modelfile"]
    shutil.copyfile(re.findall(r"(?m)^FROM (.+)", modelfile)[0], FOLDER / f"{name}.gguf")


def with_narrower_window(source, destination):
    """Ollama 0.24 attends to one token more than the window; transformers and llama.cpp do not."""
    key, data = b".sliding_window" + struct.pack("<I", 4), source.read_bytes()
    window, narrower = (key + struct.pack("<I", size) for size in (16, 15))
    assert data.count(window) == 1
    destination.write_bytes(data.replace(window, narrower))
    return destination


def first_tokens(ollama, name):
    """For three prompts. Ollama gives no log-probabilities for a token that is half a character."""
    cases = []
    for prompt in (PROMPT + letter for letter in string.ascii_letters):
        reply = call(ollama, "/api/generate", model=name, prompt=prompt, **REQUEST)
        if "logprobs" in reply:
            top = [round(entry["logprob"], 4) for entry in reply["logprobs"][0]["top_logprobs"]]
            cases.append({"prompt": prompt, "tokens": reply["prompt_eval_count"], "logprobs": top})
        if len(cases) == 3:
            break
    return cases


def main(address):
    checkpoints = {"gemma3-1b": gemma3_1b(), "gemma3-4b": gemma3_4b(), "gpt-oss": gpt_oss()}
    with (
        httpx.Client(base_url=address, timeout=120, trust_env=False) as ollama,
        tempfile.TemporaryDirectory() as scratch,
    ):
        for name, checkpoint in checkpoints.items():
            convert(ollama, name, Path(scratch, name), *checkpoint)
        files = {name: FOLDER / f"{name}.gguf" for name in checkpoints}
        files["gpt-oss-early"] = write_early_gpt_oss(Path(scratch, "early.gguf"))
        for name, path in files.items():
            create(ollama, name, [with_narrower_window(path, Path(scratch, "model.gguf"))])
        reference = {name: first_tokens(ollama, name) for name in files}
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in reference.items())
    (FOLDER / "reference.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(sys.argv[1])
