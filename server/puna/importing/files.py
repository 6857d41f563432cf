"""Reads a checkpoint's small files, so that any fault in one is an error that names it."""

from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from puna.errors import ModelFileError

Shape = TypeVar("Shape")

WAY_OUT = "get a GGUF of this model and add it with `puna create`"


def damaged(path: Path, reason: str) -> ModelFileError:
    return ModelFileError(f"{path.name} is damaged: {reason}")


def unreadable(path: Path, error: OSError) -> ModelFileError:
    if isinstance(error, FileNotFoundError):
        return ModelFileError(f"the checkpoint has no {path.name}")
    return ModelFileError(f"cannot read {path.name}: {error.strerror}")


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from error


def read_text(path: Path) -> str:
    try:
        return read_bytes(path).decode()
    except UnicodeDecodeError as error:
        raise damaged(path, "it is not UTF-8 text") from error


def parse_json(content: bytes, shape: type[Shape], source: Path) -> Shape:
    try:
        return TypeAdapter(shape).validate_json(content)
    except ValidationError as error:
        fault = error.errors()[0]
        field = ".".join(map(str, fault["loc"]))
        raise damaged(source, f"{field}: {fault['msg']}" if field else fault["msg"]) from error


def read_json(path: Path, shape: type[Shape]) -> Shape:
    return parse_json(read_bytes(path), shape, path)


def read_optional_json(path: Path, shape: type[Shape]) -> Shape:
    """A missing file gives the shape's defaults."""
    return read_json(path, shape) if path.exists() else shape()
