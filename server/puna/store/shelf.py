"""Where manifests lie: `<host>/<namespace>/<model>/<tag>`, found in any letter case."""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from puna.disk.drafts import draft_in, remove_abandoned_drafts
from puna.errors import BadRequestError
from puna.store.names import ModelName
from puna.store.stamps import Stamp

log = logging.getLogger(__name__)

_DEPTH = 4
_LONGEST_FILE_NAME = 255


class Shelf:
    def __init__(self, root: Path) -> None:
        self._root = root

    def stamp(self) -> Stamp:
        """Changes with every `put`, as drafts are made in the root."""
        return Stamp.of(self._root)

    def find(self, name: ModelName) -> Path | None:
        """The exact spelling wins."""

        def matches(folder: Path, parts: tuple[str, ...]) -> Iterator[Path]:
            if not parts:
                yield folder
                return
            found = [
                each.name for each in _entries(folder) if each.name.lower() == parts[0].lower()
            ]
            for spelling in sorted(found, key=lambda spelling: spelling != parts[0]):
                yield from matches(folder / spelling, parts[1:])

        return next(filter(Path.is_file, matches(self._root, name.parts)), None)

    def names(self) -> dict[ModelName, Path]:
        """Less what cannot be listed, and files that no name leads to, such as editors' backups."""
        names = {}
        for path in _files(self._root, _DEPTH, skips_faults=True):
            with contextlib.suppress(BadRequestError):
                name = ModelName.parse("{}/{}/{}:{}".format(*path.parts[-_DEPTH:]))
                names[name] = path
        return names

    def every_file(self) -> Iterator[Path]:
        """Raises OSError if a folder cannot be listed."""
        return _files(self._root, _DEPTH, skips_faults=False)

    def place_for(self, name: ModelName) -> Path:
        """Each part is spelt as any stored name spells it: Ollama cannot find a model otherwise."""
        if path := self.find(name):
            return path
        if len(name.host) > _LONGEST_FILE_NAME:
            raise BadRequestError(
                f"invalid model name: its host has over {_LONGEST_FILE_NAME} characters"
            )
        stored = [other.parts for other in self.names()]
        parts = (
            next((other[index] for other in stored if other[index].lower() == part.lower()), part)
            for index, part in enumerate(name.parts)
        )
        return self._root.joinpath(*parts)

    def put(self, path: Path, manifest: bytes) -> None:
        with draft_in(self._root) as draft:
            draft.write(manifest)
            draft.publish(path)

    def remove(self, path: Path) -> None:
        path.unlink()
        with contextlib.suppress(OSError):  # stops at the first folder that is not empty
            for folder in path.parents[: _DEPTH - 1]:
                folder.rmdir()

    def remove_abandoned_drafts(self) -> None:
        remove_abandoned_drafts(self._root)


def _entries(folder: Path | str) -> list[os.DirEntry[str]]:
    """Not pathlib's, which would take most of the time of a list of many models."""
    try:
        with os.scandir(folder) as entries:
            # No name starts with a dot; file managers leave such files behind.
            visible = [entry for entry in entries if not entry.name.startswith(".")]
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(visible, key=lambda entry: entry.name)


def _files(folder: Path | str, depth: int, *, skips_faults: bool) -> Iterator[Path]:
    try:
        for entry in _entries(folder):
            if depth > 1:
                yield from _files(entry.path, depth - 1, skips_faults=skips_faults)
            elif (path := Path(entry.path)).is_file():
                yield path
    except OSError as error:
        if not skips_faults:
            raise
        log.warning("the models in %s cannot be listed (%s)", folder, error.strerror)
