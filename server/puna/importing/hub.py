"""Pulls a safetensors repository from the Hugging Face Hub and converts it."""

import hashlib
import shutil
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from puna.disk.space import require_free_space
from puna.errors import ModelFileError, PunaError
from puna.importing.config import CONFIG_FILE, read_config
from puna.importing.convert import conversion_bytes, convert_checkpoint
from puna.importing.description import DESCRIPTION_FILES, read_description
from puna.importing.encoders import EncoderConfig
from puna.importing.file_types import FILE_TYPES, file_type_for
from puna.importing.files import WAY_OUT
from puna.importing.hub_client import Snapshot, download, find_file, find_snapshot, missing_bytes
from puna.importing.progress import Report, throttled
from puna.importing.safetensors import INDEX_FILE, has_weights, shard_names

_FOLDER_PREFIX = "checkpoint-"
_RESULT_FILE = "model.gguf"
_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".onnx", ".h5", ".msgpack", ".npz"}
_MODELOPT_FILE = "hf_quant_config.json"  # its quantised checkpoints say nothing in config.json
_NAMES_SHOWN = 5


def hub_revision(repo: str) -> str:
    """The commit that a pull of `repo` would fetch now."""
    return find_snapshot(repo).revision


def import_from_hub(repo: str, tag: str, work_dir: Path, report: Report) -> Path:
    """Gives a GGUF in `work_dir`. After a failure, a call with the same folder carries on."""
    file_type = file_type_for(tag)
    snapshot = find_snapshot(repo)
    _require_plain_safetensors(snapshot)
    report_download = throttled(report)
    try:
        folder = _prepare_folder(work_dir, snapshot)

        def fetch(names: Iterable[str]) -> None:
            for name in names:
                if name in snapshot.file_names:
                    download(find_file(snapshot, name), folder, report_download)

        # Smallest first: each step can refuse the model before the next is paid for.
        fetch([CONFIG_FILE])
        if isinstance(read_config(folder), EncoderConfig) and tag.lower() == "latest":
            file_type = FILE_TYPES["F16"]  # they are small, and at Q8_0 some vectors drift
        fetch(name for name in (*DESCRIPTION_FILES, INDEX_FILE) if name != CONFIG_FILE)
        shards = [find_file(snapshot, name) for name in shard_names(folder, snapshot.file_names)]
        to_download = sum(missing_bytes(shard, folder) for shard in shards)
        to_write = conversion_bytes(
            read_description(folder), file_type, sum(shard.size for shard in shards)
        )
        require_free_space(work_dir, to_download + to_write, f"downloading and converting {repo}")
        for shard in shards:
            download(shard, folder, report_download)
    except OSError as error:
        raise PunaError(f"cannot download into {work_dir}: {error.strerror or error}") from error

    result = work_dir / _RESULT_FILE
    convert_checkpoint(folder, result, file_type, report, name=repo.rpartition("/")[2])
    return result


def _require_plain_safetensors(snapshot: Snapshot) -> None:
    names = sorted(snapshot.file_names)
    if _MODELOPT_FILE in names:
        raise ModelFileError(
            f"{snapshot.repo} is already quantised: use the unquantised original, or {WAY_OUT}"
        )
    ggufs = [name for name in names if name.lower().endswith(".gguf")]
    if has_weights(names) and (CONFIG_FILE in names or not ggufs):
        return
    if ggufs:
        raise ModelFileError(
            f"{snapshot.repo} holds GGUF files ({_some_of(ggufs)}), and none can be pulled "
            "under this tag: download one and add it with `puna create`"
        )
    weights = [name for name in names if PurePosixPath(name).suffix in _WEIGHT_SUFFIXES]
    raise ModelFileError(
        f"{snapshot.repo} has no model.safetensors; it holds {_some_of(weights or names)}: "
        f"pull a copy of the whole model in safetensors, or {WAY_OUT}"
    )


def _some_of(names: list[str]) -> str:
    shown = ", ".join(names[:_NAMES_SHOWN]) or "no files"
    return f"{shown} and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else shown


def _prepare_folder(work_dir: Path, snapshot: Snapshot) -> Path:
    """One folder for each revision, so that the files of two are never mixed."""
    # Hashed, since the revision is the server's text and must not choose a path.
    key = hashlib.sha256(f"{snapshot.repo}@{snapshot.revision}".encode()).hexdigest()[:16]
    folder = work_dir / f"{_FOLDER_PREFIX}{key}"
    folder.mkdir(parents=True, exist_ok=True)
    for other in work_dir.glob(f"{_FOLDER_PREFIX}*"):
        if other != folder:
            shutil.rmtree(other)
    for killed_conversion in work_dir.glob(f"{_RESULT_FILE}*"):
        killed_conversion.unlink()
    return folder
