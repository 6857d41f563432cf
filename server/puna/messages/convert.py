"""What the front asks of the converter's process, and what it hears back."""

from dataclasses import dataclass
from pathlib import Path

from puna.messages.base import Call
from puna.messages.progress import Progress


@dataclass(frozen=True, slots=True)
class UploadedCheckpoint:
    files: dict[str, Path]  # It maps each name that the client gave to a blob.


@dataclass(frozen=True, slots=True)
class GgufParts:
    paths: list[Path]  # A split GGUF has several, in order.
    weight_count: int
    has_own_alignment: bool


@dataclass(frozen=True, slots=True)
class NextFiles:
    """The files to download next. The weights come last."""

    names: list[str]
    are_weights: bool = False
    result_bytes: int = 0  # This is an estimate of the converted file's size.
    needs_copy: bool = False  # The weights are written once more before they are quantised.


@dataclass(frozen=True, slots=True)
class HubCheckpoint(Call[NextFiles]):
    repo: str
    tag: str
    file_names: frozenset[str]  # These are all the files of the repository.
    folder: Path  # It holds the files that have been downloaded so far.


RawWeights = UploadedCheckpoint | HubCheckpoint | GgufParts


@dataclass(frozen=True, slots=True)
class MadeWeights:
    path: Path  # The file is in the scratch folder, and has been flushed to the disk.
    digest: str
    size: int


@dataclass(frozen=True, slots=True)
class MakeWeights(Call[Progress | MadeWeights]):
    source: RawWeights
    quantize: str
    scratch: Path
    is_outline: bool = False  # A Hub checkpoint then gives a header, and a hole for the weights.


@dataclass(frozen=True, slots=True)
class Translate(Call[None]):
    """Rewrite a GGUF that is in Ollama's layout, so that llama.cpp can load it."""

    source: Path
    destination: Path
