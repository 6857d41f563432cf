"""GGUFs in Ollama's layouts. tests/data/make_layout_reference.py made those in FOLDER."""

import base64
import io
import lzma
import math
import zlib
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType, quants
from PIL import Image

from puna.gguf.header import read_start
from tests.support.scripted_gguf import finish_gguf

FOLDER = Path(__file__).parents[1] / "data" / "layouts"
REQUEST = {
    "raw": True,
    "logprobs": True,
    "top_logprobs": 20,
    "options": {"num_predict": 1, "num_ctx": 1024, "temperature": 0, "repeat_penalty": 1},
}
_EARLY_MXFP4 = 4


def write_family(name, path, seed=0):
    """Writes a model of the reference. Most are kept as Ollama's header, and get weights here."""
    if name == "gpt-oss-early":
        return write_early_gpt_oss(path)
    if (whole := FOLDER / f"{name}.gguf").exists():
        path.write_bytes(whole.read_bytes())
        return path
    head = lzma.decompress((FOLDER / f"{name}.header.xz").read_bytes())
    with path.open("wb") as file:
        file.write(head)
        for tensor in read_start(io.BytesIO(head), len(head)).tensors:
            # RandomState is the one generator whose numbers numpy promises never to change.
            dice = np.random.RandomState([seed, zlib.crc32(tensor.name.encode())])
            values = _weights(tensor.name, tensor.shape, dice).astype(np.float32)
            file.seek(len(head) + tensor.offset)
            file.write(quants.quantize(values, GGMLQuantizationType(tensor.kind)).tobytes())
    return path


def _weights(name, shape, dice):
    noise = dice.standard_normal(shape[::-1])
    if name == "rope_freqs.weight":  # Gemma 4 rotates only a quarter of a head.
        return np.where(np.arange(shape[0]) < shape[0] / 4, 1, 1e30)
    if name == "mm.input_projection.weight":
        # Ollama 0.24 normalises after Gemma 4's projection, and llama.cpp before it. The order does
        # not matter to a matrix that keeps lengths.
        return np.eye(shape[0])[dice.permutation(shape[0])]
    if ".altup_correct_scale." in name:  # Ollama 0.24 leaves this factor of Gemma 3n out.
        return np.ones(shape)
    if name.endswith(("_min", "_max")):
        return 0.1 * noise + (1.5 if name.endswith("_max") else -1.5)
    if name.endswith(".ssm_a"):
        return -0.2 * np.exp(noise)
    if name.endswith(("bias", ".ssm_dt")):
        return 0.1 * noise
    if ".post_" in name and name.startswith("blk."):  # Larger steps would amplify rounding.
        return 0.5 + 0.05 * noise
    if len(shape) == 1 or name.endswith((".ssm_d", "_norm.weight")):
        return 1 + 0.1 * noise
    # Ollama 0.24 subtracts the mean in Llama 4's norms, so nothing that is added has a mean.
    if name == "token_embd.weight":
        noise -= noise.mean(axis=-1, keepdims=True)
    elif ".attn_output." in name or ".ffn_down" in name:
        noise -= noise.mean(axis=-2, keepdims=True)
    inputs = math.prod(shape[:3]) if len(shape) == 4 else shape[0]
    is_table = name in ("token_embd.weight", "output.weight") or ".pos" in name
    return (1.25 if is_table else 1) * noise / math.sqrt(inputs)


def ask(call, model, case):
    """Returns the count of tokens and the numbers that a server gives for a reference's case."""
    if "text" in case:
        reply = call("/api/embed", model=model, input=case["text"])
        return reply["prompt_eval_count"], reply["embeddings"][0]
    images = [_image(*case["image"])] if "image" in case else []
    reply = call("/api/generate", model=model, prompt=case["prompt"], images=images, **REQUEST)
    top = reply["logprobs"][0]["top_logprobs"] if "logprobs" in reply else []
    return reply["prompt_eval_count"], [entry["logprob"] for entry in top]


def _image(width, height, seed):
    """Noise over a ramp of colour, so that both the pixels and their places matter."""
    dice = np.random.RandomState(seed)
    y, x = np.mgrid[:height, :width]
    ramp = np.stack([x / width, y / height, (x + y) / (width + height)], axis=-1)
    pixels = 127 * (ramp[..., dice.permutation(3)] + dice.random_sample((height, width, 3)))
    Image.fromarray(pixels.astype(np.uint8)).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def write_header(path, architecture, keys=(), tensors=()):
    """A file with these keys, after the architecture's prefix, and tensors of these names."""
    writer = gguf.GGUFWriter(path, architecture)
    for key in keys:
        writer.add_uint32(f"{architecture}.{key}", 1)
    writer.add_token_list(["a", "b"])
    for name in tensors:
        writer.add_tensor(name, np.zeros((2, 2), np.float32))
    return finish_gguf(writer)


def write_early_gpt_oss(path):
    """The same model as Ollama first published gpt-oss: fused, and in its own MXFP4."""
    reader = gguf.GGUFReader(FOLDER / "gpt-oss.gguf")
    writer = gguf.GGUFWriter(path, "gptoss")
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types)
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    for name, tensor in tensors.items():
        data, kind = tensor.data, tensor.tensor_type
        if any(part in name for part in (".attn_k.", ".attn_v.", ".ffn_up_exps.")):
            continue
        if ".attn_q." in name:
            data = np.concatenate([tensors[name.replace("_q.", f"_{x}.")].data for x in "qkv"])
            name = name.replace("_q.", "_qkv.")
        if ".ffn_gate_exps." in name:
            pairs = np.stack([data, tensors[name.replace("gate", "up")].data], axis=2)
            data = pairs.reshape(len(data), -1, *data.shape[2:])
            name = name.replace("gate", "gate_up")
        if name.endswith("_exps.bias"):
            kind = GGMLQuantizationType.BF16
            data = quants.quantize(data, kind)
        is_mxfp4 = kind == GGMLQuantizationType.MXFP4
        writer.add_tensor(name, _in_order(data) if is_mxfp4 else data, raw_dtype=kind)
        if is_mxfp4:
            writer.tensors[0][name].dtype = _EARLY_MXFP4
    return finish_gguf(writer)


def _in_order(data):
    blocks = data.reshape(-1, 17)
    values = np.hstack([blocks[:, 1:] & 0x0F, blocks[:, 1:] >> 4])
    return np.hstack([blocks[:, :1], values[:, ::2] | values[:, 1::2] << 4]).reshape(data.shape)
