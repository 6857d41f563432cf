"""Reads a checkpoint's small files, so that any fault in one is an error that names it."""

import json
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from puna.errors import ModelFileError

Shape = TypeVar("Shape")

WAY_OUT = (
    "if llama.cpp runs this model, get a GGUF of it or make one with convert_hf_to_gguf.py, "
    "and add that with `puna create`"
)
LOST_SUBFOLDERS = (
    "`ollama create` sends config.json and a subfolder's, such as 1_Pooling/config.json, under one "
    "name, so use `puna create`"
)

_LARGEST_SMALL_FILE = 256 * 2**20
_LFS_POINTER_START = b"version https://git-lfs"


def damaged(path: Path, reason: str) -> ModelFileError:
    return ModelFileError(f"{path.name} is damaged: {reason}")


def unreadable(path: Path, error: OSError) -> ModelFileError:
    if isinstance(error, FileNotFoundError):
        return ModelFileError(f"the checkpoint has no {path.name}")
    return ModelFileError(f"cannot read {path.name}: {error.strerror}")


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER_START)) == _LFS_POINTER_START:
            raise ModelFileError(
                f"{path.name} is only a Git LFS pointer: run `git lfs pull` in its folder"
            )


def read_bytes(path: Path) -> bytes:
    try:
        refuse_lfs_pointer(path)
        if path.stat().st_size > _LARGEST_SMALL_FILE:
            raise ModelFileError(
                f"{path.name} is over the limit of {_LARGEST_SMALL_FILE >> 20} MiB for such a file"
            )
        return path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from error


def read_text(path: Path) -> str:
    """Also reads what Windows editors save: a BOM, UTF-16 and CRLF."""
    content = read_bytes(path)
    try:
        return content.decode(json.detect_encoding(content)).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise damaged(path, "it is not UTF-8 text") from error


def validate_json(content: bytes | str, shape: type[Shape], source: Path) -> Shape:
    try:
        return TypeAdapter(shape).validate_json(content)
    except ValidationError as error:
        fault = error.errors()[0]
        field = ".".join(map(str, fault["loc"]))
        raise damaged(source, f"{field}: {fault['msg']}" if field else fault["msg"]) from error


def read_json(path: Path, shape: type[Shape]) -> Shape:
    return validate_json(read_text(path), shape, path)


def read_optional_json(path: Path, shape: type[Shape]) -> Shape:
    """A missing file gives the shape's defaults."""
    return read_json(path, shape) if path.exists() else shape()
