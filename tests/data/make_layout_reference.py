"""Remakes tests/data/layouts: tiny random models as Ollama converts and runs them.

    python -m tests.data.make_layout_reference http://127.0.0.1:11434 [NAME ...]

The address is that of a running Ollama 0.24 on this machine, with a store of its own. The names
are keys of CHECKPOINTS, and the default is all of them.
"""

import hashlib
import json
import lzma
import re
import string
import struct
import sys
import tempfile
from functools import partial
from itertools import accumulate, islice
from pathlib import Path

import gguf
import httpx
import numpy as np

from puna.gguf.header import read_header
from tests.data.layout_checkpoints import CHECKPOINTS, PREPROCESSOR
from tests.support.checkpoints import edit_json, write_checkpoint, write_json
from tests.support.ollama_ggufs import FOLDER, ask, write_family
from tests.support.scripted_gguf import finish_gguf

PROMPT = "abc ab hello world, 121212 the c\n" * 3
# Ollama knows Mistral's [IMG_BREAK] and [IMG_END] by their places, 12 and 13.
SPECIAL_TOKENS = [
    *("<unk>", "<bos>", "<eos>", "<pad>", "<|vision_start|>", "<|vision_end|>", "<|image>"),
    *("<image|>", "<|begin_of_image|>", "<|end_of_image|>", "<|image_start|>", "<|image_end|>"),
    *("[IMG_BREAK]", "[IMG_END]", "<img>", "</img>", "<start_of_image>", "<end_of_image>"),
]


def write_ascii_tokenizer(folder, space, newline):
    """Its merges of digits and of spaces make the count of tokens depend on the pre-tokenizer."""
    merges = ["a b", "ab c", f"{space} ab", "1 2", f"{space} 1", "l l"]
    letters = [*string.digits, *string.ascii_letters, *string.punctuation, space, newline]
    tokens = [*SPECIAL_TOKENS, *letters, *(merge.replace(" ", "") for merge in merges)]
    tokens += [f"<{n}>" for n in range(128 - len(tokens))]
    added = [{"id": n, "content": text, "special": True} for n, text in enumerate(SPECIAL_TOKENS)]
    model = {"vocab": {text: n for n, text in enumerate(tokens)}, "merges": merges}
    write_json(folder / "tokenizer.json", {"added_tokens": added, "model": model})
    config = {"bos_token": "<bos>", "eos_token": "<eos>", "add_bos_token": space == "▁"}
    write_json(folder / "tokenizer_config.json", config)


def write_tokenizer(folder, kind):
    if kind.startswith("ascii"):
        write_ascii_tokenizer(folder, *("▁\n" if kind == "ascii-gemma" else "ĠĊ"))
        return
    write_checkpoint(folder, tokenizer=kind)
    if kind == "sentencepiece":  # Ollama takes the special tokens' ids from tokenizer.json.
        write_checkpoint(folder, tokenizer="sentencepiece-json")
        edit_json(folder / "tokenizer_config.json", add_bos_token=True)
    (folder / "README.md").unlink()


def write_tensors(path, tensors):
    """Bytes stay bytes, and all else becomes F16, in which two programs round nearly alike."""
    arrays = [np.zeros(each) if isinstance(each, tuple) else each for each in tensors.values()]
    arrays = [array if array.dtype == np.uint8 else array.astype(np.float16) for array in arrays]
    offsets = [0, *accumulate(array.nbytes for array in arrays)]
    header = {
        name: {
            "dtype": "U8" if array.dtype == np.uint8 else "F16",
            "shape": array.shape,
            "data_offsets": offsets[index : index + 2],
        }
        for index, (name, array) in enumerate(zip(tensors, arrays, strict=True))
    }
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + b"".join(map(bytes, arrays)))


def call(ollama, route, **body):
    response = ollama.post(route, json={"stream": False, **body})
    assert response.is_success, response.text
    return response.json()


def create(ollama, name, paths):
    files = {path.name: f"sha256:{hashlib.sha256(path.read_bytes()).hexdigest()}" for path in paths}
    for path in paths:
        ollama.post(f"/api/blobs/{files[path.name]}", content=path.read_bytes()).raise_for_status()
    call(ollama, "/api/create", model=name, files=files)


def rewrite(source, destination, keys, names=None, fixed_ids=None):
    """Copies a GGUF with other values of these keys, and with these parts of names replaced."""
    reader, old = gguf.GGUFReader(source), read_header(source).architecture
    new = keys.get("general.architecture", old)
    writer = gguf.GGUFWriter(destination, new)
    for key, field in reader.fields.items():
        is_kept = not key.startswith(("GGUF.", "general.architecture")) and key not in keys
        if is_kept and len(field.data):  # The package cannot write an empty array.
            writer.add_key_value(key.replace(old, new), field.contents(), *field.types)
    adders = {bool: "add_bool", int: "add_uint32", float: "add_float32", str: "add_string"}
    for key in sorted(keys.keys() - {"general.architecture"}):
        getattr(writer, adders[type(keys[key])])(key, keys[key])
    for tensor in reader.tensors:
        name, data = tensor.name, tensor.data
        for part, other in (names or {}).items():
            name = name.replace(part, other)
        if fixed_ids and name == "token_embd.weight":
            data = np.pad(data, ((0, max(fixed_ids) + 1 - len(data)), (0, 0)))
            data[list(fixed_ids)] = data[list(map(SPECIAL_TOKENS.index, fixed_ids.values()))]
        writer.add_tensor(name, data, raw_dtype=tensor.tensor_type)
    return finish_gguf(writer)


def convert(ollama, name, checkpoint, folder):
    folder.mkdir()
    write_tokenizer(folder, checkpoint.tokenizer)
    write_json(folder / "config.json", checkpoint.config)
    write_json(folder / "preprocessor_config.json", PREPROCESSOR)
    write_tensors(folder / "model.safetensors", checkpoint.tensors)
    if name == "gemma3-4b":
        write_json(folder / "added_tokens.json", {"<image_soft_token>": 266})
    create(ollama, name, list(folder.iterdir()))
    modelfile = call(ollama, "/api/show", model=name)["modelfile"]
    path = Path(re.findall(r"(?m)^FROM (.+)", modelfile)[0])
    if checkpoint.keys or checkpoint.names:
        path = rewrite(path, folder / "published.gguf", checkpoint.keys, checkpoint.names)
    if all(isinstance(each, tuple) for each in checkpoint.tensors.values()):
        head = path.read_bytes()[: read_header(path).data_start]
        (FOLDER / f"{name}.header.xz").write_bytes(lzma.compress(head))
    else:
        (FOLDER / f"{name}.gguf").write_bytes(path.read_bytes())


def adapt_for_ollama(path, checkpoint):
    if checkpoint.ollamas_keys or checkpoint.fixed_ids:
        copy = path.with_name("adapted.gguf")
        path = rewrite(path, copy, checkpoint.ollamas_keys, fixed_ids=checkpoint.fixed_ids)
    # Ollama 0.24 attends to one token more than the window; transformers and llama.cpp do not.
    key = b".sliding_window" + struct.pack("<I", 4)
    window, narrower = (key + struct.pack("<I", size) for size in (16, 15))
    path.write_bytes(path.read_bytes().replace(window, narrower))
    return path


def answers(ollama, name, cases, count, **for_ollama):
    """Ollama gives no log-probabilities for a token that is half a character, so some cases go."""

    def answered(case):
        tokens, values = ask(partial(call, ollama), name, case | for_ollama)
        return values and case | {"tokens": tokens, "values": [round(each, 3) for each in values]}

    found = list(islice(filter(None, map(answered, cases)), count))
    assert len(found) == count
    return found


def reference_for(ollama, name, checkpoint, path):
    create(ollama, name, [adapt_for_ollama(path, checkpoint)])
    field = "text" if "gemma3.pooling_type" in checkpoint.keys else "prompt"
    texts = ({field: PROMPT + letter} for letter in string.ascii_letters)
    prompt, ollamas_prompt = checkpoint.image_prompts
    images = ({"prompt": prompt, "image": [*checkpoint.image, seed]} for seed in range(20))
    cases = answers(ollama, name, texts, 3)
    return cases + answers(ollama, name, images, 2 * bool(checkpoint.image), prompt=ollamas_prompt)


def main(address, *names):
    file = FOLDER / "reference.json"
    reference = json.loads(file.read_text()) if names else {}
    with (
        httpx.Client(base_url=address, timeout=120, trust_env=False) as ollama,
        tempfile.TemporaryDirectory() as scratch,
    ):
        for name in names or CHECKPOINTS:
            convert(ollama, name, CHECKPOINTS[name], Path(scratch, name))
            for variant in (name, "gpt-oss-early") if name == "gpt-oss" else (name,):
                path = write_family(variant, Path(scratch, "model.gguf"))
                reference[variant] = reference_for(ollama, variant, CHECKPOINTS[name], path)
    lines = (f"{json.dumps(name)}: {json.dumps(cases)}" for name, cases in reference.items())
    file.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
