"""Splits a GGUF as llama.cpp's tools do."""

import gguf

from tests.support.scripted_gguf import finish_gguf


def write_split(source, destination):
    """Gives the parts, of which the first has no tensors."""
    reader = gguf.GGUFReader(source)
    architecture = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(destination, architecture, split_max_tensors=7, small_first_shard=True)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    finish_gguf(writer)
    return sorted(destination.parent.glob(f"{destination.stem}-0*.gguf"))
