"""Writes one GGUF: from a folder of safetensors, or through llama.cpp from another GGUF or its
parts.
"""

import math
import shutil
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_VERSION, GGUFType, GGUFWriter, size_label

from puna.convert.checkpoint import find_tensors
from puna.convert.file_types import FILE_TYPES, FileType
from puna.convert.metadata import Metadata, read_metadata
from puna.convert.tensors import OutOfRangeError, PlannedTensor, plan_tensors
from puna.errors import PunaError
from puna.llama.quantize import quantize
from puna.messages.progress import Progress, ProgressCallback, throttled
from puna.util.disk import require_free_space

_FULL_DISK_BYTES = 2**20


def link_parts(parts: Sequence[Path], folder: Path) -> Path:
    """Gives the first link. llama.cpp finds the others by their names."""
    count = len(parts)
    links = [folder / f"part-{index + 1:05}-of-{count:05}.gguf" for index in range(count)]
    for link, part in zip(links, parts, strict=True):
        link.symlink_to(part.absolute())
    return links[0]


def rewrite_gguf(
    source: Path,
    source_bytes: int,
    destination: Path,
    file_type: FileType | None,
    report: ProgressCallback,
    *,
    realign: bool = False,
) -> None:
    """Without a `file_type`, every tensor is copied as it is."""
    status = f"quantizing to {file_type.name}" if file_type else "joining the parts of the GGUF"

    def on_progress(done: int, tensor_count: int) -> None:
        # In bytes, which is how clients print any count.
        report(Progress(status, None, source_bytes, source_bytes * done // max(1, tensor_count)))

    code = file_type.code if file_type else None
    try:
        fallbacks = quantize(source, destination, code, on_progress, realign=realign)
    except PunaError:
        # llama.cpp says no more of a failed write than "iostream error".
        if shutil.disk_usage(destination.parent).free < _FULL_DISK_BYTES:
            raise PunaError(f"the disk of {destination.parent} filled up while {status}") from None
        raise
    if file_type and fallbacks:
        report(Progress(fallback_warning(fallbacks, file_type)))


def fallback_warning(tensor_count: int, file_type: FileType) -> str:
    return (
        f"warning: a larger type is used for {tensor_count} of the tensors, "
        f"whose rows do not fill the blocks of {file_type.name}"
    )


def convert_upload(
    folder: Path, destination: Path, file_type: FileType | None, report: ProgressCallback
) -> None:
    """Without a `file_type`, gives F16 as Ollama does, or BF16 if a weight is too large for it."""
    try:
        convert_checkpoint(folder, destination, file_type or FILE_TYPES["F16"], report)
    except OutOfRangeError:
        if file_type:
            raise
        report(Progress("warning: some weights are too large for F16, so the model is in BF16"))
        convert_checkpoint(folder, destination, FILE_TYPES["BF16"], report)


def convert_checkpoint(
    folder: Path,
    destination: Path,
    file_type: FileType,
    report: ProgressCallback,
    *,
    name: str = "",
) -> None:
    """`destination` appears whole or not at all. All is checked before the first report."""
    description = read_metadata(folder)
    plan = plan_tensors(description, find_tensors(folder), file_type.matrix_type)
    report = throttled(report)
    converted = destination.with_name(f"{destination.name}.converting")
    quantized = destination.with_name(f"{destination.name}.quantizing")
    try:
        require_free_space(destination.parent, _peak_bytes(plan, file_type), "the conversion")
        for warning in description.warnings:
            report(Progress(f"warning: {warning}"))
        if fallbacks := _count_fallbacks(plan, file_type):
            report(Progress(fallback_warning(fallbacks, file_type)))
        alignment = _write_header(converted, description, plan, file_type, name)
        _append_tensors(converted, plan, alignment, report)
        if file_type.matrix_type is None:
            rewrite_gguf(converted, converted.stat().st_size, quantized, file_type, report)
            quantized.replace(destination)
        else:
            converted.replace(destination)
    except OSError as error:
        raise PunaError(f"cannot write {destination}: {error.strerror or error}") from error
    finally:
        converted.unlink(missing_ok=True)
        quantized.unlink(missing_ok=True)


def _peak_bytes(plan: list[PlannedTensor], file_type: FileType) -> int:
    quantized_copy = (
        file_type.bytes_for(_weight_count(plan)) if file_type.matrix_type is None else 0
    )
    return sum(tensor.size_bytes for tensor in plan) + quantized_copy


def _weight_count(plan: list[PlannedTensor]) -> int:
    return sum(math.prod(tensor.shape) for tensor in plan)


def _count_fallbacks(plan: list[PlannedTensor], file_type: FileType) -> int:
    if file_type.matrix_type is None:
        return 0
    matrices = (tensor for tensor in plan if len(tensor.shape) > 1 and not tensor.is_exact)
    return sum(tensor.type != file_type.matrix_type for tensor in matrices)


def _write_header(
    path: Path, description: Metadata, plan: list[PlannedTensor], file_type: FileType, name: str
) -> int:
    """Gives the alignment that the header promises for each tensor."""
    with closing(GGUFWriter(path, description.config.architecture.gguf_name)) as writer:
        writer.add_type(GGUFType.MODEL)
        writer.add_name(name)
        writer.add_size_label(size_label(_weight_count(plan), 0, 0, 0))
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


def _append_tensors(
    path: Path, plan: list[PlannedTensor], alignment: int, report: ProgressCallback
) -> None:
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
