"""What the front asks of the child that imports from the Hub, and what it hears back."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, slots=True)
class HubImport:
    """Answered with `Progress`, and last with `Imported`."""

    repo: str
    tag: str
    work_dir: Path
    known_revision: str | None


@dataclass(frozen=True, slots=True)
class Imported:
    revision: str
    path: Path | None  # None if the known revision is still the latest
