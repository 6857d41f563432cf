"""What the front asks of the converter's process, and what it hears back."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, slots=True)
class UploadedCheckpoint:
    files: dict[str, Path]  # a blob for each name that the client gave


@dataclass(frozen=True, slots=True)
class GgufParts:
    paths: list[Path]  # in order; only one unless the GGUF is split
    weight_count: int
    has_own_alignment: bool


@dataclass(frozen=True, slots=True)
class HubCheckpoint:
    """As a request, it is answered with `NextFiles`."""

    repo: str
    tag: str
    file_names: frozenset[str]  # of the repository
    folder: Path  # with those that have been downloaded


@dataclass(frozen=True, slots=True)
class NextFiles:
    names: list[str]
    are_weights: bool = False  # which come last
    result_bytes: int = 0  # about
    needs_copy: bool = False  # of the weights, before they are quantised


RawWeights = UploadedCheckpoint | HubCheckpoint | GgufParts


@dataclass(frozen=True, slots=True)
class MakeWeights:
    """Answered with `Progress`, and last with `MadeWeights`."""

    source: RawWeights
    quantize: str
    scratch: Path


@dataclass(frozen=True, slots=True)
class MadeWeights:
    path: Path  # in the scratch folder, and flushed to the disk
    digest: str
    size: int
