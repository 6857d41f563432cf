"""Converts a checkpoint and looks at the result, by itself and through llama.cpp."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gguf import GGUFReader, quants
from llama_cpp import Llama

from puna.convert.file_types import file_type_for
from puna.convert.write_gguf import convert_checkpoint


@dataclass
class Converted:
    path: Path
    metadata: dict
    types: dict[str, str]
    tensors: dict[str, np.ndarray]

    def tokenize(self, text, add_bos=False):
        """Gives the text of each token."""
        with closing(Llama(str(self.path), vocab_only=True, verbose=False)) as model:
            ids = model.tokenize(text.encode(), add_bos=add_bos, special=True)
        return [self.metadata["tokenizer.ggml.tokens"][token_id] for token_id in ids]

    def logits(self, tokens):
        options = {"n_ctx": 256, "n_threads": 1, "n_threads_batch": 1, "logits_all": True}
        with closing(Llama(str(self.path), verbose=False, **options)) as model:
            model.eval(tokens)
            return model.scores[: len(tokens)].copy()


def read_gguf(path):
    reader = GGUFReader(path)
    return Converted(
        path,
        {name: field.contents() for name, field in reader.fields.items()},
        {tensor.name: tensor.tensor_type.name for tensor in reader.tensors},
        {t.name: np.array(quants.dequantize(t.data, t.tensor_type)) for t in reader.tensors},
    )


def convert(folder, tag="F32", report=lambda _: None):
    destination = folder / f"{tag}.gguf"
    convert_checkpoint(folder, destination, file_type_for(tag), report, name=folder.name)
    return read_gguf(destination)
