"""The process that converts, quantises or joins the weights of one new model."""

import os
from pathlib import Path

from puna.disk.digests import digest_of_file
from puna.disk.space import require_free_space, writing_in
from puna.errors import ModelFileError
from puna.importing.convert import convert_checkpoint, convert_upload
from puna.importing.description import read_metadata
from puna.importing.file_types import FileType, quantization_named
from puna.importing.hub import file_type_of_pull, next_small_files
from puna.importing.progress import ProgressCallback, throttled
from puna.importing.rewrite import link_parts, rewrite_gguf
from puna.importing.safetensors import shard_names
from puna.importing.uploads import link_checkpoint
from puna.types import Progress
from puna.worker.channel import Parent
from puna.worker.create_messages import (
    GgufParts,
    HubCheckpoint,
    MadeWeights,
    MakeWeights,
    NextFiles,
    UploadedCheckpoint,
)

_NICENESS = 10  # replies that are being generated come first


def make_weights(request: MakeWeights, report: ProgressCallback) -> MadeWeights:
    """Whatever can be refused is refused before the first report."""
    file_type = quantization_named(request.quantize) if request.quantize else None
    result = request.scratch / "model.gguf"
    match source := request.source:
        case UploadedCheckpoint():
            _convert(source, result, file_type, report)
        case HubCheckpoint(repo, tag, _, folder):
            name = repo.rpartition("/")[2]
            convert_checkpoint(folder, result, file_type_of_pull(tag, folder), report, name=name)
        case GgufParts():
            _rewrite(source, result, file_type, report)
    report(Progress("verifying conversion"))
    with result.open("rb") as file:
        os.fsync(file.fileno())
    return MadeWeights(result, digest_of_file(result), result.stat().st_size)


def next_files(source: HubCheckpoint) -> NextFiles:
    names, folder = source.file_names, source.folder
    if small := next_small_files(source.repo, source.tag, names, folder):
        return NextFiles(small)
    file_type = file_type_of_pull(source.tag, folder)
    return NextFiles(
        shard_names(folder, names),
        are_weights=True,
        result_bytes=file_type.bytes_for(read_metadata(folder).config.weight_count),
        needs_copy=file_type.matrix_type is None,
    )


def _convert(
    source: UploadedCheckpoint, result: Path, file_type: FileType | None, report: ProgressCallback
) -> None:
    folder = result.with_name("checkpoint")
    try:
        link_checkpoint(source.files, folder)
        convert_upload(folder, result, file_type, report)
    except ModelFileError as error:
        raise ModelFileError(f"files: {error}") from None


def _rewrite(
    source: GgufParts, result: Path, file_type: FileType | None, report: ProgressCallback
) -> None:
    size = sum(path.stat().st_size for path in source.paths)
    needed = file_type.bytes_for(source.weight_count) if file_type else size
    require_free_space(result.parent, needed, "writing the new GGUF")
    first = link_parts(source.paths, result.parent)
    realign = source.has_own_alignment
    rewrite_gguf(first, size, result, file_type, throttled(report), realign=realign)


def work(request: MakeWeights | HubCheckpoint, report: ProgressCallback) -> MadeWeights | NextFiles:
    if isinstance(request, HubCheckpoint):
        return next_files(request)
    with writing_in(request.scratch.parent):
        return make_weights(request, report)


if __name__ == "__main__":
    os.nice(_NICENESS)
    Parent().serve(work)
