"""Lays uploaded files out as a checkpoint's folder. No name can lead outside it."""

from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from puna.disk.file_names import relative_path
from puna.errors import ModelFileError
from puna.importing.description import METADATA_FILES
from puna.importing.safetensors import INDEX_FILE, SHARD_NAME

_KNOWN_NAMES = {name.lower(): name for name in (*METADATA_FILES, INDEX_FILE)}


def link_checkpoint(files: Mapping[str, Path], folder: Path) -> None:
    """Links those of `files` that a conversion reads, by their paths from the weights' folder."""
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
