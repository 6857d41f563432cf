"""Small JSON files in a folder of PUNA_HOME, each of which survives a crash whole or not at all."""

import json
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, TypeVar

from pydantic import TypeAdapter

from puna.disk.drafts import atomic_file_in, remove_abandoned_files
from puna.errors import PunaError

log = logging.getLogger(__name__)


class Identified(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]

    @property
    def id(self) -> str: ...


Record = TypeVar("Record", bound=Identified)


class Records(Generic[Record]):
    """Every method blocks on the disk."""

    def __init__(self, folder: Path, kind: type[Record]) -> None:
        self._folder = folder
        self._kind = kind

    def read(self) -> dict[str, Record]:
        """A file that cannot be read is left as it is, and hides only itself."""
        remove_abandoned_files(self._folder)
        records = {}
        for path in self._folder.glob("*.json"):
            try:
                record = TypeAdapter(self._kind).validate_python(json.loads(path.read_bytes()))
                records[record.id] = record
            except (OSError, ValueError, PunaError) as error:
                # The message of a ValueError could quote a user's text.
                cause = error.strerror if isinstance(error, OSError) else "it is damaged"
                log.warning("%s cannot be read, and is passed over: %s", path, cause)
        return records

    def write(self, record: Record) -> None:
        for level in (self._folder.parent, self._folder):
            level.mkdir(0o700, parents=True, exist_ok=True)
        path = self._folder / f"{record.id}.json"
        with atomic_file_in(self._folder) as atomic_file:
            atomic_file.write(json.dumps(asdict(record)).encode())
            atomic_file.publish(path)
        path.chmod(0o600)

    def remove(self, record: Record) -> None:
        if (path := self._folder / f"{record.id}.json").exists():
            path.unlink(missing_ok=True)

    def clear(self) -> None:
        for path in self._folder.glob("*.json"):
            path.unlink(missing_ok=True)
