"""Which files of a Hub repository a conversion needs, and what type its tag asks for."""

from collections.abc import Collection
from pathlib import Path, PurePosixPath

from puna.errors import ModelFileError
from puna.importing.config import CONFIG_FILE, read_config
from puna.importing.description import METADATA_FILES
from puna.importing.encoders import EncoderConfig
from puna.importing.file_types import FILE_TYPES, FileType, file_type_for
from puna.importing.files import WAY_OUT
from puna.importing.safetensors import INDEX_FILE, has_weights

_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".onnx", ".h5", ".msgpack", ".npz"}
_MODELOPT_FILE = "hf_quant_config.json"  # its quantised checkpoints say nothing in config.json
_NAMES_SHOWN = 5


def next_small_files(repo: str, tag: str, names: Collection[str], folder: Path) -> list[str]:
    """Smallest first: each step can refuse the model before the next is paid for.

    Empty once the folder has all but the weights.
    """

    def lacking(*wanted: str) -> list[str]:
        return [name for name in wanted if name in names and not (folder / name).exists()]

    file_type_for(tag)
    _require_plain_safetensors(repo, sorted(names))
    if config := lacking(CONFIG_FILE):
        return config
    read_config(folder)
    return lacking(*METADATA_FILES, INDEX_FILE)


def file_type_of_pull(tag: str, folder: Path) -> FileType:
    if isinstance(read_config(folder), EncoderConfig) and tag.lower() == "latest":
        return FILE_TYPES["F16"]  # they are small, and at Q8_0 some vectors drift
    return file_type_for(tag)


def _require_plain_safetensors(repo: str, names: list[str]) -> None:
    if _MODELOPT_FILE in names:
        raise ModelFileError(
            f"{repo} is already quantised: use the unquantised original, or {WAY_OUT}"
        )
    ggufs = [name for name in names if name.lower().endswith(".gguf")]
    if has_weights(names) and (CONFIG_FILE in names or not ggufs):
        return
    if ggufs:
        raise ModelFileError(
            f"{repo} holds GGUF files ({_some_of(ggufs)}), and none can be pulled "
            "under this tag: download one and add it with `puna create`"
        )
    weights = [name for name in names if PurePosixPath(name).suffix in _WEIGHT_SUFFIXES]
    raise ModelFileError(
        f"{repo} has no model.safetensors; it holds {_some_of(weights or names)}: "
        f"pull a copy of the whole model in safetensors, or {WAY_OUT}"
    )


def _some_of(names: list[str]) -> str:
    shown = ", ".join(names[:_NAMES_SHOWN]) or "no files"
    return f"{shown} and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else shown
