"""Writes a GGUF from a folder of safetensors, or through llama.cpp from another GGUF."""

import math
import os
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_VERSION, GGUFType, GGUFWriter, size_label

from puna.convert.checkpoint import find_tensors
from puna.convert.file_types import FileType
from puna.convert.metadata import Metadata, read_metadata
from puna.convert.tensors import PlannedTensor, plan_tensors
from puna.errors import PunaError
from puna.llama.quantize import quantize
from puna.messages.progress import Progress, ProgressCallback, throttled
from puna.util.disk import digest_of_file, require_free_space

_FULL_DISK_BYTES = 2**20


def convert_checkpoint(
    folder: Path,
    destination: Path,
    file_type: FileType,
    report: ProgressCallback,
    *,
    name: str = "",
) -> None:
    """Writes `destination` atomically. The checkpoint is validated before the first report."""
    metadata = read_metadata(folder)
    plan = plan_tensors(metadata, find_tensors(folder), file_type.matrix_type)
    report = throttled(report)
    converted = destination.with_name(f"{destination.name}.converting")
    quantized = destination.with_name(f"{destination.name}.quantizing")
    needed = sum(tensor.size_bytes for tensor in plan)
    if file_type.is_mixed:
        needed += file_type.bytes_for(_weight_count(plan))
    try:
        require_free_space(destination.parent, needed, "the conversion")
        for warning in metadata.warnings:
            report(Progress(f"warning: {warning}"))
        if fallbacks := _count_fallbacks(plan, file_type):
            report(Progress(_fallback_warning(fallbacks, file_type)))
        alignment = _write_header(converted, metadata, plan, file_type, name)
        _append_tensors(converted, plan, alignment, report)
        if file_type.is_mixed:
            rewrite_gguf(converted, converted.stat().st_size, quantized, file_type, report)
            quantized.replace(converted)
        converted.replace(destination)
    except OSError as error:
        raise PunaError(f"cannot write {destination}: {error.strerror or error}") from error
    finally:
        converted.unlink(missing_ok=True)
        quantized.unlink(missing_ok=True)


def write_outline(folder: Path, destination: Path, file_type: FileType) -> str:
    """Writes a header and a hole, which a dry load can measure. Returns the header's digest."""
    metadata = read_metadata(folder)
    plan = plan_tensors(metadata, find_tensors(folder), file_type.outline_type)
    alignment = _write_header(destination, metadata, plan, file_type, "")
    digest = digest_of_file(destination)
    sizes = [destination.stat().st_size, *(tensor.size_bytes for tensor in plan)]
    os.truncate(destination, sum(size + -size % alignment for size in sizes))
    return digest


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
        # Clients print every count as bytes, so tensors are scaled to the file's size.
        report(Progress(status, None, source_bytes, source_bytes * done // max(1, tensor_count)))

    code = file_type.code if file_type else None
    try:
        fallbacks = quantize(source, destination, code, on_progress, realign=realign)
    except PunaError:
        # llama.cpp reports a failed write only as "iostream error".
        if shutil.disk_usage(destination.parent).free < _FULL_DISK_BYTES:
            raise PunaError(f"the disk of {destination.parent} filled up while {status}") from None
        raise
    if file_type and fallbacks:
        report(Progress(_fallback_warning(fallbacks, file_type)))


def _fallback_warning(tensor_count: int, file_type: FileType) -> str:
    return (
        f"warning: a larger type is used for {tensor_count} of the tensors, "
        f"whose rows do not fill the blocks of {file_type.name}"
    )


def _weight_count(plan: list[PlannedTensor]) -> int:
    return sum(math.prod(tensor.shape) for tensor in plan)


def _count_fallbacks(plan: list[PlannedTensor], file_type: FileType) -> int:
    if file_type.is_mixed:
        return 0
    matrices = (tensor for tensor in plan if len(tensor.shape) > 1 and not tensor.keeps_f32)
    return sum(tensor.type != file_type.matrix_type for tensor in matrices)


def _write_header(
    path: Path, metadata: Metadata, plan: list[PlannedTensor], file_type: FileType, name: str
) -> int:
    """Returns the alignment that the tensors' data must have."""
    with closing(GGUFWriter(path, metadata.config.architecture.gguf_name)) as writer:
        writer.add_type(GGUFType.MODEL)
        writer.add_name(name)
        writer.add_size_label(size_label(_weight_count(plan), 0, 0, 0))
        writer.add_file_type(file_type.code)
        writer.add_quantization_version(GGML_QUANT_VERSION)
        metadata.write(writer)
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
