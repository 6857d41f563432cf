"""Converts a folder of safetensors to one GGUF."""

import math
from contextlib import closing
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_VERSION, GGUFType, GGUFWriter, size_label

from puna.errors import PunaError
from puna.importing.description import Description, read_description
from puna.importing.file_types import FileType
from puna.importing.progress import Report, throttled
from puna.importing.safetensors import find_tensors
from puna.importing.tensors import PlannedTensor, plan_tensors
from puna.llama.quantize import quantize
from puna.types import Progress


def convert_checkpoint(
    folder: Path, destination: Path, file_type: FileType, report: Report, *, name: str = ""
) -> None:
    """`destination` appears whole or not at all. The model's `name` defaults to its folder's."""
    description = read_description(folder)
    plan = plan_tensors(description.config, find_tensors(folder), file_type.matrix_type)
    report = throttled(report)
    converted = destination.with_name(f"{destination.name}.converting")
    quantized = destination.with_name(f"{destination.name}.quantizing")

    def report_quantizing(tensors_done: int, tensor_count: int) -> None:
        report(Progress(f"quantizing to {file_type.name}", None, tensor_count, tensors_done))

    try:
        alignment = _write_header(converted, description, plan, file_type, name or folder.name)
        _append_tensors(converted, plan, alignment, report)
        if file_type.matrix_type is None:
            quantize(converted, quantized, file_type.code, report_quantizing)
            quantized.replace(destination)
        else:
            converted.replace(destination)
    except OSError as error:
        raise PunaError(f"cannot write {destination}: {error.strerror or error}") from error
    finally:
        converted.unlink(missing_ok=True)
        quantized.unlink(missing_ok=True)


def conversion_bytes(description: Description, file_type: FileType, checkpoint_bytes: int) -> int:
    """About how much disk a conversion needs at its peak, beside the checkpoint itself."""
    result = math.ceil(description.config.weight_count * file_type.bits_per_weight / 8)
    unquantized_copy = checkpoint_bytes if file_type.matrix_type is None else 0
    return result + unquantized_copy


def _write_header(
    path: Path, description: Description, plan: list[PlannedTensor], file_type: FileType, name: str
) -> int:
    """Gives the alignment that the header promises for each tensor."""
    with closing(GGUFWriter(path, description.config.architecture.gguf_name)) as writer:
        writer.add_type(GGUFType.MODEL)
        writer.add_name(name)
        writer.add_size_label(size_label(sum(math.prod(tensor.shape) for tensor in plan), 0, 0, 0))
        writer.add_file_type(file_type.code)
        writer.add_quantization_version(GGML_QUANT_VERSION)
        description.write(writer)
        for tensor in plan:
            # Any dtype but bytes tells the writer that the shape counts values.
            writer.add_tensor_info(
                tensor.name, tensor.shape, np.dtype(np.float32), tensor.size_bytes, tensor.type
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        return writer.data_alignment


def _append_tensors(path: Path, plan: list[PlannedTensor], alignment: int, report: Report) -> None:
    # The library's writer takes only whole tensors, and an embedding can be gigabytes.
    total = sum(tensor.size_bytes for tensor in plan)
    completed = 0
    with path.open("ab") as file:
        file.write(bytes(-file.tell() % alignment))
        for tensor in plan:
            for content in tensor.encode():
                completed += file.write(content)
                report(Progress("converting to GGUF", None, total, completed))
            file.write(bytes(-file.tell() % alignment))
