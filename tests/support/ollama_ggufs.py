"""GGUFs in Ollama's dialects. tests/data/make_dialect_reference.py made those in FOLDER."""

from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType, quants

from tests.support.scripted_gguf import finish_gguf

FOLDER = Path(__file__).parents[1] / "data" / "dialects"
REQUEST = {
    "raw": True,
    "logprobs": True,
    "top_logprobs": 20,
    "options": {"num_predict": 1, "num_ctx": 512, "temperature": 0, "repeat_penalty": 1},
}
_EARLY_MXFP4 = 4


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
