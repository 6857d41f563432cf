"""GGUF headers made field by field, and all that the front does with one."""

import struct
from contextlib import suppress

from puna.errors import ModelFileError
from puna.gguf.checks import check_adapter, find_repairs, is_projector, why_no_vision
from puna.gguf.header import ARRAY, STRING, read_header
from puna.gguf.ollama_layouts import find_ollama_layout, refusal_for_start
from puna.store.manifests import describe_weights

UINT32, INT32, FLOAT32, UINT64 = 4, 5, 6, 10


def text(value):
    return struct.pack("<Q", len(value.encode())) + value.encode()


def number(value, kind=UINT32):
    code = {UINT32: "I", INT32: "i", FLOAT32: "f", UINT64: "Q"}[kind]
    return struct.pack(f"<I{code}", kind, value)


def string(value):
    return struct.pack("<I", STRING) + text(value)


def array(kind, length, items=b""):
    return struct.pack("<IIQ", ARRAY, kind, length) + items


def tensor(name, shape, kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def header(keys, tensors=()):
    start = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys))
    return b"".join([start, *(text(key) + value for key, value in keys.items()), *tensors])


def with_values(path, values):
    """The bytes of a GGUF with these keys changed or added."""
    data, old = path.read_bytes(), read_header(path)
    keys = {key: data[span.start : span.stop] for key, span in old.spans.items()}
    head = header(keys | values, [tensor(t.name, t.shape, t.kind, t.offset) for t in old.tensors])
    return head + bytes(-len(head) % 32) + data[old.data_start :]


def examine(path):
    """Raises nothing, whatever the file holds. Gives whether its header was accepted."""
    with path.open("rb") as file:
        refusal_for_start(file)
    try:
        found = read_header(path)
    except ModelFileError:
        return False
    size = path.stat().st_size
    assert all(found.data_start + each.offset + each.size <= size for each in found.tensors)
    for key in found.metadata:
        assert len(found.items(key)) == found.length(key)
    assert found.context_length >= 0
    for reader in (describe_weights, find_repairs, is_projector, why_no_vision):
        reader(found)
    with suppress(ModelFileError):
        check_adapter(found, found)
    dialect = find_ollama_layout(found)
    translation = dialect and dialect.translation
    for each in filter(None, (translation, translation and translation.projector)):
        with suppress(ModelFileError):
            each.plan(found)
    return True


def seeds():
    """Small files that reach the readers of adapters, projectors and both translations."""
    tokens = {"tokenizer.ggml.tokens": array(STRING, 2, text("a") + text("bc"))}
    sizes = ("block_count", "embedding_length", "feed_forward_length", "attention.head_count")
    vision = {f"gemma3.vision.{n}": number(2) for n in (*sizes, "image_size", "patch_size")}
    adapter = {"general.type": string("adapter"), "adapter.type": string("lora")}
    files = {
        "llama": ({"general.alignment": number(64), "llama.context_length": number(8)}, ["a"]),
        "qwen2": (adapter | {"adapter.lora.alpha": number(1, FLOAT32)}, ["w.lora_a", "w.lora_b"]),
        "clip": ({"clip.vision.image_mean": array(FLOAT32, 3, bytes(12))}, []),
        "gemma3": (
            vision | {"gemma3.embedding_length": number(2)},
            ["token_embd.weight", "v.patch_embedding.weight"],
        ),
        "gptoss": ({}, ["blk.0.ffn_gate_up_exps.weight"]),
    }
    return [
        header(
            {"general.architecture": string(architecture), **tokens, **keys},
            [tensor(name, (2, 2, 2)) for name in names],
        )
        + bytes(128)
        for architecture, (keys, names) in files.items()
    ]
