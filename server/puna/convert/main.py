"""The child process that converts, quantises or joins the weights of one new model."""

import os
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from puna.convert.checkpoint import GGUF_ADVICE, INDEX_FILE, SHARD_NAME, has_weights, shard_names
from puna.convert.file_types import FILE_TYPES, FileType, file_type_for, quantization_named
from puna.convert.metadata import METADATA_FILES, read_metadata
from puna.convert.model_config import CONFIG_FILE, EncoderConfig, read_config
from puna.convert.tensors import OutOfRangeError
from puna.convert.write_gguf import convert_checkpoint, rewrite_gguf, write_outline
from puna.errors import ModelFileError
from puna.ipc.channel import Parent
from puna.messages.convert import (
    GgufParts,
    HubCheckpoint,
    MadeWeights,
    MakeWeights,
    NextFiles,
    UploadedCheckpoint,
)
from puna.messages.progress import Progress, ProgressCallback, throttled
from puna.util.disk import digest_of_file, relative_path, require_free_space, writing_in

_KNOWN_NAMES = {name.lower(): name for name in (*METADATA_FILES, INDEX_FILE)}
_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".onnx", ".h5", ".msgpack", ".npz"}
_MODELOPT_FILE = "hf_quant_config.json"  # ModelOpt does not record quantisation in config.json.
_NAMES_SHOWN = 5
_NICENESS = 10  # Running generations get the CPU first.


def work(request: MakeWeights | HubCheckpoint, report: ProgressCallback) -> MadeWeights | NextFiles:
    if isinstance(request, HubCheckpoint):
        return _next_files(request)
    with writing_in(request.scratch.parent):
        return make_weights(request, report)


def make_weights(request: MakeWeights, report: ProgressCallback) -> MadeWeights:
    """Validates the request before it reports any progress."""
    file_type = quantization_named(request.quantize) if request.quantize else None
    result = request.scratch / "model.gguf"
    match source := request.source:
        case UploadedCheckpoint():
            _convert_uploads(source, result, file_type, report)
        case HubCheckpoint(_, tag, _, folder) if request.is_outline:
            digest = write_outline(folder, result, _file_type_of_pull(tag, folder))
            return MadeWeights(result, digest, result.stat().st_size)
        case HubCheckpoint(repo, tag, _, folder):
            name = repo.rpartition("/")[2]
            convert_checkpoint(folder, result, _file_type_of_pull(tag, folder), report, name=name)
        case GgufParts():
            _rewrite_parts(source, result, file_type, report)
    report(Progress("verifying conversion"))
    with result.open("rb") as file:
        os.fsync(file.fileno())
    return MadeWeights(result, digest_of_file(result), result.stat().st_size)


def link_checkpoint(files: Mapping[str, Path], folder: Path) -> None:
    """Links the uploads that a conversion reads into `folder`, with the weights at its top."""
    paths = {relative_path(key): blob for key, blob in files.items()}
    shards = [path for path in paths if path.suffix.lower() == ".safetensors"]
    root = min(shards, key=lambda path: (len(path.parts), path)).parent
    folder.mkdir()
    for path, blob in paths.items():
        if path.is_relative_to(root) and (name := _name_in_folder(path.relative_to(root))):
            try:
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).symlink_to(blob.absolute())
            except FileExistsError:
                raise ModelFileError(f"two files are named {name}") from None


def _name_in_folder(path: PurePosixPath) -> str | None:
    if path.suffix.lower() != ".safetensors" or len(path.parts) > 1:
        return _KNOWN_NAMES.get(path.as_posix().lower())
    if not SHARD_NAME.fullmatch(path.name):
        raise ModelFileError(
            f"{path.name[:200]!r} must be named with at most 200 letters, digits and . _ + -"
        )
    return path.name


def _next_files(source: HubCheckpoint) -> NextFiles:
    """Asks for small files first, so that a model is refused before its weights are downloaded."""
    names, folder = source.file_names, source.folder

    def missing(*wanted: str) -> list[str]:
        return [name for name in wanted if name in names and not (folder / name).exists()]

    file_type_for(source.tag)  # This refuses an unknown tag.
    _require_plain_safetensors(source.repo, sorted(names))
    if config := missing(CONFIG_FILE):
        return NextFiles(config)
    file_type = _file_type_of_pull(source.tag, folder)  # This refuses an unsupported config.json.
    if small := missing(*METADATA_FILES, INDEX_FILE):
        return NextFiles(small)
    return NextFiles(
        shard_names(folder, names),
        are_weights=True,
        result_bytes=file_type.bytes_for(read_metadata(folder).config.weight_count),
        needs_copy=file_type.is_mixed,
    )


def _file_type_of_pull(tag: str, folder: Path) -> FileType:
    if isinstance(read_config(folder), EncoderConfig) and tag.lower() == "latest":
        return FILE_TYPES["F16"]  # Encoders are small, and at Q8_0 some of their vectors drift.
    return file_type_for(tag)


def _require_plain_safetensors(repo: str, names: list[str]) -> None:
    if _MODELOPT_FILE in names:
        raise ModelFileError(
            f"{repo} is already quantised: use the unquantised original, or {GGUF_ADVICE}"
        )
    ggufs = [name for name in names if name.lower().endswith(".gguf")]
    if has_weights(names) and (CONFIG_FILE in names or not ggufs):
        return
    if ggufs:
        raise ModelFileError(
            f"{repo} holds GGUF files ({_abbreviated(ggufs)}), and none can be pulled "
            "under this tag: download one and add it with `puna create`"
        )
    weights = [name for name in names if PurePosixPath(name).suffix in _WEIGHT_SUFFIXES]
    raise ModelFileError(
        f"{repo} has no model.safetensors; it holds {_abbreviated(weights or names)}: "
        f"pull a copy of the whole model in safetensors, or {GGUF_ADVICE}"
    )


def _abbreviated(names: list[str]) -> str:
    shown = ", ".join(names[:_NAMES_SHOWN]) or "no files"
    return f"{shown} and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else shown


def _convert_uploads(
    source: UploadedCheckpoint, result: Path, file_type: FileType | None, report: ProgressCallback
) -> None:
    """Without a `file_type`, writes F16 as Ollama does, or BF16 if a weight overflows F16."""
    folder = result.with_name("checkpoint")
    try:
        link_checkpoint(source.files, folder)
        try:
            convert_checkpoint(folder, result, file_type or FILE_TYPES["F16"], report)
        except OutOfRangeError:
            if file_type:
                raise
            report(Progress("warning: some weights are too large for F16, so the model is in BF16"))
            convert_checkpoint(folder, result, FILE_TYPES["BF16"], report)
    except ModelFileError as error:
        raise ModelFileError(f"files: {error}") from None


def _rewrite_parts(
    source: GgufParts, result: Path, file_type: FileType | None, report: ProgressCallback
) -> None:
    size = sum(path.stat().st_size for path in source.paths)
    needed = file_type.bytes_for(source.weight_count) if file_type else size
    require_free_space(result.parent, needed, "writing the new GGUF")
    # llama.cpp is given the first part, and finds the others by their names.
    name = f"part-{{:05}}-of-{len(source.paths):05}.gguf"
    for number, part in enumerate(source.paths, 1):
        result.with_name(name.format(number)).symlink_to(part.absolute())
    first = result.with_name(name.format(1))
    realign = source.has_own_alignment
    rewrite_gguf(first, size, result, file_type, throttled(report), realign=realign)


if __name__ == "__main__":
    os.nice(_NICENESS)
    Parent().serve(work)
