"""What the front asks of `create_main`, and its last answer. `Progress` comes before that."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, slots=True)
class Checkpoint:
    files: dict[str, Path]  # a blob for each name that the client gave


@dataclass(frozen=True, slots=True)
class GgufParts:
    paths: list[Path]  # in order; only one unless the GGUF is split
    weight_count: int
    has_own_alignment: bool


@dataclass(frozen=True, slots=True)
class MakeWeights:
    source: Checkpoint | GgufParts
    quantize: str
    scratch: Path


@dataclass(frozen=True, slots=True)
class MadeWeights:
    path: Path  # in the scratch folder, and flushed to the disk
    digest: str
    size: int
